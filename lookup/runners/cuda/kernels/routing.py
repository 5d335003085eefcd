"""MoE top-k routing, and the weighted sum of the experts' results. Shapes are static, so a graph can hold it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from lookup.models.spec import MoE
from lookup.runners.cuda.kernels.rows import TILE

_LOWEST = tl.constexpr(-1e30)
_REORDER_ROWS = 16
_REORDER_COLUMNS = 128


@dataclass(frozen=True)
class Routes:
    """Choice number `node * top + i` is the node's i-th best expert. Padding chooses and activates no expert.

    The lists are in whatever order the programs ran, which no result depends on.
    """

    weights: torch.Tensor  # fp32 [node, top]
    counts: torch.Tensor  # the length of `active`, then that of each expert's `members`
    active: torch.Tensor  # the experts that were chosen
    members: torch.Tensor  # [expert, node]: its choices


def route(e: MoE, scores: torch.Tensor, slots: torch.Tensor) -> Routes:
    nodes = len(scores)
    block = triton.next_power_of_2(e.count)
    routes = Routes(
        weights=scores.new_empty((nodes, e.top), dtype=torch.float32),
        counts=slots.new_zeros(1 + e.count),
        active=slots.new_empty(e.count),
        members=slots.new_empty(e.count, nodes),
    )
    rows = max(1, TILE // 4 // block)
    _route[(triton.cdiv(nodes, rows),)](
        scores=scores,
        bias=e.sigmoid.bias if e.sigmoid else None,
        scales=e.scales,
        slots=slots,
        weights=routes.weights,
        counts=routes.counts,
        active=routes.active,
        members=routes.members,
        nodes=nodes,
        COUNT=e.count,
        TOP=e.top,
        GROUPS=e.sigmoid.groups if e.sigmoid else 1,
        TOP_GROUPS=e.sigmoid.top_groups if e.sigmoid else 1,
        NORMALIZED=e.normalized,
        ROWS=rows,
        BLOCK=block,
        PLACES=triton.next_power_of_2(e.top),
    )
    return routes


@triton.jit(do_not_specialize=["nodes"])  # type: ignore[untyped-decorator]
def _route(
    scores: tl.tensor,
    bias: tl.tensor,  # of a sigmoid router
    scales: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    active: tl.tensor,
    members: tl.tensor,
    nodes: tl.tensor,
    COUNT: tl.constexpr,
    TOP: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    NORMALIZED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    node = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    place = tl.arange(0, PLACES)[None, :]
    real = tl.load(slots + node, node < nodes, -1) >= 0
    score = tl.load(scores + node * COUNT + expert, real & (expert < COUNT), 0.0).to(tl.float32)
    if bias is not None:
        sigmoid = 1.0 / (1.0 + tl.exp(-score))
        score = sigmoid + tl.load(bias + expert, expert < COUNT, 0.0)
    # Even NaN scores must choose distinct experts that exist, because the choices become addresses to write to.
    left = tl.where(expert < COUNT, tl.where(score > _LOWEST, score, _LOWEST), -float("inf"))
    if TOP_GROUPS < GROUPS:
        left = _within_best_groups(left, expert, COUNT, GROUPS, TOP_GROUPS)
    highest = tl.max(left, 1)[:, None]
    total = tl.sum(tl.exp(left - highest), 1)[:, None] if bias is None else 1.0
    chosen = tl.full((ROWS, PLACES), 0, tl.int32)
    share = tl.full((ROWS, PLACES), 0.0, tl.float32)
    for index in range(TOP):
        best = tl.max(left, 1)[:, None]
        winner = tl.min(tl.where(left == best, expert, BLOCK), 1)[:, None]
        chosen = tl.where(place == index, winner, chosen)
        if bias is None:
            weight = tl.exp(best - highest)
        else:
            weight = tl.sum(tl.where(expert == winner, sigmoid, 0.0), 1)[:, None]
        share = tl.where(place == index, weight, share)
        left = tl.where(expert == winner, -float("inf"), left)
    if NORMALIZED:
        total = tl.sum(share, 1)[:, None] + 1e-20  # Every sigmoid can round to 0.
    if scales is not None:
        share *= tl.load(scales + chosen)
    choice = node * TOP + place
    made = real & (place < TOP)
    tl.store(weights + choice, share / total, (node < nodes) & (place < TOP))

    rank = tl.atomic_add(counts + 1 + chosen, 1, made, sem="relaxed")
    tl.store(members + chosen * nodes + rank, choice, made)
    activates = made & (rank == 0)  # An expert's first member adds it to the active list.
    tl.store(active + tl.atomic_add(counts + 0 * chosen, 1, activates, sem="relaxed"), chosen, activates)


@triton.jit  # type: ignore[untyped-decorator]
def _within_best_groups(
    score: tl.tensor, expert: tl.tensor, COUNT: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """The scores, with those of the other groups below all the rest."""
    group = expert // (COUNT // GROUPS)
    worth = tl.full(score.shape, -float("inf"), tl.float32)  # of the expert's group
    for index in range(GROUPS):
        own = tl.where(group == index, score, _LOWEST)
        first = tl.max(own, 1)[:, None]
        leader = tl.min(tl.where(own == first, expert, COUNT), 1)[:, None]
        second = tl.max(tl.where(expert == leader, _LOWEST, own), 1)[:, None]
        worth = tl.where(group == index, first + second, worth)
    for _ in range(TOP_GROUPS):
        winner = tl.min(tl.where(worth == tl.max(worth, 1)[:, None], group, GROUPS), 1)[:, None]
        worth = tl.where(group == winner, -float("inf"), worth)
    return tl.where(worth == -float("inf"), score, 2 * _LOWEST)


def reorder_by_expert(x: torch.Tensor, orders: torch.Tensor, routes: Routes) -> torch.Tensor:
    """A row for each choice, with its columns in its expert's order. `x` has a row for each node or for each choice."""
    nodes, top = routes.weights.shape
    experts = len(routes.members)
    columns = x.shape[1]
    out = x.new_empty(nodes * top, columns)
    grid = (min(experts, len(out)), triton.cdiv(columns, _REORDER_COLUMNS))
    _reorder[grid](
        x=x,
        orders=orders.expand(experts, columns).contiguous(),
        out=out,
        active=routes.active,
        counts=routes.counts,
        members=routes.members,
        nodes=nodes,
        uses=len(out) // len(x),
        COLUMNS=columns,
        ROWS=_REORDER_ROWS,
        BLOCK=_REORDER_COLUMNS,
    )
    return out


