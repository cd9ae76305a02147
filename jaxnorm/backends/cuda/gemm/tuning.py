"""Which tiling is fastest for a call.

The estimates are in microseconds. Their constants were fitted to timings on an H200, and are scaled by the
GPU's `Rates`.
"""

import functools
import math
from collections.abc import Sequence

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm.config import WARP_BITS, Box, Config, Tiling, count_steps, itemsize
from jaxnorm.backends.cuda.gemm.instructions import instructions
from jaxnorm.spec.gemm import GemmCall
from jaxnorm.spec.program import Matrix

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
# Each group of ragged rows ends in a partly empty tile, so clusters whose blocks lie side by side waste less.
RAGGED_STEP_TIMES = {
    Tiling(128, 192, pingpong=True, cluster_n=2): (0.449, 0.495),
    Tiling(128, 256, pingpong=False, cluster_n=2): (0.612, 0.660),
    Tiling(128, 128, pingpong=True, cluster_n=2): (0.296, 0.351),
}
# A gathered factor cannot be multicast, so a cluster shares the other one.
GATHERING_STEP_TIMES = {
    "a": {
        Tiling(128, 192, pingpong=True, cluster_m=2): (0.449, 0.500),
        Tiling(128, 256, pingpong=False, cluster_m=2): (0.612, 0.670),
        Tiling(128, 128, pingpong=True, cluster_m=2): (0.296, 0.375),
        Tiling(64, 128, pingpong=True): (0.145, 0.321),
    },
    "b": {
        Tiling(192, 128, pingpong=True, cluster_n=2): (0.454, 0.507),
        Tiling(128, 256, pingpong=False, cluster_n=2): (0.612, 0.680),
        Tiling(128, 128, pingpong=True, cluster_n=2): (0.296, 0.375),
    },
}
_LAUNCH = 2.0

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


def _step_times(call: GemmCall) -> dict[Tiling, tuple[float, float]]:
    if call.gathered:
        return GATHERING_STEP_TIMES[call.gathered[0]]
    return STEP_TIMES | RAGGED_STEP_TIMES if call.ragged == "rows" else STEP_TIMES


def best_config(call: GemmCall, multiprocessors: int) -> Config | None:
    configs = [config for tiling in _step_times(call) if (config := Config.of(call, tiling)).fits]
    return min(
        configs,
        key=lambda config: (_is_cramped(config), kernel_time(call, config, multiprocessors)),
        default=None,
    )


def kernel_time(call: GemmCall, config: Config, multiprocessors: int) -> float:
    tiling = config.tiling
    down = math.ceil(call.rows / tiling.cluster_rows)
    if call.ragged == "rows":
        down = max(down + _used_groups(call) // 2, _used_groups(call))
    across = math.ceil(call.cols / (config.tile_cols * tiling.cluster_n))
    load = local_batch(call) * down * across / (multiprocessors // tiling.cluster_size)
    rounds, (idle, full) = math.ceil(load), _step_times(call)[tiling]
    count, transfers, early_loads = _tile_costs(config)
    rates = device.target().rates
    main_loop = count_steps(call) * max(idle, full * min(1, load)) / rates.tensor + early_loads

    arithmetic, fetching = _INSTRUCTION * count / rates.clock, _FETCH * count * _uncached_part(count)
    epilogue = arithmetic + transfers
    if tiling.pingpong:  # one warpgroup's epilogue hides behind the other's main loop
        turn = max(main_loop + _INTERFERENCE * arithmetic, (main_loop + epilogue) / 2) + fetching / 2
        busy = main_loop + epilogue + fetching + (rounds - 1) * turn
    else:
        busy = rounds * (main_loop + _BOTH_WARPGROUPS * epilogue + fetching)
    return _LAUNCH + overlapped(busy, factor_bytes(call) + epilogue_bytes(call))


def overlapped(computing: float, moved_bytes: float) -> float:
    """The longer of computing and waiting for memory, and up to 30% more where the two are close."""
    return (computing**2.7 + memory_time(moved_bytes) ** 2.7) ** (1 / 2.7)


def memory_time(moved_bytes: float) -> float:
    return moved_bytes / device.target().rates.bandwidth


@functools.lru_cache(maxsize=1024)
def _tile_costs(config: Config) -> tuple[int, float, float]:
    """These walk over every register, and a call is planned several times on its way to a kernel."""
    return instructions(config), _transfer_time(config), _early_load_time(config)


def _transfer_time(config: Config) -> float:
    operands, results = config.program.operands, config.program.results

    def full_boxes(boxes: Sequence[Box], matrices: Sequence[Matrix]) -> float:
        return sum(config.box_bytes(matrices[box.array]) for box in boxes) / 128

    direct = [m for i, m in enumerate(operands) if i not in config.queued_operands + config.early_operands]
    direct += [m for i, m in enumerate(results) if i not in config.queued_results and not m.cast]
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


def local_batch(call: GemmCall) -> int:
    return math.ceil(call.batch / call.devices)


def _used_groups(call: GemmCall) -> int:
    return min(call.groups, call.rows)


def factor_bytes(call: GemmCall) -> int:
    matrices = _used_groups(call) if call.ragged == "rows" else 1
    k = call.k // call.groups if call.ragged == "k" else call.k
    return 2 * local_batch(call) * k * (call.rows + matrices * call.cols * call.program.halves)


def epilogue_bytes(call: GemmCall) -> int:
    shapes, matrices = call.operand_shapes + call.result_shapes, call.program.operands + call.program.results
    return local_batch(call) * sum(
        math.prod(s[1:]) * itemsize(m) for s, m in zip(shapes, matrices, strict=True)
    )
