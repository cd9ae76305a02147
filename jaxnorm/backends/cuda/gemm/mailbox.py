"""How one warp tells the other warps of its cluster a sequence of messages, of one or two numbers each.

Message `i` uses slot `i % 2` in the shared memory of every block. Each slot has a barrier that says it is
full, and in the sender's block one that says that all the readers have left it.
"""

from __future__ import annotations

from cutlass import Boolean, Int32, cute

from jaxnorm.backends.cuda import control
from jaxnorm.backends.cuda.ptx import assembly, memory

_SLOTS = 2
WORDS = 3 * _SLOTS  # of 64 bits

_SEND_TO_BLOCK = """
.reg .b32 slot, full;
mapa.shared::cluster.u32 slot, $0, $2;
mapa.shared::cluster.u32 full, $1, $2;
mbarrier.arrive.expect_tx.shared::cluster.b64 _, [full], {size};
st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{kind} [slot], {values}, [full];
"""


class Mailbox:
    """The sender is in the first of the cluster's `blocks`. Whole warps call the methods."""

    def __init__(self, words: cute.Pointer, blocks: int) -> None:
        self._full, self._empty, self._slots = words, words + _SLOTS, words + 2 * _SLOTS
        self._blocks = blocks

    def initialize(self, readers: int) -> None:
        """So many warps of each block read a message."""
        for slot in range(_SLOTS):
            cute.arch.mbarrier_init(self._full + slot, 1)
            cute.arch.mbarrier_init(self._empty + slot, readers * self._blocks)

    def wait_empty(self, message: Int32) -> Int32:
        """Sender: wait until the message two before this one has been released. Returns their slot."""
        lap, slot = assembly.divide(message, _SLOTS)
        cute.arch.mbarrier_wait(self._empty + slot, (lap & 1) ^ 1)
        return slot

    def send(self, message: Int32, *values: Int32) -> None:
        slot, lane = self.wait_empty(message), cute.arch.lane_idx()
        address, full = Int32((self._slots + slot).toint()), self._full + slot

        def to_own_block() -> None:
            memory.store_shared(address, 4 * len(values), values)
            cute.arch.mbarrier_arrive(full)

        def to_block_of_lane() -> None:
            kind, operands = (".b32", "$3") if len(values) == 1 else (".v2.b32", "{$3, $4}")
            text = _SEND_TO_BLOCK.format(size=4 * len(values), kind=kind, values=operands)
            assembly.effect(text, [], address, Int32(full.toint()), lane, *values)

        control.when(lane < self._blocks, to_block_of_lane if self._blocks > 1 else to_own_block)

    def read(self, message: Int32, default: Int32) -> Int32:
        """Waits for a message, and returns its first word."""
        lap, slot = assembly.divide(message, _SLOTS)
        control.when(message >= 0, lambda: cute.arch.mbarrier_wait(self._full + slot, lap & 1))
        return self.word(message, 0, default)

    def word(self, message: Int32, index: int, default: Int32) -> Int32:
        """Of a message that has been read and not released. For a negative number it is `default`."""
        # Only the lane that releases the slot reads it. racecheck does not let one lane vouch for its warp.
        text = f"mov.b32 $0, $3; @$2 ld.shared.b32 $0, [$1 + {4 * index}];"
        address = Int32((self._slots + assembly.divide(message, _SLOTS)[1]).toint())
        return assembly.pinned(assembly.effect(text, [Int32], address, _is_reader(message), default)[0])

    def release(self, message: Int32) -> None:
        """The sender must outlive this signal, so it must `wait_empty` for every message that is released."""
        empty, sender = (
            self._empty + assembly.divide(message, _SLOTS)[1],
            Int32(0) if self._blocks > 1 else None,
        )
        control.when(_is_reader(message), lambda: cute.arch.mbarrier_arrive(empty, sender))


def _is_reader(message: Int32) -> Boolean:
    return (cute.arch.lane_idx() == 0) & (message >= 0)
