"""Compares each kernel with its torch reference on random inputs, once for each form in which the model launches it."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np
import torch

from lookup.models import spec
from lookup.models.matrix import Matrix
from lookup.runners.base import ForwardBatch, ImageNodes
from lookup.runners.cuda.adapters import LowRanks
from lookup.runners.cuda.kernels.attention import attend
from lookup.runners.cuda.kernels.convolution import convolve
from lookup.runners.cuda.kernels.delta import delta_rule, gates_of
from lookup.runners.cuda.kernels.heads import place_heads
from lookup.runners.cuda.kernels.images import add_features
from lookup.runners.cuda.kernels.kv_rows import MAX_LEVEL, as_floats, fill_with_noise
from lookup.runners.cuda.kernels.lora import add_low_ranks
from lookup.runners.cuda.kernels.mamba import gated_norm, selective_scan, step_sizes
from lookup.runners.cuda.kernels.products import take_rows
from lookup.runners.cuda.kernels.routing import Routes, combine, route
from lookup.runners.cuda.kernels.rows import ResidualUpdate, gate, normalize, squared_relu
from lookup.runners.cuda.packing import DeviceMatrix
from lookup.runners.cuda.step import BaseStep
from lookup.runners.cuda.tiling import AttentionShape
from lookup.runners.cuda.weights import Product
from lookup.runners.validation import reference
from lookup.runners.validation.batches import relative_error

TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.004, torch.float32: 0.0002}  # several roundings
_CHUNKED = 2  # times those, for the delta rule and Mamba-2, whose chunks round the state and each product's result
_NEAR_TIE = 1e-4  # between the biased scores of a sigmoid router
_SAMPLED_ROWS = 32  # of a matrix, or of each of its experts

Item = TypeVar("Item")


class SelfCheckError(Exception):
    """The message says what came out wrong."""


def require_close(what: str, other: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if (error := relative_error(actual, expected)) > tolerance:
        raise SelfCheckError(f"{what} differs from {other} by {error:.2g}, where {tolerance:g} is allowed.")


def where_finite(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both, flat after their first dimension, with zeros where `expected` is infinite or NaN."""
    finite = expected.flatten(1).isfinite()
    return actual.flatten(1).where(finite, 0), expected.flatten(1).where(finite, 0)


