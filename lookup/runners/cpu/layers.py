"""Adds a model's layers to a program, for a target or for a drafter."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from lookup.models import spec
from lookup.runners.base import ForwardBatch, FreeMasks, PoolSize, RunnerOptions
from lookup.runners.cpu import experts, rows
from lookup.runners.cpu.attention_layers import AttentionLayers
from lookup.runners.cpu.buffers import Buffer, Count, Scratch
from lookup.runners.cpu.builder import Builder, Groups, constant
from lookup.runners.cpu.products import GROUP
from lookup.runners.cpu.recurrent_layers import RecurrentLayers


class Layers:
    """`target` is given for a drafter, whose attention may read the target's keys and values."""

    def __init__(
        self,
        builder: Builder,
        model: spec.Model,
        size: PoolSize,
        options: RunnerOptions,
        kv_dtype: torch.dtype,
        target: "Layers | None" = None,
    ) -> None:
        self._builder = builder
        self._model = model
        self.nodes = builder.space.count()
        self._once = builder.space.count(1)
        self.tokens = builder.space.buffer(self.nodes, dtype=np.int32)
        self._parents = builder.space.buffer(self.nodes, dtype=np.int32)
        self.attention: AttentionLayers = AttentionLayers(
            builder, self._parents, model, size, options, kv_dtype, target.attention if target else None
        )
        self._recurrent = RecurrentLayers(builder, self._parents, size.states)
        self._pairs: dict[int, Count] = {}  # the count of (row, expert) pairs, by the router's top k

    def set_inputs(self, batch: ForwardBatch) -> None:
        space = self._builder.space
        self._builder.set_rows(self.nodes, len(batch.tokens))
        space.fill(self.tokens, batch.tokens)
        space.fill(self._parents, batch.parents)
        for top, pairs in self._pairs.items():
            space.set(pairs, top * len(batch.tokens))
        self.attention.set_inputs(batch)
        self._recurrent.set_inputs(batch)

    def discard(self, free: FreeMasks) -> None:
        self.attention.discard(free)
        self._recurrent.discard(free.states)
        self._builder.space.shrink()

    def embed(self) -> Buffer:
        model = self._model
        embedded = self._builder.embed("embedded", self.tokens, model.embedding, model.embedding_scale)
        return self._builder.norm("embedded", embedded, model.embedding_norm)

    def add(self, residual: Buffer, first_input: Buffer | None = None) -> Iterator[int]:
        """Add the layers, which update `residual` in place. Yields the number added so far, starting with 0.

        The first block reads `first_input` in place of the residual, if there is one.
        """
        model = self._model
        self._residual = residual
        if model.layer_embeddings:
            self._entries = self._layer_embeddings(model.layer_embeddings)
        inputs = itertools.chain([first_input or residual], itertools.repeat(residual))
        yield 0
        for done, layer in enumerate(model.layers, 1):
            for block in layer.blocks:
                self._block(block, next(inputs))
            self._builder.scale(residual, model.hidden, layer.scale)
            yield done

    def _block(self, block: spec.Block, x: Buffer) -> None:
        builder = self._builder
        residual = self._residual
        size = self._model.hidden
        adds_directly = len(block.branches) == 1 and block.multiplier == 1 and not block.post_norm
        # These come first, so that one all-reduce serves their sum.
        partial = [branch for branch in block.branches if branch.is_sharded and not branch.post_norm]
        for number, branch in enumerate(partial + [branch for branch in block.branches if branch not in partial]):
            result, output = self._part(branch.part, builder.norm("normed", x, branch.norm))
            if output and adds_directly and not branch.post_norm and not branch.is_sharded:
                builder.add_linear(residual, result, output)
                return
            result = builder.linear("result", result, output) if output else result
            if branch.is_sharded and branch.post_norm:
                builder.all_reduce(result)
            result = builder.norm("normed result", result, branch.post_norm)
            if len(block.branches) > 1:
                total = builder.buffer("branches", self.nodes, size)
                result = builder.add(total, result, total if number else result, size, scales=(1, number > 0))
            if number + 1 == len(partial):
                builder.all_reduce(result)
        result = builder.norm("normed", result, block.post_norm)
        builder.add(residual, residual, result, size, scales=(1, block.multiplier))

    def _part(self, part: spec.Part, x: Buffer) -> tuple[Buffer, spec.Linear | None]:
        """The part's result before its output projection, and that projection, into which the residual add can fuse."""
        builder = self._builder
        match part:
            case spec.Attention():
                return self.attention.add(part, x), part.output
            case spec.ShortConvolution():
                return self._recurrent.add_short_convolution(part, x), part.output
            case spec.GatedDeltaNet():
                return self._recurrent.add_gated_delta_net(part, x), part.output
            case spec.Mamba2():
                return self._recurrent.add_mamba2(part, x), part.output
            case spec.MoE():
                return self._moe(part, x), part.latent[1] if part.latent else None
            case spec.LayerEmbedding():
                size = part.gate.matrix.rows
                gate = builder.linear("gates", x, part.gate)
                entry = self._entries.from_column(part.index * size)
                return builder.activate(gate, entry, size, part.activation), part.down
            case spec.MLP():
                inner, share = self._activate(part, x)
                if not share:
                    return inner, part.down
                result = builder.linear("result", inner, part.down)
                return builder.pair("shared", rows.gate_all, result, share, self._model.hidden), None

    def _activate(self, mlp: spec.MLP, x: Buffer, groups: Groups | None = None) -> tuple[Buffer, Buffer | None]:
        """What `mlp.down` reads, and the result of `mlp.share`."""
        builder = self._builder
        linears = [each for each in (mlp.gate, mlp.up, mlp.share) if each]
        results = dict(zip(linears, builder.linears("gates", x, linears, groups), strict=True))
        size = mlp.up.matrix.rows // (groups.matrices if groups else 1)
        share = results[mlp.share] if mlp.share else None
        if mlp.gate is None:
            return builder.squared_relu(results[mlp.up], size), share
        return builder.activate(results[mlp.gate], results[mlp.up], size, mlp.activation), share

    def _moe(self, e: spec.MoE, x: Buffer) -> Buffer:
        builder = self._builder
        space = self._builder.space
        size = e.experts.up.matrix.columns
        routed = builder.norm("routed", self._residual, e.router_norm) if e.router_norm else x
        scores = builder.linear("scores", routed, e.router)
        scales = torch.ones(e.count) if e.scales is None else e.scales
        chosen, pairs = (builder.exact(name, self.nodes, e.top, dtype=np.int32) for name in ("chosen", "pairs"))
        weights = builder.exact("weights", self.nodes, e.top)
        route = experts.Route(chosen, weights, scores, constant(scales), e.normalized)
        if e.sigmoid:
            builder.program.add_by_row(
                experts.route_by_sigmoid, experts.RouteBySigmoid.of(route, e.sigmoid), self.nodes
            )
        else:
            builder.by_row(experts.route, route)
        if e.latent:
            x = builder.linear("latent", x, e.latent[0])

        if e.top not in self._pairs:
            self._pairs[e.top] = space.count()
        sources = builder.exact("sources", self._pairs[e.top], dtype=np.int32)
        # The count is this layer's own, since a slow thread may still be reading an earlier layer's.
        groups = Groups(space.buffer(space.count(e.count), dtype=GROUP), space.count(), e.count)
        sort = experts.Sort(
            groups=groups.table,
            active=groups.count,
            rows=sources,
            pairs=pairs,
            chosen=chosen,
            cursors=Scratch((e.count,), np.int64),
        )
        builder.program.add(experts.sort, sort, self._once)

        inner, _ = self._activate(e.experts, builder.gather(x, sources, size), groups)
        results = builder.linear("result", inner, e.experts.down, groups)
        out = builder.buffer("combined", self.nodes, size)
        return builder.by_row(experts.combine, experts.Combine(out, results, pairs, weights, size))

    def _layer_embeddings(self, each: spec.LayerEmbeddings) -> Buffer:
        builder = self._builder
        size = each.table.columns
        projected = builder.scale(
            builder.linear("projected", self._residual, each.projection), size, each.projection_scale
        )
        entries = builder.norm("entries", projected, each.norm, len(self._model.layers))
        looked_up = builder.embed("looked up", self.tokens, each.table, each.table_scale)
        return builder.add(entries, entries, looked_up, size, scales=(each.scale, each.scale))
