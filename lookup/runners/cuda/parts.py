"""Each kind of part of a layer, as a function that loads its weights and returns what launches its kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from lookup.errors import UnsupportedError
from lookup.models import spec
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.attention import attend
from lookup.runners.cuda.kernels.convolution import convolve
from lookup.runners.cuda.kernels.delta import delta_rule, gates_of
from lookup.runners.cuda.kernels.heads import place_heads
from lookup.runners.cuda.kernels.routing import combine, route
from lookup.runners.cuda.kernels.rows import gate, normalize
from lookup.runners.cuda.pools import Pools
from lookup.runners.cuda.tiling import AttentionShape
from lookup.runners.cuda.weights import Loader


@dataclass
class Pass:
    """What the parts share in one pass through the layers."""

    feed: InputBuffers
    pools: Pools
    residual: torch.Tensor  # fp32 [node, hidden]
    rotations: dict[spec.Rope, torch.Tensor]
    entries: list[torch.Tensor] = field(default_factory=list)  # the per-layer embeddings


Run = Callable[[torch.Tensor, Pass], torch.Tensor]  # from [node, hidden] to the same


@functools.singledispatch
def load_part(part: object, loader: Loader) -> Run:
    raise UnsupportedError(f"layers with a part of the kind {type(part).__name__}")


@load_part.register
def _attention(a: spec.Attention, loader: Loader) -> Run:
    project, output = loader.projection(a.query, a.key, a.value, a.gate), loader.projection(a.output)

    def run(x: torch.Tensor, p: Pass) -> torch.Tensor:
        projected, inputs, kv = project(x), p.feed.device, p.pools.kv[a.kv]
        gates = projected.pop() if a.gate else None
        slots = inputs.slots[p.feed.attention[AttentionShape.of(a)].pool]
        queries = place_heads(a, projected, p.rotations[a.rope] if a.rope else None, inputs.positions, slots, kv)
        mixed = attend(a, p.feed, queries, kv, a.kv.window)
        return output(mixed if gates is None else gate(gates, mixed, None))[0]

    return run


@load_part.register
def _short_convolution(s: spec.ShortConvolution, loader: Loader) -> Run:
    project, output = loader.projection(s.input), loader.projection(s.output)

    def run(x: torch.Tensor, p: Pass) -> torch.Tensor:
        b, c, inner = project(x)[0].chunk(3, 1)
        mixed = convolve(s.convolution, p.feed, b * inner, p.pools.inputs[s.convolution], activated=False)
        return output(c * mixed[: len(x)])[0]

    return run


@load_part.register
def _delta_rule(d: spec.GatedDeltaNet, loader: Loader) -> Run:
    project, output = loader.projection(d.qkv, d.gate, d.rate, d.decay), loader.projection(d.output)

    def run(x: torch.Tensor, p: Pass) -> torch.Tensor:
        qkv, output_gates, rates, decays = project(x)
        mixed = convolve(d.convolution, p.feed, qkv, p.pools.inputs[d.convolution], activated=True)
        gates = gates_of(d, p.feed, rates, decays, p.pools.gates[d])
        read = delta_rule(d, p.feed, len(x), mixed, gates, p.pools.states[d])
        normed = normalize(read.flatten(0, 1), d.norm, x.dtype).view(len(x), -1)
        return output(gate(output_gates, normed, spec.SILU))[0]

    return run


@load_part.register
def _mlp(g: spec.MLP, loader: Loader) -> Run:
    # The share's one row is not fused: rows of an odd length would slow cuBLAS down.
    project, down, share = loader.projection(g.gate, g.up), loader.projection(g.down), loader.projection(g.share)

    def run(x: torch.Tensor, p: Pass) -> torch.Tensor:
        gates, ups = project(x)
        [y] = down(gate(gates, ups, g.activation))
        return y.mul_(share(x)[0].sigmoid_()) if g.share else y

    return run


@load_part.register
def _experts(e: spec.MoE, loader: Loader) -> Run:
    router, g = loader.projection(e.router), e.experts
    project, down = loader.projection(g.gate, g.up, experts=e.count), loader.projection(g.down, experts=e.count)

    def run(x: torch.Tensor, p: Pass) -> torch.Tensor:
        [scores] = router(normalize(p.residual, e.router_norm, x.dtype) if e.router_norm else x)
        routes = route(e, scores, p.feed.device.slots[0])
        gates, ups = project(x, routes)
        return combine(down(gate(gates, ups, g.activation), routes)[0], routes)

    return run


@load_part.register
def _layer_embedding(e: spec.LayerEmbedding, loader: Loader) -> Run:
    project, down = loader.projection(e.gate), loader.projection(e.down)
    return lambda x, p: down(gate(project(x)[0], p.entries[e.index], e.activation))[0]
