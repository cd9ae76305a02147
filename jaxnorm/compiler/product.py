"""How much of the product's precision an epilogue uses."""

from jaxnorm.compiler.graph import Graph
from jaxnorm.jax_internals import BROADCASTS, SLICES, VIEWS, Kind
from jaxnorm.spec.program import HALF_TYPES

# These move elements without changing them, so a rounding after them might as well come before.
MOVES = Kind(VIEWS, BROADCASTS, SLICES)


def product_dtype(epilogue: Graph) -> str:
    """The 16-bit type to which the epilogue rounds the product before every use, or else float32."""
    unrounded, uses = {epilogue.inputs[0]}, set()
    for operation in epilogue.needed(epilogue.outputs):
        if not unrounded.intersection(operation.inputs):
            continue
        if operation.equation in MOVES:
            unrounded.update(operation.outputs)
        else:
            uses.add(
                str(operation.outputs[0].dtype) if operation.name == "convert_element_type" else "float32"
            )
    # A custom derivative could read the bits that its function rounds away.
    if unrounded.intersection(epilogue.outputs) or unrounded & epilogue.read_by_custom_rules:
        return "float32"
    return uses.pop() if len(uses) == 1 and uses <= set(HALF_TYPES) else "float32"
