"""A `Model` on the device: the embeddings, the blocks around the parts, and the head."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn import functional

from lookup.models import spec
from lookup.models.drafters.spec import Tap
from lookup.models.transforms.shard import whole_head
from lookup.progress import Progress
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.images import add_features
from lookup.runners.cuda.kernels.products import take_rows
from lookup.runners.cuda.kernels.rows import ResidualUpdate, normalize
from lookup.runners.cuda.packing import DeviceMatrix
from lookup.runners.cuda.parts import AttentionForward, ForwardContext, PartForward, load_part
from lookup.runners.cuda.pools import Pools
from lookup.runners.cuda.weights import Loader

if TYPE_CHECKING:
    from lookup.runners.parallel.group import RankGroup


class DecoderInput(NamedTuple):
    """What a drafter's head gives its layers in place of the embeddings."""

    residual: torch.Tensor  # [node, hidden]
    first_branch: torch.Tensor | None = None  # what the first block reads in place of the residual


class DecoderOutput(NamedTuple):
    hidden: torch.Tensor  # [node, hidden]: after the last norm and the logits' scale, as `Decoder.logits` takes it
    residual: torch.Tensor  # fp32, from before that norm
    tapped: list[torch.Tensor]  # for each tap


def embed(model: spec.Model, table: DeviceMatrix, tokens: torch.Tensor, dtype: torch.dtype) -> ResidualUpdate:
    """The embeddings are the update's `multiplier` times its `values`."""
    rows = take_rows(table, tokens, dtype)
    scale = model.embedding_scale
    if norm := model.embedding_norm:  # Before a norm, a scale only changes how much the epsilon weighs.
        return ResidualUpdate(normalize(rows, spec.Norm(norm.weight, norm.epsilon / scale**2), dtype))
    return ResidualUpdate(rows, multiplier=scale)


