"""Which tiling is fastest for a call, and whether XLA would be faster still.

Both follow from estimates in microseconds, whose constants were fitted to timings on an H200. The `auto`
benchmark suite checks the choice on other shapes and epilogues.
"""

import functools
import math
from collections.abc import Sequence

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm.config import TILE_K, WARP_BITS, Box, Config, Tiling, itemsize
from jaxnorm.backends.cuda.gemm.instructions import instructions
from jaxnorm.spec.gemm import GemmCall
from jaxnorm.spec.program import Bits, Matrix, Program

# The time of one step along K, on an idle GPU and on a full one. Large tiles are within 3% of one another
# for their size, so mostly the winner is the one that leaves fewest multiprocessors idle in the last round.
STEP_TIMES = {
    Tiling(128, 192, pingpong=True, cluster_m=2): (0.449, 0.490),
    Tiling(192, 128, pingpong=True, cluster_n=2): (0.454, 0.507),
    Tiling(128, 256, pingpong=False, cluster_m=2): (0.612, 0.653),
    Tiling(128, 128, pingpong=True, cluster_m=2): (0.296, 0.351),
    Tiling(128, 128, pingpong=False): (0.332, 0.42),
    Tiling(64, 128, pingpong=True): (0.145, 0.321),
}
_LAUNCH = 2.0
_MEMORY_LATENCY = 1.5  # the bytes in flight that keep memory busy, over this, are its bandwidth
# With few rows the kernel streams `b` more slowly than estimated, so it must promise a clear gain.
_FEW_ROWS, _FEW_ROWS_MARGIN = 128, 1.15

# One warpgroup's epilogue.
_INSTRUCTION = 0.96e-3
_BOX_READ, _BOX_WRITTEN = 0.17, 0.18  # of 128 bytes a row
_DIRECT_ACCESS = 0.044  # a load or store that threads make themselves
_EARLY_LOAD = 0.025
_BOTH_WARPGROUPS = 1.45  # so much longer it takes when the other runs its own at the same time
_INTERFERENCE = 0.58  # this part of its instructions' time delays the other's main loop
# The unrolled epilogue outgrows the 128 KiB instruction cache between these lengths. Each instruction must
# then be fetched for every tile, and the main loop is evicted too.
_CACHED_INSTRUCTIONS, _UNCACHED_INSTRUCTIONS = 6500, 8500
_FETCH = 2.9e-3

# XLA. The rates are for one multiprocessor and one microsecond.
_XLA_FLOPS = 6.2e6
_XLA_INSTRUCTIONS = 3700  # for a whole warp, and as `instructions` counts them
_XLA_LAUNCH, _PASS_LAUNCH = 1.7, 1.2
_FULL_SPEED = 11.0  # a GEMM that could take less than this takes the geometric mean of the two
# XLA turns a single row times a smaller matrix than this into a product and a sum, at this time an element.
_VECTOR_ELEMENTS, _VECTOR_TIME = 10**7, 2.7e-6
_SHORT_K = 512  # up to here that is as quick as a GEMM


def best_config(call: GemmCall, multiprocessors: int) -> Config | None:
    configs = [config for tiling in STEP_TIMES if (config := Config.of(call, tiling)).fits]
    return min(
        configs,
        key=lambda config: (_is_cramped(config), kernel_time(call, config, multiprocessors)),
        default=None,
    )


def is_worthwhile(call: GemmCall, config: Config, multiprocessors: int) -> bool:
    margin = _FEW_ROWS_MARGIN if call.rows < _FEW_ROWS else 1
    return margin * kernel_time(call, config, multiprocessors) < xla_time(call, config, multiprocessors)