class KernelChecks:
    """Checks a series of batches, in which one may continue from the states of another. It overwrites the pools.

    `window` stands in for any longer one of the model's, which would not matter in a short batch.
    """

    def __init__(self, step: BaseStep, window: int) -> None:
        self._step = step
        self._window = window
        self._dtype = step.hidden.dtype
        self._generator = torch.Generator(step.hidden.device).manual_seed(0)
        self._states: dict[spec.Convolution | spec.GatedDeltaNet | spec.Mamba2, reference.States] = {}

    def check(self, batch: ForwardBatch, bucket: int) -> None:
        """The batch must already be in the input buffers."""
        self._batch = batch
        self._bucket = bucket
        self._step.write_tables(bucket)
        self._check_parts()

    def _check_parts(self) -> None:
        model = self._step.model
        self._norms()
        self._activations()
        for a in distinct(model.find(spec.Attention), attention_form):
            self._attention(a)
        for s in distinct(model.find(spec.ShortConvolution), lambda s: s.convolution.weight.shape):
            self._convolution(s.convolution, activated=False)
        for d in distinct(
            model.find(spec.GatedDeltaNet), lambda d: (d.key_heads, d.value_heads, d.key_dim, d.value_dim)
        ):
            self._delta_rule(d)
        for m in distinct(model.find(spec.Mamba2), _mamba_form):
            self._mamba(m)
        self._products()
        adapted = [product.low_ranks for product in self._step.decoder.products if product.low_ranks]
        for weights in distinct(adapted, _low_rank_form):
            self._low_ranks(weights)
        if self._batch.images is not None:
            self._features(self._batch.images)

    def _activations(self) -> None:
        model = self._step.model
        for activation in (None, *model.find(spec.Activation)):
            gates, ups = self._noise(self._bucket, 2 * model.hidden).chunk(2, 1)
            self._expect("activation", gate(4 * gates, ups, activation), reference.gate(4 * gates, ups, activation))
        gated_by_head = [a for a in model.find(spec.Attention) if a.gate and a.gate.matrix.rows == a.heads]
        for a in distinct(gated_by_head, AttentionShape.of):
            gates = 4 * self._noise(self._bucket, a.heads)
            ups = self._noise(self._bucket, a.heads * a.kv.head_dim)
            self._expect("head gate", gate(gates, ups, None), reference.gate(gates, ups, None))
        if any(g.gate is None for g in model.find(spec.MLP)):
            ups = self._noise(self._bucket, model.hidden)
            self._expect("squared ReLU", squared_relu(ups.clone()), reference.squared_relu(ups))

    def _low_ranks(self, weights: LowRanks) -> None:
        tiles = self._step.input_buffers.adapter_tiles
        assert tiles
        x = self._noise(self._bucket, weights.down.shape[-1])
        terms = reference.low_ranks(weights.linears, self._batch, x)
        # A base result no larger than the terms, whose errors it would hide, nor too small for fp16.
        y = self._noise(*terms.shape) * terms.square().mean().sqrt().clamp(min=1e-3)
        expected = y + terms
        add_low_ranks(y, x, weights, tiles)
        self._expect("LoRA", y, expected)

    def _features(self, images: ImageNodes) -> None:
        buffers = self._step.input_buffers
        nodes = images.nodes.astype(np.int64)
        for level, features in enumerate(images.features):
            residual = self._noise(self._bucket, features.shape[1]).float()
            embedded = self._noise(*residual.shape)
            expected = residual.clone()
            expected[nodes] += 0.5 * features.to(embedded)
            kept = embedded.clone()
            if level == 0:
                kept[nodes] = 0
            add_features(
                residual, buffers.features[level], buffers.device.feature_rows, 0.5, None if level else embedded
            )
            self._expect("image feature", residual, expected)
            self._expect("image feature", embedded, kept)

    def _norms(self) -> None:
        model = self._step.model
        blocks = [(block.branches[0].norm, block.post_norm) for block in model.find(spec.Block)]
        for norm, post_norm in distinct(blocks, lambda norms: tuple(map(bool, norms))):
            residual = self._noise(self._bucket, model.hidden).float()
            values = self._noise(self._bucket, model.hidden)
            total = 0.75 * (residual + 0.5 * reference.rms_norm(values, post_norm))
            normed = normalize(
                residual, norm, self._dtype, ResidualUpdate(values, norm=post_norm, multiplier=0.5, scale=0.75)
            )
            self._expect("norm", normed, reference.rms_norm(total, norm))
            self._expect("norm", residual, total)
        for norm in distinct(model.find(spec.Norm), lambda norm: len(norm.weight)):
            x = self._noise(self._bucket, len(norm.weight)).float()
            self._expect("norm", normalize(x, norm, self._dtype), reference.rms_norm(x, norm))

    def _attention(self, a: spec.Attention) -> None:
        buffers = self._step.input_buffers
        kv = self._step.pools.kv[a.kv]
        batch = self._batch
        bucket = self._bucket
        pool = buffers.attention[AttentionShape.of(a)].pool
        nodes = len(batch.tokens)
        fill_with_noise(a.kv, kv, 1, self._generator)
        sizes = [linear.matrix.rows for linear in (a.query, a.key, a.value) if linear]
        projected = self._noise(bucket, sum(sizes)).split(sizes, 1)
        slots = buffers.device.slots[pool]
        rotations = self._step.decoder.rotations(buffers.device.rope_positions[:bucket])[a.rope] if a.rope else None
        queries = place_heads(a, projected, rotations, buffers.device.positions, slots, kv)
        expected_queries, *expected_kv = reference.heads(a, batch, projected)
        self._expect("RoPE", queries, expected_queries)
        self._expect_stored("RoPE", a.kv, kv[:, slots[:nodes].long()], expected_kv)

        if pool and batch.window_slots is not None:
            segments = tuple(each._replace(context=each.context_slots(True)) for each in batch.segments)
            batch = dataclasses.replace(batch, slots=batch.window_slots, segments=segments)
        # Scores of about 1, whatever the model's scale, so that every key counts.
        queries = self._noise(*queries.shape) / (a.scale * a.kv.head_dim**0.5)
        window = a.window and min(a.window, self._window)
        stored = as_floats(a.kv, kv).to(self._dtype)
        expected = reference.attend(a, batch, queries.unflatten(1, (a.heads, -1)), stored, window)
        self._expect("attention", attend(a, buffers, queries, kv, window), expected)

    def _expect_stored(self, kernel: str, kv: spec.KeyValues, slots: torch.Tensor, rows: list[torch.Tensor]) -> None:
        """`rows` is the keys and the values that the slots should hold, or empty if the layer writes none."""
        for actual, expected in zip(as_floats(kv, slots), rows, strict=False):
            if slots.dtype == torch.int8:  # Only an error beyond half a level counts.
                half = expected.abs().amax(-1, keepdim=True) / (2 * MAX_LEVEL.value)
                actual = actual - (actual - expected).clamp(-half, half)
            self._expect(kernel, actual, expected)

    def _convolution(self, c: spec.Convolution, activated: bool) -> torch.Tensor:
        x = self._noise(self._bucket, len(c.weight))
        mixed = convolve(c, self._step.input_buffers, x, self._step.pools.inputs[c], activated)
        states = self._states.setdefault(c, reference.States(torch.zeros_like(c.weight)))
        self._expect("convolution", mixed, states.run(self._batch, reference.convolution(c, x, activated)))
        return mixed

    def _delta_rule(self, d: spec.GatedDeltaNet) -> None:
        buffers = self._step.input_buffers
        pools = self._step.pools
        mixed = self._convolution(d.convolution, activated=True)
        rates, decays = self._noise(self._bucket, 2 * d.value_heads).chunk(2, 1)
        # Slow decays, whatever the model's, so that a wrong old state shows.
        slow = dataclasses.replace(d, decay_scale=-0.02 * d.decay_scale.sigmoid(), decay_bias=d.decay_bias.tanh())
        gates = gates_of(slow, buffers, rates, decays, pools.gates[d])
        states = self._states.setdefault(d, reference.States(torch.zeros_like(pools.states[d][0])))
        expected = states.run(self._batch, reference.delta_rule(slow, mixed, rates, decays))
        self._expect(
            "delta rule", delta_rule(d, buffers, self._bucket, mixed, gates, pools.states[d]), expected, _CHUNKED
        )

    def _mamba(self, m: spec.Mamba2) -> None:
        buffers = self._step.input_buffers
        pools = self._step.pools
        mixed = self._convolution(m.convolution, activated=True)
        steps = self._noise(self._bucket, m.heads)
        # Slow decays and long steps, whatever the model's, so that a wrong old state shows.
        slow = dataclasses.replace(m, decay_scale=-0.02 * m.decay_scale.sigmoid(), step_bias=m.step_bias.tanh())
        sizes = step_sizes(slow, buffers, steps, pools.gates[m])
        states = self._states.setdefault(m, reference.States(torch.zeros_like(pools.states[m][0])))
        expected = states.run(self._batch, reference.selective_scan(slow, mixed, steps))
        read = selective_scan(slow, buffers, self._bucket, mixed, sizes, pools.states[m])
        self._expect("Mamba-2", read, expected, _CHUNKED)

        x = self._noise(*read.shape).float()
        gates = self._noise(*read.shape)
        elsewhere = max(0, m.norm_width - x.shape[1])  # channels on other ranks, here with squares of 1

        def add_other_ranks(squares: torch.Tensor) -> None:
            squares += elsewhere

        normed = gated_norm(m, x, gates, add_other_ranks)
        self._expect("gated norm", normed, reference.gated_norm(m, x, gates, elsewhere))

    def _products(self) -> None:
        """The reference uses rows that are read from the checkpoint again, so this checks the packing too."""
        decoder = self._step.decoder
        products = distinct(decoder.products, lambda p: (*_matrix_form(p.matrix.source), p.experts, p.bias is None))
        for product in products:
            if product.experts == 1 and product.matrix.quantization:
                self._product(product)
        for e in distinct(self._step.model.find(spec.MoE), _routing_form):
            e, scores = self._router_inputs(e)
            results = self._noise(self._bucket * e.top, decoder.model.hidden)
            routes = route(e, scores, self._step.input_buffers.device.slots[0])
            chosen, weights = reference.route(e, scores)
            expected = (results.view(self._bucket, e.top, -1) * weights[..., None]).sum(1)
            self._expect("routing", combine(results, routes), expected)
            for product in products:
                if product.experts == e.count > 1:
                    by_node = product.matrix.source.columns == e.experts.up.matrix.columns
                    self._product(product, routes, chosen.flatten(), by_node)
        for table in decoder.tables:
            self._embedding(table)

    def _router_inputs(self, e: spec.MoE) -> tuple[spec.MoE, torch.Tensor]:
        """A sigmoid router gets a random bias, and no near-ties, which its kernel and torch could round apart."""
        scores = self._noise(self._bucket, e.count)
        if (routing := e.sigmoid) is None:
            return e, scores

        def with_bias(bias: torch.Tensor) -> spec.MoE:
            return dataclasses.replace(e, sigmoid=dataclasses.replace(routing, bias=bias))

        bias, nudge = self._noise(2, e.count).float()
        bias = 0.2 * bias
        below, above = (reference.route(with_bias(bias + by * nudge), scores)[0] for by in (-_NEAR_TIE, _NEAR_TIE))
        scores[(below != above).any(1)] = 0  # whose sigmoid is exact
        return with_bias(bias), scores.float()

    def _embedding(self, table: DeviceMatrix) -> None:
        rows = table.source.rows
        taken = take_rows(table, self._step.input_buffers.device.tokens[: self._bucket] % rows, self._dtype)
        # Rounded alike, since an untrained token's row can be too small for fp16.
        self._expect("embedding", taken, table.source.floats(self._batch.tokens.astype(np.int64) % rows).to(taken))

    def _product(
        self, product: Product, routes: Routes | None = None, chosen: torch.Tensor | None = None, by_node: bool = True
    ) -> None:
        """Unless it is `by_node`, the input has a row for each of the `chosen`."""
        source = product.matrix.source
        count = self._bucket if chosen is None else len(chosen)
        height = source.rows // product.experts
        top = count // self._bucket
        sample = np.linspace(0, height - 1, _SAMPLED_ROWS).astype(np.int64)
        rows = (np.arange(product.experts)[:, None] * height + sample).ravel()
        x = self._noise(self._bucket if by_node else count, source.columns)
        every = x.float().repeat_interleave(count // len(x), 0) @ source.floats(rows).to(x.device).T
        every = (every if product.bias is None else every + product.bias[rows]).view(count, product.experts, -1)
        expected = every[torch.arange(count, device=x.device), 0 if chosen is None else chosen]
        actual = dataclasses.replace(product, low_ranks=None)(x, routes)[:, sample]
        self._expect("product", actual.reshape(-1, top * len(sample)), expected.reshape(-1, top * len(sample)))

    def _noise(self, *shape: int) -> torch.Tensor:
        return self._step.hidden.new_empty(shape).normal_(generator=self._generator)

    def _expect(self, kernel: str, actual: torch.Tensor, expected: torch.Tensor, times: int = 1) -> None:
        nodes = len(self._batch.tokens)
        tolerance = times * max(TOLERANCES[self._dtype], TOLERANCES[actual.dtype])
        require_close(f"The {kernel} kernel", "the torch reference", actual[:nodes], expected[:nodes], tolerance)


def distinct(items: Iterable[Item], form: Callable[[Item], Hashable]) -> list[Item]:
    return list({form(item): item for item in items}.values())


def attention_form(a: spec.Attention) -> Hashable:
    options = a.key, a.value, a.query_norm, a.key_norm, a.value_norm, a.sinks
    return (
        AttentionShape.of(a),
        a.rope,
        a.growth,
        a.causal,
        a.sees_whole_images,
        a.window,
        *(each is None for each in options),
    )


def _mamba_form(m: spec.Mamba2) -> Hashable:
    return m.heads, m.head_dim, m.groups, m.state_dim, m.norm_width, m.step_limits


def _routing_form(e: spec.MoE) -> Hashable:
    return e.count, e.top, e.normalized, e.sigmoid and (e.sigmoid.groups, e.sigmoid.top_groups)


def _low_rank_form(weights: LowRanks) -> Hashable:
    return weights.down.shape, weights.max_blocks, *(linear.matrix.rows for linear in weights.linears)


def _matrix_form(matrix: Matrix) -> tuple[Hashable, ...]:
    """The rows count too, since they decide how a product is split."""
    return matrix.format, matrix.rows, matrix.columns, matrix.order is None
