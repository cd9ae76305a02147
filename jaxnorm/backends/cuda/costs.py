"""Whether a kernel or XLA is faster. Every rule by which `"auto"` decides that is here.

Times are in microseconds. The constants were fitted to timings on an H200, and are scaled by the GPU's
`Rates`. The `auto` and `loss` benchmark suites check the choices on other shapes.
"""

import math

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm import scaled_tuning, tuning
from jaxnorm.backends.cuda.gemm.backend import chosen_config
from jaxnorm.backends.cuda.gemm.config import Config
from jaxnorm.backends.cuda.gemm.instructions import instructions
from jaxnorm.backends.cuda.gemm.tuning import (
    epilogue_bytes,
    factor_bytes,
    local_batch,
    memory_time,
    overlapped,
)
from jaxnorm.spec.gemm import GemmCall
from jaxnorm.spec.program import Bits, Matrix, Program
from jaxnorm.spec.work import (
    DotWork,
    Fp8Work,
    GateWork,
    GatherWork,
    HeadWork,
    LossWork,
    NormWork,
    PartsWork,
    Work,
)

# A step of small work is as fast as the host can launch it, and the host takes longer over a custom call than
# over one of XLA's own kernels. The time of one call on the device does not show that.
_SMALL_NORM = 2**20  # elements, such as 256 tokens of width 4096
_SMALL_DOT = 2**21
_DECODE_ROWS = 256
_FEW_LOGITS = 2**24  # with half as many, 256 x 32,000, the loss and its gradients were 4% slower than XLA's
_FEW_LOGITS_TO_STORE = 6e6  # A gradient reads XLA's float32 logits once more, so the kernel pays sooner.
# The elements of a 16-bit copy that takes longer than a branch. At a quarter of that, the branch lost.
_LONG_PASS = 2**26
# A GEMM in parts copies its weight, and then the weight's gradient. Each part must fill the GPU.
_WEIGHT_COPIES, _SMALL_PART = 2.5, 2**22
# A float32 gradient for each example is written once and read twice, which takes as long as a GEMM on about
# 1,200 tokens. It is at most twice as large as the GEMM's input if the tokens are no fewer than the columns.
_TOKENS_PER_GATE = 2048
# XLA's gather takes as long as multiplying its rows by about 380 columns, and a GEMM that gathers is up to
# 14% slower. Fewer elements than these stay in L2, where XLA's copy costs little.
_GATHER_COLUMNS, _SMALL_GATHER = 2560, 2**23

# A large head's loss saves passes over the logits, so its own costs are counted in logits.
_FIXED_LOGITS = 2**27  # for sorting the labels, and for the host's wait
_LOGITS_PER_ELEMENT = 12  # of x, which is gathered and scaled

# FP8 saves time in proportion to M K N, and its casts take time in proportion to M K + M N + K N. The two
# would be equal at a ratio of about 440. Qwen3-0.6B's layers gain 9% from the GEMMs above this ratio, and
# less than 1% more from those below it.
_FP8_RATIO = 700

# With few rows the kernel streams `b` more slowly than estimated, so it must promise a clear gain.
_FEW_ROWS, _FEW_ROWS_MARGIN = 128, 1.15

# XLA. The rates are for one multiprocessor and one microsecond.
_XLA_FLOPS = 6.2e6
_XLA_INSTRUCTIONS = 3700  # for a whole warp, and as `instructions` counts them
_XLA_LAUNCH, _PASS_LAUNCH = 1.7, 1.2
_FULL_SPEED = 11.0  # a GEMM that could take less than this takes the geometric mean of the two
# XLA turns a single row times a smaller matrix than this into a product and a sum, at this time an element.
_VECTOR_ELEMENTS, _VECTOR_TIME = 10**7, 2.7e-6
_SHORT_K = 512  # up to here that is as quick as a GEMM
# On FP8 factors XLA runs four kernels, with these rates for its float32 GEMM and for its passes.
_SCALED_LAUNCHES, _SCALED_FLOPS, _SCALED_BANDWIDTH = 10.0, 400e6 / 132, 3e6


def why_slower(work: Work) -> str | None:
    match work:
        case NormWork(elements) if elements <= _SMALL_NORM:
            # Such as a merged GEMM's slices, a sum over a split K, and a cache's update.
            return "it is so small that XLA is faster, by merging it with its neighbours"
        case DotWork(rows=rows, shares_input=True) if rows <= _DECODE_ROWS:
            return "with so few rows XLA is faster, by merging the GEMMs that share an input"
        case DotWork(elements) if elements <= _SMALL_DOT:
            return "it is so small that XLA is faster, since its own kernels are quicker to launch"
        case GatherWork(elements, columns) if elements <= _SMALL_GATHER or columns > _GATHER_COLUMNS:
            return "gathering would slow the GEMMs by more than it takes XLA to copy the rows"
        case PartsWork(saved, weight, smallest) if saved < _WEIGHT_COPIES * weight or smallest < _SMALL_PART:
            return "it has too few rows to gain from running in parts"
        case GateWork(tokens, width, smallest) if (
            tokens < max(_TOKENS_PER_GATE, width) or smallest < _SMALL_PART
        ):
            return "a weight's gradient for each example would cost more than repeating the product"
        case HeadWork(tokens, _, vocabulary) if tokens * vocabulary < _FEW_LOGITS:
            return "it has so few logits that XLA is as fast"
        case HeadWork(_, width, vocabulary) if has_few_classes(width, vocabulary):
            return "its vocabulary is so small for its width that XLA is about as fast"
        case Fp8Work(m, k, n) if m * k * n < _FP8_RATIO * (m * k + m * n + k * n):
            return "it is so small that casting its factors would take the time that FP8 saves"
        case LossWork(logits, stores) if logits < (_FEW_LOGITS_TO_STORE if stores else _FEW_LOGITS):
            return "it has so few logits that XLA is faster, since its own kernels are quicker to launch"
        case GemmCall() if not _gemm_pays(work):
            return (
                "XLA should be faster: the tiles would leave much of the GPU idle, or fusing saves too little"
            )
    return None


