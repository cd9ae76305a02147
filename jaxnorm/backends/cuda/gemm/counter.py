"""A counter in global memory that all blocks of one launch share, and that nothing has to zero first.

It is a small result of the launch, so no other launch sees it: not on another stream, nor in a CUDA graph
or an export. But XLA hands it over uninitialised, and a kernel or a fill to zero it would delay every GEMM.
So its 16 bytes hold the count and a seal of 96 bits. A block that does not find the seal swaps what it found
for a sealed zero, in one atomic step that only the first such block wins. The last user breaks the seal.

The seal includes the launch's number, in case a process that was killed left a count behind.
"""

from __future__ import annotations

from cutlass import Boolean, Int32, Int64

from jaxnorm.backends.cuda.ptx import assembly

# Any bits would do. These are NaNs with odd payloads, which no arithmetic gives.
_SEAL_LOW, _SEAL_HIGH = 0x7F9DFFA6, 0x7FF37F8BFFB17F95

_OPEN = f"""
.reg .b128 found, sealed, ignored;
.reg .b64 low, high, seal_low, seal_high;
.reg .pred unsealed;
mov.b64 seal_low, {_SEAL_LOW << 32};
mov.u64 seal_high, %gridid;
xor.b64 seal_high, seal_high, {_SEAL_HIGH};
ld.relaxed.gpu.global.b128 found, [$0];
mov.b128 {{low, high}}, found;
shr.u64 low, low, 32;
setp.ne.u64 unsealed, low, {_SEAL_LOW};
setp.ne.or.u64 unsealed, high, seal_high, unsealed;
mov.b128 sealed, {{seal_low, seal_high}};
@unsealed atom.relaxed.gpu.global.cas.b128 ignored, [$0], found, sealed;
"""


def open_counter(address: Int64) -> None:
    """A thread calls this before it first takes a number."""
    assembly.effect(_OPEN, [], address)


def take_number(address: Int64, live: Boolean) -> Int32:
    """The next number from 0, or 0 where `live` is false. The thread waits only when it reads the result."""
    # ptxas would share an `add` or an unlimited `inc` among the lanes, and so wait for it at once.
    text = "mov.b32 $0, 0; @$2 atom.relaxed.gpu.global.inc.u32 $0, [$1], 0x7FFFFFFF;"
    return assembly.effect(text, [Int32], address, live)[0]


def close_counter(address: Int64, live: Boolean) -> None:
    """For the thread that took the last number that any thread will take."""
    assembly.effect("@$1 st.relaxed.gpu.global.v2.b64 [$0], {0, 0};", [], address, live)
