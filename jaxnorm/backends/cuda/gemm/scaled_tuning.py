"""Which tiling is fastest for FP8 factors. As in `tuning.py`, times are an H200's microseconds."""

import math

from jaxnorm.backends.cuda import device
from jaxnorm.backends.cuda.gemm.config import Config, Tiling, count_steps
from jaxnorm.spec.gemm import GemmCall

# The time of one step along K, on an idle GPU and on a full one. A partial sum takes 64 registers, which
# leaves no room for an accumulator of 192.
STEP_TIMES = {
    Tiling(128, 256, pingpong=False, cluster_m=2): (0.61, 0.73),
    Tiling(128, 256, pingpong=False): (0.61, 0.75),
    Tiling(256, 128, pingpong=False, cluster_n=2): (0.62, 0.78),
    Tiling(128, 128, pingpong=False): (0.36, 0.44),
    Tiling(64, 128, pingpong=True): (0.26, 0.33),
}
_LAUNCH = 2.5
_EPILOGUE = 1.6  # for a tile of 2**15 elements


def best_config(call: GemmCall, multiprocessors: int) -> Config | None:
    configs = [Config.of(call, tiling) for tiling in STEP_TIMES]
    usable = [config for config in configs if config.fits and _parts_have_one_scale(call, config)]
    return min(usable, key=lambda config: kernel_time(call, config, multiprocessors), default=None)


def kernel_time(call: GemmCall, config: Config, multiprocessors: int) -> float:
    tiling = config.tiling
    down = math.ceil(call.rows / (tiling.tile_m * tiling.cluster_m))
    across = math.ceil(call.cols / (config.tile_cols * tiling.cluster_n))
    load = math.ceil(call.batch / call.devices) * down * across / (multiprocessors // tiling.cluster_size)
    idle, full = STEP_TIMES[tiling]
    main_loop = count_steps(call) * (idle + (full - idle) * min(1, load)) / device.target().rates.tensor
    return _LAUNCH + math.ceil(load) * (main_loop + _EPILOGUE * tiling.tile_m * tiling.tile_n / 2**15)


def _parts_have_one_scale(call: GemmCall, config: Config) -> bool:
    """The second half of N starts wherever the first ends, which need not be at the edge of a block."""
    is_halved = any(b.fp8 and len(b.values) < call.program.halves for _, b in call.terms)
    return not is_halved or call.cols % config.part_cols == 0
