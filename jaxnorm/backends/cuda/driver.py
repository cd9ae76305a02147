"""What only the CUDA driver knows about a GPU. It needs the CUDA extra, which brings `cuda.bindings`."""

import contextlib
from typing import Any

import cuda.bindings.driver as cuda

# The driver answers questions about launches only for a kernel, so this is one that does nothing.
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs, such as `(12, 9)`."""
    version = _checked(cuda.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def clock_and_bandwidth(ordinal: int) -> tuple[float, float]:
    """The multiprocessors' peak clock in MHz, and the memory's peak rate in bytes a microsecond."""
    gpu, names = _checked(cuda.cuDeviceGet(ordinal)), cuda.CUdevice_attribute
    kilohertz, memory_kilohertz, bus_bits = (
        _checked(cuda.cuDeviceGetAttribute(attribute, gpu))
        for attribute in (
            names.CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
            names.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            names.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        )
    )
    return kilohertz / 1000, 2 * memory_kilohertz / 1000 * bus_bits / 8  # two transfers a cycle


def max_cluster(ordinal: int, shared_bytes: int) -> int:
    """The most blocks in a cluster, if each fills a multiprocessor's shared memory. For sm_90 and newer."""
    with contextlib.ExitStack() as cleanup:
        gpu = _checked(cuda.cuDeviceGet(ordinal))
        context = _checked(cuda.cuDevicePrimaryCtxRetain(gpu))
        cleanup.callback(cuda.cuDevicePrimaryCtxRelease, gpu)
        _checked(cuda.cuCtxPushCurrent(context))
        cleanup.callback(cuda.cuCtxPopCurrent)
        module = _checked(cuda.cuModuleLoadData(_EMPTY_KERNEL))
        cleanup.callback(cuda.cuModuleUnload, module)

        kernel = _checked(cuda.cuModuleGetFunction(module, b"empty"))
        for attribute, value in [
            (cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
            (cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
        ]:
            _checked(cuda.cuFuncSetAttribute(kernel, attribute, value))
        launch = cuda.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = 16, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = 1024, 1, 1
        launch.sharedMemBytes = shared_bytes
        return _checked(cuda.cuOccupancyMaxPotentialClusterSize(kernel, launch))


def _checked(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"The CUDA driver answered a query with {status.name}. Use backend='reference'.")
    return values[0] if values else None
