"""Each sequence's slots by position, kept on the device so that a step sends only what is new."""

from collections import OrderedDict

import numpy as np
import torch

from lookup.runners.base import Batch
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
        self._held: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def update(self, batch: Batch) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Each segment's first cell, then the cells that the step must write and their slots."""
        tables, firsts, counts, slots, room = [], [], [], [], CATCH_UP
        own = batch.slots if self.window is None or batch.window_slots is None else batch.window_slots
        for segment in batch.segments:
            past = segment.context if self.window is None or segment.window_context is None else segment.window_context
            context = len(past)
            if context + segment.size > self._width:
                raise ValueError(f"A sequence of {context + segment.size} tokens is longer than the runner's context")
            table, known = self._held.pop(segment.key) if segment.key in self._held else (self._claim(), 0)
            self._held[segment.key] = table, context
            known = max(known, context - (self.window or context))
            if context - known > room:
                self.cells[table + known : table + context].copy_(torch.tensor(past[known:]))
                known = context
            room -= context - known
            tables.append(table)
            firsts.append(table + known)
            counts.append(context - known + segment.size)
            slots += [past[known:], own[segment.start : segment.stop]]
        ends = np.cumsum(counts)
        return tables, (np.add(firsts, counts) - ends).repeat(counts) + np.arange(ends[-1]), np.concatenate(slots)

    def release(self, key: int) -> None:
        if held := self._held.pop(key, None):
            self._free.append(held[0])

    def _claim(self) -> int:
        return self._free.pop() if self._free else self._held.popitem(last=False)[1][0]
