"""The hidden state that each slot keeps for a drafter's head, and the operations that write and read it."""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.models.drafters.spec import Drafter
from lookup.models.spec import Model
from lookup.runners.cpu.buffers import Buffer, discard, padded, zeros
from lookup.runners.cpu.builder import Builder
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.rows import copy, copy_scaled
from lookup.runners.cpu.simd import LANES
from lookup.runners.memory import hidden_state_width


def hidden_state_bytes(drafter: Drafter, target: Model) -> int:
    """They are fp32, because a residual can exceed float16's range."""
    return 4 * padded(hidden_state_width(drafter, target), LANES)


class HiddenStates:
    def __init__(self, drafter: Drafter, target: Model, slots: int) -> None:
        assert drafter.taps
        self.width = hidden_state_width(drafter, target)
        self._taps = drafter.taps
        self._tap_width = target.hidden
        self._states = zeros((slots, padded(self.width, LANES)))

    def discard(self, free_slots: np.ndarray) -> None:
        discard(self._states, free_slots)

    def add_read(self, builder: Builder, slots: Buffer) -> Buffer:
        return builder.gather(self._states, slots, self.width)

    def add_write(self, builder: Builder, x: Buffer, slots: Buffer) -> None:
        builder.program.add_by_row(scatter_rows, Scatter(self._states, x, slots, self.width), x.rows)

    def add_taps(self, builder: Builder, residual: Buffer, layers: int, slots: Buffer) -> None:
        """In the target's program, after so many layers. After the deepest tap, the states are written to `slots`."""
        taps = self._taps
        size = self._tap_width
        x = builder.buffer("taps", residual.rows, len(taps.taps) * size)
        for number, tap in enumerate(taps.taps):
            if tap.layers == layers:
                add_copy(builder, x.from_column(number * size), builder.norm("normed", residual, tap.norm), size)
        if layers == max(tap.layers for tap in taps.taps):
            x = builder.norm("normed taps", x, taps.input_norm)
            x = builder.linear("projected taps", x, taps.projection) if taps.projection else x
            self.add_write(builder, builder.norm("hidden state", x, taps.output_norm), slots)
            builder.program.mark_persistent()


def add_copy(builder: Builder, out: Buffer, x: Buffer, size: int) -> None:
    builder.by_row(copy_row, Copy(out, x, size))


def add_concatenation(
    builder: Builder, name: str, left: Buffer, left_size: int, right: Buffer, right_size: int
) -> Buffer:
    out = builder.buffer(name, left.rows, left_size + right_size)
    add_copy(builder, out, left, left_size)
    add_copy(builder, out.from_column(left_size), right, right_size)
    return out


class Copy(NamedTuple):
    """It writes nothing past `size`, so its result may lie beside another."""

    out: Array
    x: Array
    size: int


@kernel
def copy_row(op: Copy, row: int) -> None:
    copy_scaled(op.out[row], op.x[row], op.size, np.float32(1))


class Scatter(NamedTuple):
    out: Array
    x: Array
    targets: Array
    size: int


@kernel
def scatter_rows(op: Scatter, row: int) -> None:
    copy(op.out[op.targets[row]], op.x[row], op.size)