class Decoder:
    """The small tensors of `model` are on the device already. With `ranks`, it is one rank's shard."""

    def __init__(self, model: spec.Model, loader: Loader, progress: Progress, ranks: "RankGroup | None" = None) -> None:
        self.model = model
        self.ranks = ranks
        self.dtype = loader.dtype
        self.products = loader.products
        self._frequencies = {rope: torch.tensor(rope.frequencies).to(loader.device) for rope in model.find(spec.Rope)}
        self._axes = {rope: torch.tensor(rope.axes).to(loader.device) for rope in self._frequencies if rope.axes}
        self._last_norm = spec.Norm(model.norm.weight * model.logit_scale, model.norm.epsilon)
        head = whole_head(model)
        self._gathers_logits = head is not model.head
        self._head_share = -(-head.rows // (ranks.size if ranks else 1))  # The last rank may have fewer rows.
        if ranks and self._gathers_logits and head is model.embedding:
            loader.place_within(model.head, model.embedding, ranks.rank * self._head_share)
        self._head = loader.projection(spec.Linear(model.head)).products[0]
        self.tables = [loader.matrix(model.embedding)]
        if per_layer := model.layer_embeddings:
            self.tables.append(loader.matrix(per_layer.table))
            self._embedding_projection = loader.projection(per_layer.projection)
        self._parts: dict[spec.Part, PartForward] = {}
        for index, layer in enumerate(model.layers):
            self._parts |= {b.part: load_part(b.part, loader) for block in layer.blocks for b in block.branches}
            progress("Loading weights", index + 1, len(model.layers))

    def forward(
        self,
        buffers: InputBuffers,
        pools: Pools,
        bucket: int,
        given: DecoderInput | None = None,
        taps: Sequence[Tap] = (),
    ) -> DecoderOutput:
        """Each residual add is fused into the norm that follows it."""
        model = self.model
        tokens = buffers.device.tokens[:bucket]
        update = ResidualUpdate(given.residual) if given else embed(model, self.tables[0], tokens, self.dtype)
        residual = torch.zeros_like(update.values, dtype=torch.float32)
        rotations = self.rotations(buffers.device.rope_positions[:bucket])
        context = ForwardContext(buffers, pools, residual, rotations, ranks=self.ranks)
        if model.image_levels:
            add_features(residual, buffers.features[0], buffers.device.feature_rows, replaced=update.values)
        if model.layer_embeddings:
            embedded = update.values * update.multiplier
            if model.image_levels:
                embedded += residual
            context.layer_embeddings = self._layer_embeddings(model.layer_embeddings, tokens, embedded)
        tapped: dict[Tap, torch.Tensor] = {}

        def read_taps(layers: int) -> None:
            tapped.update({tap: normalize(residual, tap.norm, self.dtype) for tap in taps if tap.layers == layers})

        x = given.first_branch if given else None
        for index, layer in enumerate(model.layers):
            for block in layer.blocks:
                update = self._block(block, update, layer.scale if block is layer.blocks[-1] else 1.0, context, x)
                x = None
                if block is layer.blocks[0]:  # It has added the layer before to the residual, and not yet itself.
                    read_taps(index)
            if index + 1 < model.image_levels:  # DeepStack. The layer's scale is still to come, with its last update.
                add_features(residual, buffers.features[index + 1], buffers.device.feature_rows, 1 / update.scale)
        hidden = normalize(residual, self._last_norm, self.dtype, update)
        read_taps(len(model.layers))
        return DecoderOutput(hidden, residual, [tapped[tap] for tap in taps])

    def write_keys(self, x: torch.Tensor, buffers: InputBuffers, pools: Pools) -> None:
        """Every layer projects its keys and values straight from `x`, [node, hidden]."""
        context = ForwardContext(buffers, pools, x, self.rotations(buffers.device.rope_positions[: len(x)]))
        for part in self._parts.values():
            if isinstance(part, AttentionForward):
                part.write_keys(x, context)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._head(hidden, wide=True)
        if cap := self.model.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        if not (self.ranks and self._gathers_logits):
            return logits
        if missing := self._head_share - logits.shape[1]:
            logits = functional.pad(logits, (0, missing))
        gathered = self.ranks.all_gather(logits)  # [rank, row, share]
        return gathered.transpose(0, 1).flatten(1)[:, : self.model.vocab_size].contiguous()

    def rotations(self, positions: torch.Tensor) -> dict[spec.Rope, torch.Tensor]:
        """From [node, axis] to [node, 2, frequency]: cosines and sines."""
        rotations = {}
        for rope, frequencies in self._frequencies.items():
            by_frequency = positions.index_select(1, self._axes[rope]) if rope.axes else positions[:, :1]
            angles = by_frequency * frequencies
            rotations[rope] = torch.stack([angles.cos(), angles.sin()], 1).mul_(rope.scale)
        return rotations

    def _block(
        self, block: spec.Block, update: ResidualUpdate, scale: float, context: ForwardContext, x: torch.Tensor | None
    ) -> ResidualUpdate:
        """With `x`, the first branch reads that."""
        first = block.branches[0]
        normed = {first.norm: normalize(context.residual, first.norm, self.dtype, update)}
        if x is not None:
            normed[first.norm] = x
        results = []
        partial = []  # results that can share one all-reduce
        for branch in block.branches:
            if branch.norm not in normed:
                normed[branch.norm] = normalize(context.residual, branch.norm, self.dtype)
            y = self._parts[branch.part](normed[branch.norm], context)
            if branch.post_norm:
                y = self._sum_over_ranks(y) if branch.is_sharded else y
                results.append(normalize(y, branch.post_norm, self.dtype))
            elif branch.is_sharded:
                partial.append(y)
            else:
                results.append(y)
        if partial:
            results.append(self._sum_over_ranks(functools.reduce(torch.add, partial)))
        return ResidualUpdate(
            functools.reduce(torch.add, results), norm=block.post_norm, multiplier=block.multiplier, scale=scale
        )

    def _sum_over_ranks(self, y: torch.Tensor) -> torch.Tensor:
        assert self.ranks
        self.ranks.all_reduce(y)
        return y

    def _layer_embeddings(self, e: spec.LayerEmbeddings, tokens: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
        """Gemma's per-layer embeddings: a [node, size] tensor for each layer."""
        size = len(e.norm.weight)
        looked_up = take_rows(self.tables[1], tokens, self.dtype).float().mul_(e.table_scale).view(-1, size)
        projected = self._embedding_projection(x)[0].mul_(e.projection_scale).view(-1, size)
        embeddings = normalize(looked_up, None, self.dtype, ResidualUpdate(projected, e.norm, scale=e.scale))
        return list(embeddings.view(len(x), -1, size).unbind(1))
