"""The cast kernel's first step after a norm, which applies the rows' statistics, the weight and the bias."""

from typing import Any

from cutlass import Int32, Int64, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.norm import arithmetic
from jaxnorm.backends.cuda.norm.tile import element_address
from jaxnorm.backends.cuda.ptx import pointwise
from jaxnorm.backends.cuda.ptx.vectors import Packed
from jaxnorm.backends.cuda.quantize.tile import PATCH, Patch
from jaxnorm.spec.norm import Normalisation, NormSpec


def normalised_patch(
    spec: NormSpec, x: cute.Tensor, by: Normalisation[cute.Tensor], row: Int32, col: Int32
) -> Patch:
    """The norm's result from `row` and `col` on, with zeros below the last row. Tiles fill the width."""
    (rows, cols), dtype = x.shape, x.element_type

    def load(array: Any, index: Any, length: int) -> Any:
        if array is None:
            return None
        return Packed(array.element_type, length).load("global", element_address(array.iterator, index))

    # Rows past the end read the last one. With predicates, ptxas would put off some loads until others end.
    lines = [control.select(row + i < rows, row + i, rows - 1) for i in range(PATCH)]
    patch = [load(x, Int64(line) * Int64(cols) + Int64(col), PATCH) for line in lines]
    means, rstds = ([load(statistic, line, 1) for line in lines] for statistic in (by.mean, by.rstd))
    parameters = [load(parameter, col, PATCH) for parameter in (by.weight, by.bias)]

    def normalised(i: int) -> list[Int32]:
        centred = patch[i].unpack() if by.mean is None else patch[i].unpack() - means[i].unpack()[0]
        y = arithmetic.affine(centred * rstds[i].unpack()[0], parameters, spec, dtype)
        words = (pointwise.pack(spec.out_dtype.name, [y[j], y[j + 1]])[0] for j in range(0, PATCH, 2))
        return [control.select(rows - row > i, word, Int32(0)) for word in words]

    return list(map(normalised, range(PATCH)))