def kernel_time(call: GemmCall, config: Config, multiprocessors: int) -> float:
    tiling = config.tiling
    down = math.ceil(call.rows / (tiling.tile_m * tiling.cluster_m))
    across = math.ceil(call.cols / (config.tile_cols * tiling.cluster_n))
    load = _local_batch(call) * down * across / (multiprocessors // tiling.cluster_size)
    rounds, (idle, full) = math.ceil(load), STEP_TIMES[tiling]
    count, transfers, early_loads = _tile_costs(config)
    main_loop = math.ceil(call.k / TILE_K) * max(idle, full * min(1, load)) + early_loads

    arithmetic, fetching = _INSTRUCTION * count, _FETCH * count * _uncached_part(count)
    epilogue = arithmetic + transfers
    if tiling.pingpong:  # one warpgroup's epilogue hides behind the other's main loop
        turn = max(main_loop + _INTERFERENCE * arithmetic, (main_loop + epilogue) / 2) + fetching / 2
        busy = main_loop + epilogue + fetching + (rounds - 1) * turn
    else:
        busy = rounds * (main_loop + _BOTH_WARPGROUPS * epilogue + fetching)
    return _LAUNCH + _overlapped(busy, _factor_bytes(call) + _epilogue_bytes(call))


def xla_time(call: GemmCall, config: Config, multiprocessors: int) -> float:
    """A GEMM that keeps the GPU full, by narrow tiles or by splitting K, and then passes over its result."""
    program = call.program
    elements = _local_batch(call) * call.rows * call.cols * program.halves
    product_bytes = elements * (2 if program.product_dtype == call.dtype else 4)
    multiplying = 2 * elements * call.k / (_XLA_FLOPS * multiprocessors)
    multiplying = max(multiplying, math.sqrt(multiplying * _FULL_SPEED))
    if call.rows == 1 and call.k > _SHORT_K and elements * call.k < _VECTOR_ELEMENTS:
        multiplying = elements * call.k * _VECTOR_TIME
    gemm = _XLA_LAUNCH + _overlapped(multiplying, _factor_bytes(call) + product_bytes)
    # Each further term of a sum is a GEMM of its own, which reads the sum so far and writes it again.
    gemm += (call.terms - 1) * (_XLA_LAUNCH + _memory_time(2 * product_bytes))
    if _cublas_has(program):
        return gemm
    # XLA mostly reads the product once for a reduction, and again for the other results.
    passes = 2 if len(program.results) > 1 and any(step.op == "reduce" for step in program.steps) else 1
    per_element = instructions(config, exact_tanh=True) / config.accumulator_registers
    arithmetic = elements / 32 * per_element / (_XLA_INSTRUCTIONS * multiprocessors)
    memory = _memory_time(passes * product_bytes + _epilogue_bytes(call))
    return gemm + passes * _PASS_LAUNCH + max(arithmetic, memory)


def _cublas_has(program: Program) -> bool:
    """Whether the epilogue is at most a bias and a ReLU, in the dtype of the product."""
    ops = [step.op for step in program.steps if step.op not in ("acc", "narrow", "constant", "load")]
    whole, bias = (Matrix(program.product_dtype, varies) for varies in (Bits(-1, 0, -1), Bits(cols=-1)))
    has_known_steps = ops in ([], ["add"], ["max"], ["add", "max"])
    return has_known_steps and program.results == (whole,) and program.operands == (bias,) * ("add" in ops)


def _overlapped(computing: float, moved_bytes: float) -> float:
    """The longer of computing and waiting for memory, and up to 30% more where the two are close."""
    return (computing**2.7 + _memory_time(moved_bytes) ** 2.7) ** (1 / 2.7)


def _memory_time(moved_bytes: float) -> float:
    bytes_in_flight = device.target().bytes_in_flight
    assert bytes_in_flight, "it is known for Hopper"
    return moved_bytes / bytes_in_flight * _MEMORY_LATENCY


@functools.lru_cache(maxsize=1024)
def _tile_costs(config: Config) -> tuple[int, float, float]:
    """These walk over every register, and a call is planned several times on its way to a kernel."""
    return instructions(config), _transfer_time(config), _early_load_time(config)


def _transfer_time(config: Config) -> float:
    operands, results = config.program.operands, config.program.results

    def full_boxes(boxes: Sequence[Box], matrices: Sequence[Matrix]) -> float:
        return sum(config.box_bytes(matrices[box.array]) for box in boxes) / 128

    direct = [m for i, m in enumerate(operands) if i not in config.queued_operands + config.early_operands]
    direct += [m for i, m in enumerate(results) if i not in config.queued_results]
    return (
        _BOX_READ * full_boxes(config.operand_boxes, operands)
        + _BOX_WRITTEN * full_boxes(config.result_boxes, results)
        + _DIRECT_ACCESS * sum(len(config.units(matrix.varies)) for matrix in direct)
    )


def _early_load_time(config: Config) -> float:
    """Loads that start the main loop delay it, unless all of a warp's rows read the same address."""
    early = (config.program.operands[i].varies for i in config.early_operands)
    return _EARLY_LOAD * sum(len(config.units(varies)) for varies in early if varies.rows & 1)


def _uncached_part(count: int) -> float:
    return min(1, max(0, (count - _CACHED_INSTRUCTIONS) / (_UNCACHED_INSTRUCTIONS - _CACHED_INSTRUCTIONS)))


def _is_cramped(config: Config) -> bool:
    """Beside an accumulator of 192 registers, operands wider than one float32, or tall groups, spill."""
    dense = [
        matrix for matrix in config.program.operands if matrix.varies.rows & 1 and matrix.varies.cols & 2
    ]
    is_hungry = sum(map(itemsize, dense)) > 4 or config.program.crossed & WARP_BITS
    return bool(is_hungry) and config.accumulator_registers > 128


def _local_batch(call: GemmCall) -> int:
    return math.ceil(call.batch / call.devices)


def _factor_bytes(call: GemmCall) -> int:
    return 2 * _local_batch(call) * call.k * (call.rows + call.cols * call.program.halves)


def _epilogue_bytes(call: GemmCall) -> int:
    shapes, matrices = call.operand_shapes + call.result_shapes, call.program.operands + call.program.results
    return _local_batch(call) * sum(
        math.prod(s[1:]) * itemsize(m) for s, m in zip(shapes, matrices, strict=True)
    )
