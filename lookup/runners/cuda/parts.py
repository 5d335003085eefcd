"""Each kind of part of a layer, as a function that loads its weights and returns what launches its kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from lookup.errors import UnsupportedError
from lookup.models import spec
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.attention import attend
from lookup.runners.cuda.kernels.convolution import convolve
from lookup.runners.cuda.kernels.delta import delta_rule, gates_of
from lookup.runners.cuda.kernels.heads import place_heads, place_keys
from lookup.runners.cuda.kernels.mamba import gated_norm, selective_scan, step_sizes
from lookup.runners.cuda.kernels.routing import combine, route
from lookup.runners.cuda.kernels.rows import gate, normalize, squared_relu
from lookup.runners.cuda.pools import Pools
from lookup.runners.cuda.tiling import AttentionShape
from lookup.runners.cuda.weights import Loader

if TYPE_CHECKING:
    from lookup.runners.parallel.group import RankGroup


@dataclass
class ForwardContext:
    """What the parts share in one pass through the layers."""

    buffers: InputBuffers
    pools: Pools
    residual: torch.Tensor  # fp32 [node, hidden]
    rotations: dict[spec.Rope, torch.Tensor]
    layer_embeddings: list[torch.Tensor] = field(default_factory=list)  # by layer
    ranks: "RankGroup | None" = None


PartForward = Callable[[torch.Tensor, ForwardContext], torch.Tensor]  # from [node, hidden] to the same


@functools.singledispatch
def load_part(part: object, loader: Loader) -> PartForward:
    raise UnsupportedError(f"layers with a part of the kind {type(part).__name__}")


class AttentionForward:
    def __init__(self, a: spec.Attention, loader: Loader) -> None:
        self._a = a
        self._project = loader.projection(a.query, a.key, a.value, a.gate)
        self._output = loader.projection(a.output)

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        a = self._a
        projected = self._project(x)
        inputs = context.buffers.device
        kv = context.pools.kv[a.kv]
        gates = projected.pop() if a.gate else None
        slots = inputs.slots[context.buffers.attention[AttentionShape.of(a)].pool]
        queries = place_heads(a, projected, context.rotations[a.rope] if a.rope else None, inputs.positions, slots, kv)
        mixed = attend(a, context.buffers, queries, kv, a.window)
        return self._output(mixed if gates is None else gate(gates, mixed, None))[0]

    def write_keys(self, x: torch.Tensor, context: ForwardContext) -> None:
        """Only write the keys and values, without reading the queries' weights."""
        a = self._a
        projected = self._project.without_first()(x)
        if a.gate:
            projected.pop()
        rotations = context.rotations[a.rope] if a.rope else None
        place_keys(a, projected, rotations, context.buffers.device.slots[0], context.pools.kv[a.kv])


@load_part.register
def _attention(a: spec.Attention, loader: Loader) -> PartForward:
    return AttentionForward(a, loader)


@load_part.register
def _short_convolution(s: spec.ShortConvolution, loader: Loader) -> PartForward:
    project = loader.projection(s.input)
    output = loader.projection(s.output)

    def run(x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        b, c, inner = project(x)[0].chunk(3, 1)
        mixed = convolve(
            s.convolution, context.buffers, b * inner, context.pools.inputs[s.convolution], activated=False
        )
        return output(c * mixed[: len(x)])[0]

    return run


@load_part.register
def _gated_delta_net(d: spec.GatedDeltaNet, loader: Loader) -> PartForward:
    project = loader.projection(d.qkv, d.gate, d.rate, d.decay)
    output = loader.projection(d.output)

    def run(x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        qkv, output_gates, rates, decays = project(x)
        mixed = convolve(d.convolution, context.buffers, qkv, context.pools.inputs[d.convolution], activated=True)
        gates = gates_of(d, context.buffers, rates, decays, context.pools.gates[d])
        read = delta_rule(d, context.buffers, len(x), mixed, gates, context.pools.states[d])
        normed = normalize(read.flatten(0, 1), d.norm, x.dtype).view(len(x), -1)
        return output(gate(output_gates, normed, spec.SILU))[0]

    return run


@load_part.register
def _mamba2(m: spec.Mamba2, loader: Loader) -> PartForward:
    project = loader.projection(m.input, m.gate, m.step)
    output = loader.projection(m.output)

    def run(x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        buffers = context.buffers
        pools = context.pools
        inputs, gates, steps = project(x)
        mixed = convolve(m.convolution, buffers, inputs, pools.inputs[m.convolution], activated=True)
        steps = step_sizes(m, buffers, steps, pools.gates[m])
        read = selective_scan(m, buffers, len(x), mixed, steps, pools.states[m])
        return output(gated_norm(m, read, gates, context.ranks.all_reduce if context.ranks else None))[0]

    return run


def _activate(g: spec.MLP, projected: list[torch.Tensor]) -> torch.Tensor:
    return gate(projected[0], projected[1], g.activation) if g.gate else squared_relu(projected[0])


@load_part.register
def _mlp(g: spec.MLP, loader: Loader) -> PartForward:
    # A shared expert's gate has one row. Fusing it would give the product an odd width, which slows cuBLAS down.
    project = loader.projection(g.gate, g.up)
    down = loader.projection(g.down)
    share = loader.projection(g.share)

    def run(x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        [y] = down(_activate(g, project(x)))
        return y.mul_(share(x)[0].sigmoid_()) if g.share else y

    return run


@load_part.register
def _moe(e: spec.MoE, loader: Loader) -> PartForward:
    [router] = loader.projection(e.router).products
    # Sigmoid routers are trained in fp32, and their biases decide between scores that 16 bits can't tell apart.
    wide = e.sigmoid is not None and e.router.bias is None
    latent = [loader.projection(linear) for linear in e.latent or ()]
    g = e.experts
    project = loader.projection(g.gate, g.up, experts=e.count)
    down = loader.projection(g.down, experts=e.count)

    def run(x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        scores = router(normalize(context.residual, e.router_norm, x.dtype) if e.router_norm else x, wide=wide)
        routes = route(e, scores, context.buffers.device.slots[0])
        if latent:
            [x] = latent[0](x)
        y = combine(down(_activate(g, project(x, routes)), routes)[0], routes)
        return latent[1](y)[0] if latent else y

    return run


@load_part.register
def _layer_embedding(e: spec.LayerEmbedding, loader: Loader) -> PartForward:
    project = loader.projection(e.gate)
    down = loader.projection(e.down)
    return lambda x, context: down(gate(project(x)[0], context.layer_embeddings[e.index], e.activation))[0]
