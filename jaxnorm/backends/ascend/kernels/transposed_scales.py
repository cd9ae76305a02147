"""Copies FP8 scales out in the layouts that give each row a column."""

import tilelang.ascend.language as T

from jaxnorm.backends.ascend.kernels.tile import Arrays, Index, UbTile

_SEQUENCES, _WORDS, _PADDED_ROWS, _SCALES_PER_WORD = range(4)  # their axes in global memory


@T.macro
def copy_out(tile: UbTile, gm: Arrays, first_row: Index) -> None:
    for row in T.serial(tile.rows):
        sequence = T.truncdiv(first_row + row, _sequence_rows(gm))
        column = T.truncmod(first_row + row, _sequence_rows(gm))
        _copy_column(tile, "scales", row, gm, sequence, column)


@T.macro
def pad(tile: UbTile, gm: Arrays, block: Index, blocks: Index) -> None:
    """Zeroes the columns past each sequence's last row. The cores take the sequences in turn."""
    for turn in T.serial(T.truncdiv(_extent(gm, _SEQUENCES) - block + blocks - 1, blocks)):
        for column in T.serial(_sequence_rows(gm), _extent(gm, _PADDED_ROWS)):
            _copy_column(tile, "zero_scales", 0, gm, turn * blocks + block, column)


@T.macro
def _copy_column(tile: UbTile, name: str, row: Index, gm: Arrays, sequence: Index, column: Index) -> None:
    """The DMA engine scatters a row of the UB down a column, one word at a time."""
    scales = tile.ub[name][row, : _extent(gm, _WORDS) * _extent(gm, _SCALES_PER_WORD)]
    T.copy(scales, gm["scales"][sequence, :, column, :])


def _sequence_rows(gm: Arrays) -> Index:
    return T.truncdiv(gm["x"].shape[0], _extent(gm, _SEQUENCES))


def _extent(gm: Arrays, axis: int) -> Index:
    """Never assign this in a macro: that renames the kernel's argument, which is matched by name."""
    return gm["scales"].shape[axis]
