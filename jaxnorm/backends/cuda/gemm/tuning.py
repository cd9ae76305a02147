"""Which tiling is fastest for a call, and whether XLA would be faster still.

Both follow from estimates in microseconds, whose constants were fitted to timings on an H200.
"""

import math
from collections.abc import Sequence

from jaxnorm.backends.cuda.gemm.config import TILE_K, WARP_BITS, Config, Tiling, itemsize
from jaxnorm.spec.gemm import GemmCall
from jaxnorm.spec.program import Bits, Matrix

# The time of one step along K, on an idle GPU and on a full one. Large tiles are within 3% of one another
# for their size, so mostly the winner is the one that leaves fewest multiprocessors idle in the last round.
STEP_TIMES = {
    Tiling(128, 192, pingpong=True, cluster_m=2): (0.43, 0.507),
    Tiling(192, 128, pingpong=True, cluster_n=2): (0.43, 0.512),
    Tiling(128, 256, pingpong=False, cluster_m=2): (0.57, 0.660),
    Tiling(128, 128, pingpong=True, cluster_m=2): (0.29, 0.355),
    Tiling(128, 128, pingpong=False): (0.31, 0.42),
    Tiling(64, 128, pingpong=True): (0.13, 0.32),
}
_FEW_ROWS = 128
_LAUNCH = 2.5
_FLOPS = 800e6 / 132  # of one multiprocessor, in a microsecond
_BYTES = 4.2e6  # in a microsecond
# For 2**15 elements of an epilogue that both warpgroups work on.
_TIME_A_BYTE_READ, _TIME_A_BYTE_WRITTEN, _TIME_A_STEP = 0.8, 0.4, 0.06


def best_config(call: GemmCall, multiprocessors: int) -> Config | None:
    configs = [config for tiling in STEP_TIMES if (config := Config.of(call, tiling)).fits]
    return min(
        configs,
        key=lambda config: (_is_cramped(config), kernel_time(call, config, multiprocessors)),
        default=None,
    )


def kernel_time(call: GemmCall, config: Config, multiprocessors: int) -> float:
    tiling, program = config.tiling, call.program
    down = math.ceil(call.rows / (tiling.tile_m * tiling.cluster_m))
    across = math.ceil(call.cols / (config.tile_cols * tiling.cluster_n))
    load = _local_batch(call) * down * across / (multiprocessors // tiling.cluster_size)
    rounds, (idle, full) = math.ceil(load), STEP_TIMES[tiling]
    main_loop = math.ceil(call.k / TILE_K) * (idle + (full - idle) * min(1, load))
    steps = sum(_share(step.varies) for step in program.steps)
    transfers = _TIME_A_BYTE_READ * _bytes(program.operands) + _TIME_A_BYTE_WRITTEN * _bytes(program.results)
    epilogue = (transfers + _TIME_A_STEP * steps) * tiling.tile_m * tiling.tile_n / 2**15
    if tiling.pingpong:  # one warpgroup's epilogue hides behind the other's main loop
        return _LAUNCH + main_loop + (rounds - 1) * max(main_loop, epilogue) + 2 * epilogue
    return _LAUNCH + rounds * (main_loop + epilogue)


def is_worthwhile(call: GemmCall, config: Config, multiprocessors: int) -> bool:
    """XLA runs cuBLAS, which has narrow tiles and can split K, and then a pass over its float32 result."""
    if call.rows < _FEW_ROWS:  # cuBLAS streams a large `b` faster, by more than the fusion saves
        return call.k * call.cols * call.program.halves <= 2**20 and call.k <= 1024
    rows, cols = _local_batch(call) * call.rows, call.cols * call.program.halves
    factors = 2 * call.k * (rows + _local_batch(call) * cols)
    product = max(2 * rows * cols * call.k / (_FLOPS * multiprocessors), (factors + 4 * rows * cols) / _BYTES)
    moved = 4 + _bytes(call.program.operands) + _bytes(call.program.results)
    xla_time = 2 * _LAUNCH + product + rows * cols * moved / _BYTES
    return kernel_time(call, config, multiprocessors) < xla_time


def _is_cramped(config: Config) -> bool:
    """Beside an accumulator of 192 registers, operands wider than one float32, or tall groups, spill."""
    is_hungry = _bytes(config.program.operands) > 4 or config.program.crossed & WARP_BITS
    return bool(is_hungry) and config.accumulator_registers > 128


def _local_batch(call: GemmCall) -> int:
    return math.ceil(call.batch / call.devices)


def _bytes(matrices: Sequence[Matrix]) -> float:
    """For one element of the product."""
    return sum(itemsize(matrix) * _share(matrix.varies) for matrix in matrices)


def _share(varies: Bits) -> float:
    """The size of a value, as a part of the product's. Halves are not told apart."""
    return 0.5 ** ((~varies.rows).bit_count() + (~varies.cols).bit_count()) * (varies.rows < 0 > varies.cols)
