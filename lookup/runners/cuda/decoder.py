"""A `Model` on the device: the embeddings, the blocks around the parts, and the head."""

import functools

import torch

from lookup.models import spec
from lookup.progress import Progress
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.products import multiply, take_rows
from lookup.runners.cuda.kernels.rows import Change, normalize
from lookup.runners.cuda.parts import Pass, Run, load_part
from lookup.runners.cuda.pools import Pools
from lookup.runners.cuda.weights import Loader


class Decoder:
    """The small tensors of `model` are on the device already."""

    def __init__(self, model: spec.Model, loader: Loader, progress: Progress) -> None:
        self.model, self.dtype, self.products = model, loader.dtype, loader.products
        self._frequencies = {rope: torch.tensor(rope.frequencies).to(loader.device) for rope in model.find(spec.Rope)}
        self._last_norm = spec.Norm(model.norm.weight * model.logit_scale, model.norm.epsilon)
        self._head = loader.projection(spec.Linear(model.head)).products[0].matrix
        self.tables = [self._head if model.head is model.embedding else loader.matrix(model.embedding)]
        if each := model.layer_embeddings:
            self.tables.append(loader.matrix(each.table))
            self._entry_projection = loader.projection(each.projection)
        self._parts: dict[spec.Part, Run] = {}
        for index, layer in enumerate(model.layers):
            self._parts |= {b.part: load_part(b.part, loader) for block in layer.blocks for b in block.branches}
            progress("Loading weights", index + 1, len(model.layers))

    def forward(self, feed: InputBuffers, pools: Pools, bucket: int) -> torch.Tensor:
        """What the head reads. Each block's change joins the residual in the kernel of the norm that follows it."""
        model, tokens = self.model, feed.device.tokens[:bucket]
        change = Change(take_rows(self.tables[0], tokens, self.dtype), multiplier=model.embedding_scale)
        residual = torch.zeros_like(change.values, dtype=torch.float32)
        p = Pass(feed, pools, residual, self.rotations(feed.device.positions[:bucket]))
        if model.layer_embeddings:
            p.entries = self._entries(model.layer_embeddings, tokens, change.values * model.embedding_scale)
        for layer in model.layers:
            for block in layer.blocks:
                change = self._block(block, change, layer.scale if block is layer.blocks[-1] else 1.0, p)
        return normalize(residual, self._last_norm, self.dtype, change)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits, cap = multiply(hidden, self._head, wide=True), self.model.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def rotations(self, positions: torch.Tensor) -> dict[spec.Rope, torch.Tensor]:
        """[node, 2, frequency]: cosines and sines."""
        angles = {rope: positions[:, None] * frequencies for rope, frequencies in self._frequencies.items()}
        return {rope: torch.stack([each.cos(), each.sin()], 1).mul_(rope.scale) for rope, each in angles.items()}

    def _block(self, block: spec.Block, change: Change, scale: float, p: Pass) -> Change:
        first = block.branches[0]
        normed, results = {first.norm: normalize(p.residual, first.norm, self.dtype, change)}, []
        for branch in block.branches:
            if branch.norm not in normed:
                normed[branch.norm] = normalize(p.residual, branch.norm, self.dtype)
            y = self._parts[branch.part](normed[branch.norm], p)
            results.append(normalize(y, branch.post_norm, self.dtype) if branch.post_norm else y)
        return Change(functools.reduce(torch.add, results), block.post_norm, block.multiplier, scale)

    def _entries(self, e: spec.LayerEmbeddings, tokens: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
        size = len(e.norm.weight)
        looked_up = take_rows(self.tables[1], tokens, self.dtype).float().mul_(e.table_scale).view(-1, size)
        projected = self._entry_projection(x)[0].mul_(e.projection_scale).view(-1, size)
        entries = normalize(looked_up, None, self.dtype, Change(projected, e.norm, scale=e.scale))
        return list(entries.view(len(x), -1, size).unbind(1))
