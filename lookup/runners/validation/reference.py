"""A reference implementation of each CUDA kernel, in torch and fp32."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from lookup.models import spec
from lookup.runners.base import NO_STATE, ForwardBatch
from lookup.runners.validation.batches import lineage

# Takes a state and a node, and returns the next state and the node's result.
Advance = Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]


def rms_norm(x: torch.Tensor, norm: spec.Norm | None) -> torch.Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight if norm else x


def gate(gates: torch.Tensor, ups: torch.Tensor, f: spec.Activation | None) -> torch.Tensor:
    gates = gates.repeat_interleave(ups.shape[1] // gates.shape[1], 1)
    if f is None:
        return gates.float().sigmoid() * ups
    gates = gates.float().clamp(max=f.limit)
    ups = ups.float().clamp(-f.limit, f.limit)
    return gates * torch.sigmoid(gates * (f.slope + f.cubic * gates * gates)) * (ups + f.shift)


def squared_relu(x: torch.Tensor) -> torch.Tensor:
    return x.float().relu().square()


def heads(a: spec.Attention, batch: ForwardBatch, projected: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Queries, and keys and values if the layer has its own, each [node, head, head_dim]."""

    positions = batch.positions if batch.rope_positions is None else batch.rope_positions

    def placed(x: torch.Tensor, norm: spec.Norm | None, rope: spec.Rope | None) -> torch.Tensor:
        x = rms_norm(x[: len(batch.tokens)].unflatten(1, (-1, a.kv.head_dim)), norm)
        if rope is None:
            return x
        cos, sin = torch.tensor(rope.rotations(positions), device=x.device)[:, :, None].unbind(1)
        half = len(rope.frequencies)
        low, high, rest = x.split([half, half, a.kv.head_dim - 2 * half], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

    queries = placed(projected[0], a.query_norm, a.rope)
    if a.growth:
        periods = torch.tensor(batch.positions // a.growth.period, device=queries.device)
        queries = queries * (1 + a.growth.rate * periods.log1p())[:, None, None]
    if not a.key:
        return [queries]
    return [queries, placed(projected[1], a.key_norm, a.rope), placed(projected[-1], a.value_norm, None)]


def attend(
    a: spec.Attention, batch: ForwardBatch, queries: torch.Tensor, kv: torch.Tensor, window: int | None
) -> torch.Tensor:
    """`queries` and the result are [node, head, head_dim]. The batch's slots are those of `kv`."""
    results = []
    for segment in batch.segments:
        nodes = slice(segment.start, segment.stop)
        context = len(segment.context)
        seen = torch.zeros(segment.size, context + segment.size, dtype=torch.bool)
        for row in range(segment.size):
            path = (context + node - segment.start for node in lineage(batch, segment, segment.start + row))
            seen[row, [*range(context), *path][-window if window else 0 :]] = True
        if a.sees_whole_images and batch.images is not None:
            for node, last in zip(
                batch.images.nodes - segment.start, batch.images.last_nodes - segment.start, strict=True
            ):
                if 0 <= node < segment.size:
                    seen[node, context + node : context + last + 1] = True
        if not a.causal:
            seen[:, context:] = True
        slots = torch.tensor([*segment.context.tolist(), *batch.slots[nodes].tolist()], device=kv.device)
        keys, values = kv[:, slots].float().repeat_interleave(a.heads // a.kv.heads, 2)
        scores = torch.einsum("qhd,khd->hqk", queries[nodes].float(), keys) * a.scale
        scores = scores.masked_fill(~seen.to(kv.device), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if a.sinks is None else total.logaddexp(a.sinks[:, None, None])
        results.append(torch.einsum("hqk,khd->qhd", (scores - total).exp(), values))
    return torch.cat(results)


def low_ranks(linears: Sequence[spec.Linear], batch: ForwardBatch, x: torch.Tensor) -> torch.Tensor:
    """What each node's adapter adds to these linears' results, side by side."""
    results = []
    for linear in linears:
        y = x.new_zeros(len(x), linear.matrix.rows, dtype=torch.float32)
        for term in linear.low_ranks:
            down, up = (weights.to(x).float() for weights in (term.down, term.up))
            for segment in batch.segments:
                if segment.adapter == term.adapter:
                    nodes = slice(segment.start, segment.stop)
                    y[nodes] = x[nodes].float() @ down.T @ up.T
        results.append(y)
    return torch.cat(results, 1)


def route(e: spec.MoE, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each node's experts from the best down, and their weights. Of equal scores the first wins."""
    scores = scores.float()
    shares = scores.sigmoid() if e.sigmoid else scores.softmax(1)
    if e.sigmoid:
        scores = _within_best_groups(shares + e.sigmoid.bias, e.sigmoid)
    chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : e.top]
    weights = shares.gather(1, chosen)
    if e.normalized:
        weights = weights / weights.sum(1, keepdim=True)
    return chosen, weights if e.scales is None else weights * e.scales[chosen]


def _within_best_groups(scores: torch.Tensor, routing: spec.SigmoidRouting) -> torch.Tensor:
    if routing.top_groups >= routing.groups:
        return scores
    grouped: torch.Tensor = scores.unflatten(1, (routing.groups, -1))
    worth = grouped.topk(2).values.sum(2)
    places = worth.argsort(dim=1, descending=True, stable=True).argsort(1)
    return grouped.masked_fill(places[..., None] >= routing.top_groups, -torch.inf).flatten(1)


def convolution(c: spec.Convolution, x: torch.Tensor, activated: bool) -> Advance:
    """Its state is the last inputs, [channel, width]."""

    def advance(inputs: torch.Tensor, node: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = torch.cat([inputs[:, 1:], x[node, :, None].float()], 1)
        result = (inputs * c.weight).sum(1) + (0 if c.bias is None else c.bias)
        return inputs, functional.silu(result) if activated else result

    return advance


def delta_rule(d: spec.GatedDeltaNet, mixed: torch.Tensor, rates: torch.Tensor, decays: torch.Tensor) -> Advance:
    """Its state is [head, key_dim, value_dim]."""
    *scored, values = mixed.float().split([d.key_heads * d.key_dim] * 2 + [d.value_heads * d.value_dim], 1)
    scored = [x.unflatten(1, (-1, d.key_dim)).repeat_interleave(d.value_heads // d.key_heads, 1) for x in scored]
    queries, keys = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in scored)
    rates = rates.float().sigmoid()
    decays = torch.exp(d.decay_scale * functional.softplus(decays + d.decay_bias))

    def advance(state: torch.Tensor, node: int) -> tuple[torch.Tensor, torch.Tensor]:
        state = state * decays[node, :, None, None]
        key = keys[node, :, :, None]
        miss = values[node].view(d.value_heads, -1) - (key * state).sum(1)
        state = state + key * (rates[node, :, None] * miss)[:, None]
        return state, (queries[node, :, :, None] * state).sum(1) * d.key_dim**-0.5

    return advance


def selective_scan(m: spec.Mamba2, mixed: torch.Tensor, steps: torch.Tensor) -> Advance:
    """Its state is [head, state_dim, head_dim]."""
    values, *grouped = mixed.float().split([m.heads * m.head_dim] + [m.groups * m.state_dim] * 2, 1)
    b, c = (x.unflatten(1, (m.groups, -1)).repeat_interleave(m.heads // m.groups, 1) for x in grouped)
    steps = functional.softplus(steps + m.step_bias).clamp(*m.step_limits)

    def advance(state: torch.Tensor, node: int) -> tuple[torch.Tensor, torch.Tensor]:
        v = values[node].view(m.heads, -1)
        dt = steps[node, :, None]
        state = torch.exp(m.decay_scale[:, None] * dt)[:, None] * state + b[node, :, :, None] * (dt * v)[:, None]
        return state, ((c[node, :, :, None] * state).sum(1) + m.skip[:, None] * v).flatten()

    return advance


def gated_norm(m: spec.Mamba2, x: torch.Tensor, gates: torch.Tensor, other_squares: float = 0.0) -> torch.Tensor:
    """`other_squares` is the sum over the norm's channels that other ranks hold."""
    runs: torch.Tensor = (x * functional.silu(gates.float())).unflatten(1, (-1, min(m.norm_width, x.shape[1])))
    squares = runs.square().sum(2, keepdim=True) + other_squares
    return (runs * torch.rsqrt(squares / m.norm_width + m.norm.epsilon)).flatten(1) * m.norm.weight


class States:
    """Follows `StateMove`s the simple way, by keeping a whole state for each draft node."""

    def __init__(self, start: torch.Tensor) -> None:
        self._start = start
        self._numbered: dict[int, torch.Tensor] = {}
        self._drafted: dict[int, torch.Tensor] = {}

    def run(self, batch: ForwardBatch, advance: Advance) -> torch.Tensor:
        results = []
        drafted = dict[int, torch.Tensor]()
        for segment in batch.segments:
            move = segment.state
            root = segment.start + segment.trunk - 1
            state = self._start if move.source == NO_STATE else self._numbered[move.source]
            state = self._drafted[move.accepted[-1]] if move.accepted else state
            for node in range(segment.start, segment.stop):
                before = state if node <= root else drafted[segment.start + int(batch.parents[node])]
                state, result = advance(before, node)
                results.append(result)
                if node >= root:
                    drafted[node] = state
            self._numbered[move.target] = drafted[root]
        self._drafted = drafted
        return torch.stack(results)
