"""Which tiling is fastest for a call, and whether XLA would be faster still.

Both follow from estimates in microseconds, whose constants were fitted to timings on an H200.
"""

import math

from jaxnorm.backends.cuda.gemm.config import TILE_K, WARP_BITS, Plan, Tiling, itemsize
from jaxnorm.spec.epilogue.call import GemmCall
from jaxnorm.spec.epilogue.program import Bits, Program

# The time of one step along K. Large tiles are within 3% of one another for their size, so mostly the
# winner is the one that leaves fewest multiprocessors idle in the last round.
STEP_TIMES = {
    Tiling(128, 192, pingpong=True, cluster_m=2): 0.500,
    Tiling(192, 128, pingpong=True, cluster_n=2): 0.505,
    Tiling(128, 256, pingpong=False, cluster_m=2): 0.656,
    Tiling(128, 128, pingpong=True, cluster_m=2): 0.355,
    Tiling(128, 128, pingpong=False): 0.36,
    Tiling(64, 128, pingpong=True): 0.25,
}
_LAUNCH = 2.5
# For 2**15 elements of an epilogue that both warpgroups work on.
_TIME_A_BYTE, _TIME_A_STEP = 0.6, 0.06
_XLA_FLOPS, _XLA_BYTES = 800e6, 3.5e6  # a microsecond


def best_plan(call: GemmCall, multiprocessors: int) -> Plan | None:
    plans = [plan for tiling in STEP_TIMES if (plan := Plan.of(call, tiling)).fits]
    return min(
        plans, key=lambda plan: (_is_cramped(plan), kernel_time(call, plan, multiprocessors)), default=None
    )


def kernel_time(call: GemmCall, plan: Plan, multiprocessors: int) -> float:
    tiling, program = plan.tiling, call.program
    down = math.ceil(call.rows / (tiling.tile_m * tiling.cluster_m))
    across = math.ceil(call.cols / (plan.tile_cols * tiling.cluster_n))
    rounds = math.ceil(_local_batch(call) * down * across / (multiprocessors // tiling.cluster_size))
    main_loop = math.ceil(call.depth / TILE_K) * STEP_TIMES[tiling]
    steps = sum(_share(step.varies) for step in program.steps)
    epilogue = (_TIME_A_BYTE * _bytes(program) + _TIME_A_STEP * steps) * tiling.tile_m * tiling.tile_n / 2**15
    if tiling.pingpong:  # one warpgroup's epilogue hides behind the other's main loop
        return _LAUNCH + main_loop + (rounds - 1) * max(main_loop, epilogue) + 2 * epilogue
    return _LAUNCH + rounds * (main_loop + epilogue)


def xla_time(call: GemmCall) -> float:
    """cuBLAS, which can split K to fill the GPU, and then one pass over its float32 result."""
    rows, cols = _local_batch(call) * call.rows, call.cols * call.program.halves
    factors = 2 * call.depth * (rows + _local_batch(call) * cols)
    product = max(2 * rows * cols * call.depth / _XLA_FLOPS, (factors + 4 * rows * cols) / _XLA_BYTES)
    return 2 * _LAUNCH + product + rows * cols * (4 + _bytes(call.program)) / _XLA_BYTES


def _is_cramped(plan: Plan) -> bool:
    """Beside an accumulator of 192 registers, full-size operands and tall groups spill."""
    is_hungry = plan.queued_operands or plan.program.crossed & WARP_BITS
    return bool(is_hungry) and plan.accumulator_registers > 128


def _local_batch(call: GemmCall) -> int:
    return math.ceil(call.batch / call.devices)


def _bytes(program: Program) -> float:
    """What the epilogue reads and writes for one element of the product."""
    return sum(itemsize(matrix) * _share(matrix.varies) for matrix in (*program.operands, *program.results))


def _share(varies: Bits) -> float:
    """The size of a value, as a part of the product's. Halves are not told apart."""
    return 0.5 ** ((~varies.rows).bit_count() + (~varies.cols).bit_count()) * (varies.rows < 0 > varies.cols)