def has_few_classes(width: int, vocabulary: int) -> bool:
    """Whether a head is small with any number of tokens."""
    return vocabulary <= _LOGITS_PER_ELEMENT * width


def is_small_head(tokens: int, width: int, vocabulary: int, transpose_weight: bool) -> bool:
    """Whether one pass over the logits costs less than the steps by which a large head avoids it."""
    if not isinstance(tokens, int):
        return False
    cost = _FIXED_LOGITS + _LOGITS_PER_ELEMENT * tokens * width
    if not transpose_weight:  # The labels' terms then take a pass over the weight's gradient.
        cost += width * vocabulary
    return tokens * vocabulary < cost


def branch_beats_pass(tokens: int, width: int, vocabulary: int) -> bool:
    """Whether a small head should test if `x` needs masking, and not just mask it.

    XLA cannot join a sum with a GEMM that is in a branch, so the weight must be much smaller than `x`.
    """
    return isinstance(tokens, int) and tokens * width >= _LONG_PASS and tokens >= 2 * vocabulary


def _gemm_pays(call: GemmCall) -> bool:
    gpu, config = device.target(), chosen_config(call)
    if call.is_scaled:
        return scaled_tuning.kernel_time(call, config, gpu.multiprocessors) < _scaled_xla_time(call, gpu)
    margin = _FEW_ROWS_MARGIN if call.rows < _FEW_ROWS else 1
    return margin * tuning.kernel_time(call, config, gpu.multiprocessors) < _xla_time(call, config, gpu)


def _scaled_xla_time(call: GemmCall, gpu: device.Device) -> float:
    """XLA writes both factors out as float32, and reads them again. It wins only by splitting a long K."""
    cols = call.cols * call.program.halves
    moved = (1 + 4 + 4) * call.k * (call.rows + cols) + (4 + 4) * call.rows * cols
    multiplying = 2 * call.rows * cols * call.k / (_SCALED_FLOPS * gpu.multiprocessors * gpu.rates.tensor)
    memory = moved / min(_SCALED_BANDWIDTH, gpu.rates.bandwidth)
    return _SCALED_LAUNCHES + local_batch(call) * (memory + multiplying)


def _xla_time(call: GemmCall, config: Config, gpu: device.Device) -> float:
    """A GEMM that keeps the GPU full, by narrow tiles or by splitting K, and then passes over its result."""
    program = call.program
    elements = local_batch(call) * call.rows * call.cols * program.halves
    product_bytes = elements * (2 if program.product_dtype == call.dtype else 4)
    multiplying = 2 * elements * call.k / (_XLA_FLOPS * gpu.multiprocessors * gpu.rates.tensor)
    multiplying = max(multiplying, math.sqrt(multiplying * _FULL_SPEED))
    if call.rows == 1 and call.k > _SHORT_K and elements * call.k < _VECTOR_ELEMENTS:
        multiplying = elements * call.k * _VECTOR_TIME
    gemm = _XLA_LAUNCH + overlapped(multiplying, factor_bytes(call) + product_bytes)
    # Each further term of a sum is a GEMM of its own, which reads the sum so far and writes it again.
    gemm += (len(call.terms) - 1) * (_XLA_LAUNCH + memory_time(2 * product_bytes))
    if _cublas_has(program):
        return gemm
    # XLA mostly reads the product once for a reduction, and again for the other results.
    passes = 2 if len(program.results) > 1 and any(step.op == "reduce" for step in program.steps) else 1
    per_element = instructions(config, exact_tanh=True) / config.accumulator_registers
    arithmetic = elements / 32 * per_element / (_XLA_INSTRUCTIONS * gpu.multiprocessors * gpu.rates.clock)
    memory = memory_time(passes * product_bytes + epilogue_bytes(call))
    return gemm + passes * _PASS_LAUNCH + max(arithmetic, memory)


def _cublas_has(program: Program) -> bool:
    """Whether the epilogue is at most a bias and a ReLU, in the dtype of the product."""
    ops = [step.op for step in program.steps if step.op not in ("acc", "narrow", "constant", "load")]
    whole, bias = (Matrix(program.product_dtype, varies) for varies in (Bits(-1, 0, -1), Bits(cols=-1)))
    has_known_steps = ops in ([], ["add"], ["max"], ["add", "max"]) and not program.must_round
    return has_known_steps and program.results == (whole,) and program.operands == (bias,) * ("add" in ops)
