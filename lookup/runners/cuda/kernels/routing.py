"""Chooses each node's experts, and adds up their results. Every shape is static, whatever the nodes choose."""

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
    """Choice number `node * top + i` is the node's i-th best expert. Padding makes no choices, and so wakes nobody.

    The lists are in whatever order the programs ran, which no result depends on.
    """

    weights: torch.Tensor  # fp32 [node, top]
    counts: torch.Tensor  # the length of `active`, then that of each expert's `members`
    active: torch.Tensor  # the experts that were chosen
    members: torch.Tensor  # [expert, node]: its choices


def route(e: MoE, scores: torch.Tensor, slots: torch.Tensor) -> Routes:
    nodes, block = len(scores), triton.next_power_of_2(e.count)
    routes = Routes(
        scores.new_empty((nodes, e.top), dtype=torch.float32),
        slots.new_zeros(1 + e.count),
        slots.new_empty(e.count),
        slots.new_empty(e.count, nodes),
    )
    rows = max(1, TILE // 4 // block)
    _route[(triton.cdiv(nodes, rows),)](
        *(scores, e.scales, slots, routes.weights, routes.counts, routes.active, routes.members, nodes),
        *(e.count, e.top, e.normalized, rows, block, triton.next_power_of_2(e.top)),
    )
    return routes


@triton.jit(do_not_specialize=["nodes"])  # type: ignore[untyped-decorator]
def _route(
    scores: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    active: tl.tensor,
    members: tl.tensor,
    nodes: tl.tensor,
    COUNT: tl.constexpr,
    TOP: tl.constexpr,
    NORMALIZED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    node = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, place = tl.arange(0, BLOCK)[None, :], tl.arange(0, PLACES)[None, :]
    real = tl.load(slots + node, node < nodes, -1) >= 0
    score = tl.load(scores + node * COUNT + expert, real & (expert < COUNT), 0.0).to(tl.float32)
    # Even a NaN must lead to experts that exist and differ, since they decide where is written.
    left = tl.where(expert < COUNT, tl.where(score > _LOWEST, score, _LOWEST), -float("inf"))
    highest = tl.max(left, 1)[:, None]
    total = tl.sum(tl.exp(left - highest), 1)[:, None]
    chosen, share = tl.full((ROWS, PLACES), 0, tl.int32), tl.full((ROWS, PLACES), 0.0, tl.float32)
    for index in range(TOP):
        best = tl.max(left, 1)[:, None]
        winner = tl.min(tl.where(left == best, expert, BLOCK), 1)[:, None]
        chosen = tl.where(place == index, winner, chosen)
        share = tl.where(place == index, tl.exp(best - highest), share)
        left = tl.where(expert == winner, -float("inf"), left)
    if NORMALIZED:
        total = tl.sum(share, 1)[:, None]
    if scales is not None:
        share *= tl.load(scales + chosen)
    choice, made = node * TOP + place, real & (place < TOP)
    tl.store(weights + choice, share / total, (node < nodes) & (place < TOP))

    rank = tl.atomic_add(counts + 1 + chosen, 1, made, sem="relaxed")
    tl.store(members + chosen * nodes + rank, choice, made)
    wakes = made & (rank == 0)
    tl.store(active + tl.atomic_add(counts + 0 * chosen, 1, wakes, sem="relaxed"), chosen, wakes)


def reorder_by_expert(x: torch.Tensor, orders: torch.Tensor, routes: Routes) -> torch.Tensor:
    """A row for each choice, with its columns in its expert's order. `x` has a row for each node or for each choice."""
    nodes, top = routes.weights.shape
    experts = len(routes.members)
    columns = x.shape[1]
    out = x.new_empty(nodes * top, columns)
    grid = (min(experts, len(out)), triton.cdiv(columns, _REORDER_COLUMNS))
    _reorder[grid](
        x,
        orders.expand(experts, columns).contiguous(),
        out,
        routes.active,
        routes.counts,
        routes.members,
        nodes,
        len(out) // len(x),
        columns,
        _REORDER_ROWS,
        _REORDER_COLUMNS,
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
    (nodes, top), width = routes.weights.shape, results.shape[1]
    out, block = results.new_empty(nodes, width), min(triton.next_power_of_2(width), TILE // 2)
    rows = TILE // 2 // block
    _combine[(triton.cdiv(nodes, rows), triton.cdiv(width, block))](
        results, routes.weights, out, nodes, width, top, rows, block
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
    inside, total = (node < nodes) & (column < width), tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for place in tl.static_range(TOP):
        choice = node * TOP + place
        result = tl.load(results + choice * width + column, inside, 0.0).to(tl.float32)
        total += tl.load(weights + choice, node < nodes, 0.0) * result
    tl.store(out + node * width + column, total.to(out.dtype.element_ty), inside)
