"""Each sequence's slots by position, kept on the device so that a step sends only what is new."""

import numpy as np
import torch

from lookup.runners.base import ForwardBatch
from lookup.runners.cuda.tiling import Limits

CATCH_UP = 1024  # context slots that a step's upload has room for; more take a copy of their own


class SlotTables:
    """A table holds a segment's context, and after it the slots of this step's nodes.

    With a `window` it holds window slots, and is right only that far back.
    """

    def __init__(self, limits: Limits, device: torch.device, window: int | None = None) -> None:
        self.window = window
        self._width = limits.context + limits.nodes
        self.sink = limits.segments * self._width  # the cell that padding writes to
        self.cells = torch.zeros(self.sink + 1, dtype=torch.int32, device=device)
        self._free = list(range(0, self.sink, self._width))
        # By key, least recently used first: the table's first cell, and how much of the context it holds.
        self._held: dict[int, tuple[int, int]] = {}

    def update(self, batch: ForwardBatch) -> tuple[list[int], list[int], np.ndarray]:
        """Each segment's first cell, how many of its context's last slots the step must write, and all those slots."""
        tables, counts, slots, room, held = [], [], [], CATCH_UP, self._held
        window, width = self.window, self._width
        for key, past, start, stop, _, window_context, _ in batch.segments:
            past = window_context if window and window_context is not None else past
            if (context := len(past)) + stop - start > width:
                raise ValueError(f"A sequence of {context + stop - start} tokens is longer than the runner's context")
            table, known = held.pop(key) if key in held else (self._claim(), 0)
            held[key] = table, context
            missing = min(context - known, window) if window else context - known
            if missing > room:
                self.cells[table + context - missing : table + context].copy_(torch.tensor(past[-missing:]))
                missing = 0
            room -= missing
            tables.append(table)
            counts.append(missing)
            slots.append(past[context - missing :])
        return tables, counts, np.concatenate(slots, dtype=np.int32)

    def release(self, key: int) -> None:
        if held := self._held.pop(key, None):
            self._free.append(held[0])

    def _claim(self) -> int:
        return self._free.pop() if self._free else self._held.pop(next(iter(self._held)))[0]
