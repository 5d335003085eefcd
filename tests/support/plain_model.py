"""What a `Model` means, in plain torch and fp32, for one sequence with no cache."""

import numpy as np
import torch
from torch.nn import functional

from lookup.models import spec
from lookup.runners.base import NO_ADAPTER


def norm(x, norm):
    return x if norm is None else functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)


def activate(f, gate, up):
    gate, up = gate.clamp(max=f.limit), up.clamp(-f.limit, f.limit)
    return gate * torch.sigmoid(gate * (f.slope + f.cubic * gate * gate)) * (up + f.shift)


def convolve(x, convolution):
    weight = convolution.weight[:, None]
    return functional.conv1d(
        functional.pad(x.T, (weight.shape[2] - 1, 0)), weight, convolution.bias, groups=len(weight)
    ).T


def route(e, scores):
    """Each token's experts, and their weights."""
    if routing := e.sigmoid:
        merits = (scores.sigmoid() + routing.bias).unflatten(1, (routing.groups, -1))
        if routing.top_groups < routing.groups:
            worst = merits.topk(2).values.sum(-1).topk(routing.groups - routing.top_groups, largest=False).indices
            merits[torch.arange(len(scores))[:, None], worst] = -torch.inf
        chosen = merits.flatten(1).topk(e.top).indices
        weights = scores.sigmoid().gather(1, chosen)
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) if e.normalized else weights
    else:
        best, chosen = scores.topk(e.top)
        weights = best.softmax(-1) if e.normalized else scores.softmax(-1).gather(1, chosen)
    return chosen, weights if e.scales is None else weights * e.scales[chosen]


