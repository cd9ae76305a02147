"""How a norm kernel is launched, and how it waits for the kernel before it."""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from jaxnorm.backends.cuda.norm.config import Tiling


def shared_address(allocator: SmemAllocator, size: int) -> Int32:
    return Int32(allocator.allocate(size, byte_alignment=128).toint()) if size else Int32(0)


def start(
    kernel: Any, name: str, arguments: tuple[Any, ...], tiling: Tiling, clusters: Any, pdl: bool, stream: Any
) -> None:
    """Launches a `@cute.kernel` method under the name that profiles will show."""
    kernel.set_name_prefix(
        f"jaxnorm_{name}_{tiling.width}", remove_cutlass_symbol=True, keep_mangled_name=False
    )
    kernel(*arguments).launch(
        grid=(Int32(clusters) * tiling.cluster, 1, 1),
        block=(tiling.block_threads, 1, 1),
        cluster=(tiling.cluster, 1, 1) if tiling.cluster > 1 else None,
        min_blocks_per_mp=tiling.blocks,
        preferred_smem_carveout=-1,  # the driver's choice; left open, CuTeDSL would need a GPU to compile
        use_pdl=pdl,
        stream=stream,
    )


def wait_for_inputs(pdl: bool) -> None:
    """A dependent launch starts early, and must touch no global memory before this."""
    if pdl:
        cute.arch.griddepcontrol_wait()


def let_next_kernel_start(pdl: bool) -> None:
    if pdl:
        cute.arch.griddepcontrol_launch_dependents()
