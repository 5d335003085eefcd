"""Puts images' features into the residual."""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.models.spec import Model
from lookup.runners.base import ImageNodes
from lookup.runners.cpu.buffers import Buffer, Count
from lookup.runners.cpu.builder import Builder
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.simd import LANES, load, store


class ImageFeatures:
    def __init__(self, builder: Builder, model: Model) -> None:
        self._builder = builder
        self._size = model.hidden
        self._count: Count = builder.space.count()
        self._nodes = builder.space.buffer(self._count, dtype=np.int32)
        self._levels = [
            builder.buffer(("features", level), self._count, model.hidden) for level in range(model.image_levels)
        ]

    def add_level(self, residual: Buffer, level: int) -> None:
        """Call it after `level` layers. It is a phase with no tasks in a step without images."""
        if level < len(self._levels):
            operation = Place(residual, self._levels[level], self._nodes, self._size, adds=level > 0)
            self._builder.program.add(place, operation, self._count)

    def set_inputs(self, images: ImageNodes | None) -> None:
        space = self._builder.space
        if images is None:
            space.set(self._count, 0)
            return
        space.fill(self._nodes, images.nodes)
        for buffer, features in zip(self._levels, images.features, strict=True):
            space.read(buffer)[:, : self._size] = features.float().numpy(force=True)


class Place(NamedTuple):
    residual: Array
    features: Array
    nodes: Array
    size: int
    adds: int  # Otherwise the features replace what is there.


@kernel
def place(op: Place, row: int) -> None:
    out = op.residual[op.nodes[row]]
    for i in range(0, op.size, LANES):
        features = load(op.features[row], i)
        store(out, i, features + load(out, i) if op.adds else features)