@triton.jit(do_not_specialize=["nodes", "uses"])  # type: ignore[untyped-decorator]
def _reorder(
    x: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    active: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    nodes: tl.tensor,
    uses: tl.tensor,  # how many neighbouring rows of `out` read one row of `x`
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(counts):
        return
    expert = tl.load(active + tl.program_id(0))
    count = tl.load(counts + 1 + expert)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    source = tl.load(orders + expert * COLUMNS + column, column < COLUMNS, 0)
    first = 0
    while first < count:
        rank = first + tl.arange(0, ROWS)[:, None]
        choice = tl.load(members + expert * nodes + rank, rank < count, 0)
        inside = (rank < count) & (column < COLUMNS)
        values = tl.load(x + choice // uses * COLUMNS + source, inside, 0.0)
        tl.store(out + choice * COLUMNS + column, values, inside)
        first += ROWS


def combine(results: torch.Tensor, routes: Routes) -> torch.Tensor:
    """The weighted sum of each node's rows of `results`, from its best expert down."""
    nodes, top = routes.weights.shape
    width = results.shape[1]
    out = results.new_empty(nodes, width)
    block = min(triton.next_power_of_2(width), TILE // 2)
    rows = TILE // 2 // block
    _combine[(triton.cdiv(nodes, rows), triton.cdiv(width, block))](
        results=results,
        weights=routes.weights,
        out=out,
        nodes=nodes,
        width=width,
        TOP=top,
        ROWS=rows,
        BLOCK=block,
    )
    return out


@triton.jit(do_not_specialize=["nodes"])  # type: ignore[untyped-decorator]
def _combine(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    nodes: tl.tensor,
    width: tl.tensor,
    TOP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    node = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (node < nodes) & (column < width)
    total = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for place in tl.static_range(TOP):
        choice = node * TOP + place
        result = tl.load(results + choice * width + column, inside, 0.0).to(tl.float32)
        total += tl.load(weights + choice, node < nodes, 0.0) * result
    tl.store(out + node * width + column, total.to(out.dtype.element_ty), inside)
