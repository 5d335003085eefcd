"""The head under tensor parallelism: each rank computes a run of the vocabulary's logits, and all are gathered."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from lookup.models.spec import Model
from lookup.models.transforms.shard import whole_head
from lookup.runners.cpu.builder import Builder
from lookup.runners.cpu.packing import BLOCK

if TYPE_CHECKING:
    from lookup.runners.parallel.group import RankGroup


class ShardedHead:
    """`matrix` is what this rank multiplies by. If the head is tied, that is a view of the packed embedding."""

    def __init__(self, builder: Builder, model: Model, ranks: "RankGroup") -> None:
        self._ranks = ranks
        self._share = math.ceil(whole_head(model).rows / ranks.size)
        self._rows = model.head.rows  # The last rank may have fewer than a share.
        self._skipped = 0  # A view starts at a whole block, so its first few rows are the previous rank's.
        self.matrix = model.head
        if whole_head(model) is model.embedding:
            first = ranks.rank * self._share
            self._skipped = first % BLOCK
            self.matrix = builder.table_view(model.embedding, first - self._skipped, first + self._rows)

    def gather(self, own: np.ndarray) -> np.ndarray:
        """From the products with `matrix` to all ranks' logits, with some padding after each row."""
        outputs = len(own)
        if not outputs:
            return np.empty((0, self._ranks.size * self._share), np.float32)
        share = np.zeros((outputs, self._share), np.float32)
        share[:, : self._rows] = own[:, self._skipped : self._skipped + self._rows]
        by_rank = self._ranks.all_gather(torch.from_numpy(share)).numpy()
        return by_rank.transpose(1, 0, 2).reshape(outputs, -1)
