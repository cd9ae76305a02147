"""Loads and stores of one to four registers, and of whole 16 x 16 blocks of 16-bit elements.

`size` is the bytes that one lane moves: 1, 2, 4, 8 or 16. Each four, or fewer, take one register.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Int32

from jaxnorm.backends.cuda.ptx.assembly import Scalar, effect, operand_list


def load_global(address: Scalar, offset: int, size: int, live: Scalar) -> list[Scalar]:
    """Gives zeros where `live` is false."""
    suffix, count = _access(size)
    clear = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
    load = f"@${count + 1} ld.global.{suffix} {operand_list(0, count)}, [${count} + {offset}];"
    return effect(f"{clear} {load}", [Int32] * count, address, live)


def store_global(address: Scalar, offset: int, size: int, live: Scalar, words: Sequence[Scalar]) -> None:
    suffix, count = _access(size)
    effect(f"@$1 st.global.{suffix} [$0 + {offset}], {operand_list(2, count)};", [], address, live, *words)


def load_shared(address: Scalar, size: int, kind: type = Int32) -> list[Scalar]:
    suffix, count = _access(size)
    return effect(f"ld.shared.{suffix} {operand_list(0, count)}, [${count}];", [kind] * count, address)


def store_shared(address: Scalar, size: int, words: Sequence[Scalar], live: Scalar = True) -> None:
    suffix, count = _access(size)
    if live is True:
        effect(f"st.shared.{suffix} [$0], {operand_list(1, count)};", [], address, *words)
    else:
        effect(f"@$1 st.shared.{suffix} [$0], {operand_list(2, count)};", [], address, live, *words)


def start_copy(target: Scalar, source: Scalar, zeros: Scalar) -> None:
    """Of 16 bytes, from global to shared memory. Where `zeros` holds, it reads nothing and writes zeros."""
    effect("cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", [], target, source, zeros)


def load_block(address: Scalar) -> list[Scalar]:
    """A lane's four words of a block in shared memory. Each lane names one half-row of the block."""
    return effect("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", [Int32] * 4, address)


def store_block(address: Scalar, words: Sequence[Scalar]) -> None:
    effect("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", [], address, *words)


def _access(size: int) -> tuple[str, int]:
    """The instruction's type suffix, and its number of registers."""
    return {16: ("v4.b32", 4), 8: ("v2.b32", 2), 4: ("b32", 1)}.get(size, (f"u{8 * size}", 1))
