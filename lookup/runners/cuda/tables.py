"""Each sequence's slots by position: a block table whose blocks hold one token.

The tables stay on the device, so that a step uploads only what is new.
"""

from typing import NamedTuple

import numpy as np
import torch

from lookup.runners.base import ForwardBatch
from lookup.runners.cuda.tiling import Limits

CATCH_UP = 1024  # new context slots that a step's upload has room for; more take a copy of their own


def cells_in_upload(limits: Limits, bucket: int) -> int:
    """The most cells of a table that a step of this bucket sets."""
    return bucket + CATCH_UP + limits.rewritten * min(bucket, limits.segments)


class TableUpdate(NamedTuple):
    """The context slots that the device's tables lack, and that the step must write."""

    table_starts: list[int]  # [segment]: the first cell of its table
    missing_counts: list[int]  # [segment]: how many of its context's last slots are missing
    missing_slots: np.ndarray  # those slots, one segment after another


class SlotTables:
    """A table holds a segment's context, and after it the slots of this step's nodes.

    With a `window` it holds window slots, and only the last `window` of its context are valid.
    """

    def __init__(self, limits: Limits, device: torch.device, window: int | None = None) -> None:
        self.window = window
        self._rewritten = limits.rewritten
        self._width = limits.context + limits.nodes
        self.sink = limits.segments * self._width  # the cell that padding writes to
        self.cells = torch.zeros(self.sink + 1, dtype=torch.int32, device=device)
        self._free = list(range(0, self.sink, self._width))
        # By key, least recently used first: the table's first cell, and how much of the context it holds.
        self._held: dict[int, tuple[int, int]] = {}

    def update(self, batch: ForwardBatch) -> TableUpdate:
        """Give each segment a table. Slots that don't fit in the step's upload are copied at once."""
        tables = []
        counts = []
        slots = []
        rewritten = self._rewritten
        room = CATCH_UP + rewritten * len(batch.segments)
        held = self._held
        window = self.window
        width = self._width
        for key, past, start, stop, _, window_context, _, _ in batch.segments:
            past = window_context if window and window_context is not None else past
            if (context := len(past)) + stop - start > width:
                raise ValueError(f"A sequence of {context + stop - start} tokens is longer than the runner's context")
            table, known = held.pop(key) if key in held else (self._claim(), 0)
            held[key] = table, context
            if rewritten:
                known = max(min(known, context) - rewritten, 0)
            missing = min(context - known, window) if window else context - known
            if missing > room:
                self.cells[table + context - missing : table + context].copy_(torch.tensor(past[-missing:]))
                missing = 0
            room -= missing
            tables.append(table)
            counts.append(missing)
            slots.append(past[context - missing :])
        return TableUpdate(tables, counts, np.concatenate(slots, dtype=np.int32))

    def release(self, key: int) -> None:
        if held := self._held.pop(key, None):
            table, _ = held
            self._free.append(table)

    def _claim(self) -> int:
        """A free table, or else the least recently used one."""
        if self._free:
            return self._free.pop()
        table, _ = self._held.pop(next(iter(self._held)))
        return table