class PlainModel:
    """`inputs(x, matrix)` and `stored(keys or values)` may round them, as a runner does."""

    def __init__(self, model, inputs=lambda x, matrix: x, stored=lambda x: x):
        self.model, self._inputs, self._stored = model, inputs, stored
        self._adapter, self._images, self._rope_positions = NO_ADAPTER, None, None

    def logits(self, tokens, **inputs):
        model = self.model
        logits = model.logit_scale * self.linear(self.hidden(tokens, **inputs), spec.Linear(model.head))
        return model.logit_cap * torch.tanh(logits / model.logit_cap) if model.logit_cap else logits

    def hidden(self, tokens, adapter=NO_ADAPTER, images=None, rope_positions=None):
        """The residual after the last norm. `images` are `ImageNodes`, with positions for nodes."""
        model, tokens = self.model, np.array(tokens)
        x, self._kv = norm(model.embedding.floats(tokens) * model.embedding_scale, model.embedding_norm), {}
        self._adapter, self._images, self._rope_positions = adapter, images, rope_positions
        if images:
            x[images.nodes] = images.features[0].float()
        if each := model.layer_embeddings:
            shape = len(x), len(model.layers), -1
            projected = norm(each.projection_scale * self.linear(x, each.projection).view(shape), each.norm)
            self._entries = each.scale * (projected + each.table_scale * each.table.floats(tokens).view(shape))
        for done, layer in enumerate(model.layers, 1):
            for block in layer.blocks:
                total = sum(norm(self.part(b.part, norm(x, b.norm), x), b.post_norm) for b in block.branches)
                x = x + block.multiplier * norm(total, block.post_norm)
            x = x * layer.scale
            if images and done < len(images.features):
                x[images.nodes] += images.features[done].float()
        return norm(x, model.norm)

    def linear(self, x, linear):
        y = functional.linear(self._inputs(x, linear.matrix), linear.matrix.floats(), linear.bias)
        terms = (term for term in linear.low_ranks if term.adapter == self._adapter)
        return y + sum(x @ term.down.float().T @ term.up.float().T for term in terms)

    def part(self, part, x, residual):
        match part:
            case spec.Attention():
                return self.attention(part, x)
            case spec.GatedDeltaNet():
                return self.delta_rule(part, x)
            case spec.Mamba2():
                return self.mamba(part, x)
            case spec.ShortConvolution():
                b, c, inner = self.linear(x, part.input).chunk(3, -1)
                return self.linear(c * convolve(b * inner, part.convolution), part.output)
            case spec.MLP():
                y = self.linear(self.inner(part, x), part.down)
                return y * self.linear(x, part.share).sigmoid() if part.share else y
            case spec.MoE():
                return self.experts(part, x, norm(residual, part.router_norm) if part.router_norm else x)
            case spec.LayerEmbedding():
                gated = activate(part.activation, self.linear(x, part.gate), self._entries[:, part.index])
                return self.linear(gated, part.down)

    def inner(self, mlp, x):
        up = self.linear(x, mlp.up)
        return activate(mlp.activation, self.linear(x, mlp.gate), up) if mlp.gate else up.relu().square()

    def attention(self, a, x):
        positions = np.arange(len(x))
        turns = positions if self._rope_positions is None else self._rope_positions
        last_seen = positions.copy()
        if a.sees_whole_images and self._images:
            last_seen[self._images.nodes] = self._images.last_nodes

        def heads(linear, by=None, rope=None):
            y = norm(self.linear(x, linear).unflatten(1, (-1, a.kv.head_dim)), by)
            if rope is None:
                return y
            (cos, sin), half = torch.tensor(rope.rotations(turns))[:, :, None].unbind(1), len(rope.frequencies)
            low, high, rest = y.split([half, half, a.kv.head_dim - 2 * half], -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

        queries = heads(a.query, a.query_norm, a.rope)
        if a.growth:
            queries = queries * (1 + a.growth.rate * torch.tensor(positions // a.growth.period).log1p())[:, None, None]
        if a.key:
            self._kv[a.kv] = heads(a.key, a.key_norm, a.rope), heads(a.value or a.key, a.value_norm)
        keys, values = (self._stored(y).repeat_interleave(a.heads // a.kv.heads, 1) for y in self._kv[a.kv])
        back = torch.tensor(positions[:, None] - positions)
        hidden = torch.tensor(positions > last_seen[:, None]) | (back >= (a.kv.window or len(x)))
        scores = (torch.einsum("qhd,khd->hqk", queries, keys) * a.scale).masked_fill(hidden, -torch.inf)
        if a.sinks is not None:
            scores = torch.cat([scores, a.sinks[:, None, None].expand(-1, len(x), 1)], -1)
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(x)], values)
        if a.gate:
            mixed = mixed * self.linear(x, a.gate).sigmoid().unflatten(1, (a.heads, -1))
        return self.linear(mixed.flatten(1), a.output)

    def delta_rule(self, d, x):
        mixed, keys = functional.silu(convolve(self.linear(x, d.qkv), d.convolution)), d.key_heads * d.key_dim
        q, k = (y.unflatten(1, (-1, d.key_dim)) for y in mixed[:, : 2 * keys].chunk(2, 1))
        q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
        q, k = (y.repeat_interleave(d.value_heads // d.key_heads, 1) for y in (q * d.key_dim**-0.5, k))
        v, rates = mixed[:, 2 * keys :].unflatten(1, (-1, d.value_dim)), self.linear(x, d.rate).sigmoid()
        decays = (d.decay_scale * functional.softplus(self.linear(x, d.decay) + d.decay_bias)).exp()
        state, read = torch.zeros(d.value_heads, d.key_dim, d.value_dim), []
        for t in range(len(x)):
            state = state * decays[t, :, None, None]
            update = rates[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
            state = state + k[t, :, :, None] * update[:, None]
            read.append(torch.einsum("hk,hkv->hv", q[t], state))
        return self.linear(
            norm(torch.stack(read), d.norm).flatten(1) * functional.silu(self.linear(x, d.gate)), d.output
        )

    def mamba(self, m, x):
        mixed = functional.silu(convolve(self.linear(x, m.input), m.convolution))
        v, b, c = mixed.split([m.heads * m.head_dim, m.groups * m.state_dim, m.groups * m.state_dim], 1)
        v = v.unflatten(1, (m.heads, -1))
        b, c = (y.unflatten(1, (m.groups, -1)).repeat_interleave(m.heads // m.groups, 1) for y in (b, c))
        steps = functional.softplus(self.linear(x, m.step) + m.step_bias).clamp(*m.step_limits)
        state, read = torch.zeros(m.heads, m.state_dim, m.head_dim), []
        for t, step in enumerate(steps):
            state = state * (m.decay_scale * step).exp()[:, None, None]
            state = state + b[t, :, :, None] * (step[:, None] * v[t])[:, None]
            read.append(torch.einsum("hs,hsv->hv", c[t], state) + m.skip[:, None] * v[t])
        gated = torch.stack(read).flatten(1) * functional.silu(self.linear(x, m.gate))
        normed = functional.rms_norm(gated.unflatten(1, (-1, m.norm_width)), [m.norm_width], eps=m.norm.epsilon)
        return self.linear(normed.flatten(1) * m.norm.weight, m.output)

    def experts(self, e, x, routed):
        chosen, weights = route(e, self.linear(routed, e.router))
        inner = self.inner(e.experts, self.linear(x, e.latent[0]) if e.latent else x).unflatten(1, (e.count, -1))
        every = self.linear(inner, e.experts.down).unflatten(2, (e.count, -1))
        total = (every[torch.arange(len(x))[:, None], chosen, chosen] * weights[..., None]).sum(1)
        return self.linear(total, e.latent[1]) if e.latent else total
