"""How the recurrent layers' kernels read a `Walk`, and share its state out among tasks."""

import triton
import triton.language as tl

from lookup.runners.cuda.recurrence import CHUNK, SERIAL, Walk

# A kernel can only read globals that are constexpr.
CHUNK_ROWS = tl.constexpr(CHUNK)
SERIAL_ROWS = tl.constexpr(SERIAL)
SOURCE = tl.constexpr(Walk._fields.index("source"))
TARGET = tl.constexpr(Walk._fields.index("target"))
ACCEPTED = tl.constexpr(Walk._fields.index("accepted"))
WALK_WIDTH = tl.constexpr(len(Walk._fields))
_START = tl.constexpr(Walk._fields.index("start"))
_ACCEPTED_START = tl.constexpr(Walk._fields.index("accepted_start"))
_TRUNK = tl.constexpr(Walk._fields.index("trunk"))
_SIZE = tl.constexpr(Walk._fields.index("size"))

_COLUMNS = 32


def state_columns(heads: int, width: int, programs: int) -> int:
    """How many columns of a head's state one task takes: half as many, if half of the device would be idle.

    `heads` counts those of all the walks that a step can have.
    """
    return _COLUMNS // 2 if 2 * heads * triton.cdiv(width, _COLUMNS) <= programs else _COLUMNS


@triton.jit  # type: ignore[untyped-decorator]
def walk_lengths(walk: tl.tensor) -> tl.tensor:
    """The length of the walk's chain, and that of the whole walk."""
    accepted = tl.load(walk + ACCEPTED)
    return accepted + tl.load(walk + _TRUNK), accepted + tl.load(walk + _SIZE)


@triton.jit  # type: ignore[untyped-decorator]
def walk_rows(walk: tl.tensor, place: tl.tensor) -> tl.tensor:
    """The rows at these places of the walk."""
    start = tl.load(walk + _START)
    accepted_start = tl.load(walk + _ACCEPTED_START)
    accepted = tl.load(walk + ACCEPTED)
    return place + tl.where(place < accepted, accepted_start, start - accepted)
