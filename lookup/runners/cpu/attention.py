"""Attention over the slot table, for trees of nodes.

A task is one KV head, a span of SPAN positions, and up to QUERIES queries, where a query is a (node, head in the
group) pair. A draft's nodes share one read of the keys and values, and the spans let all threads share even a single
token's work. `merge` then joins the spans.

Spans are fixed by position, a query meets its keys in the order of their positions, and a key that it may not see
gets a share of exactly zero. So its result is the same, bit for bit, in a prompt chunk, in a tree, or alone.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import ForwardBatch
from lookup.runners.cpu.attention_tiles import SCORE_ROWS, score_tiles, value_tiles
from lookup.runners.cpu.buffers import Scratch
from lookup.runners.cpu.heads import copy_padded
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.pool import PAGE
from lookup.runners.cpu.rows import copy_scaled
from lookup.runners.cpu.simd import LANES, Static, exp, lane_max, lane_sum, load, maximum, splat, store
from lookup.runners.cpu.tiles import TILE_ROWS

SPAN = 256
QUERIES = 3 * LANES
MOST_KEYS = SPAN + MAX_DRAFT_NODES + 16  # in a task: its span, a draft, and the rest of a vector
_VALUE_KEYS = 32  # few enough to stay in the first cache while every query passes over them
_PEAK, _TOTAL = 0, 1
_NO_PEAK = -3e38

# A segment's tasks start at `task`: `tiles` of queries for each of its `spans`, which start at `first_span`.
# `table` is where position 0 would lie in the tables, which leave out the earlier spans. Partial sums start at `sum`.
SEGMENT = np.dtype(
    [
        (name, np.int64)
        for name in ("task", "tiles", "spans", "first_span", "queries", "start", "table", "context", "trunk", "sum")
    ]
)


class AttentionPlan(NamedTuple):
    """A batch, as the layers of one shape and window see it."""

    kv_heads: int
    group: int  # query heads to a KV head
    head_dim: int
    window: int
    positions: Array
    parents: Array
    tables: Array  # for each segment, its context's slots and then its nodes', as offsets into the pool
    segments: Array
    partial: Array  # [KV head, segment, span, query] of [padded head_dim]: each query's sum over one span
    softmax: Array  # [task, 2, QUERIES]: its highest score there, and the total of its shares


class Attend(NamedTuple):
    plan: AttentionPlan
    queries: Array
    scale: float
    layout: Static
    kv: np.ndarray  # the pool's rows, from the layer's first
    scaled: Array  # scratch [QUERIES, padded head_dim]
    transposed: Array  # scratch [padded head_dim, LANES]
    scores: Array = Scratch((QUERIES, MOST_KEYS))
    lanes: Array = Scratch((LANES,))


class Merge(NamedTuple):
    plan: AttentionPlan
    out: Array
    sinks: np.ndarray  # [head]
    mixed: Array  # scratch [padded head_dim]


class Tasks(NamedTuple):
    tables: np.ndarray
    segments: list[tuple[int, ...]]
    tasks: int  # these two, for each KV head
    sums: int


def plan_tasks(batch: ForwardBatch, group: int, window: int, sliding: bool) -> Tasks:
    """The tables hold slots, or window slots if `sliding`."""
    slots, tables, segments = batch.own_slots(sliding), [], list[tuple[int, ...]]()
    length = tasks = sums = 0
    for each in batch.segments:
        context = each.context_slots(sliding)
        known, queries, horizon = len(context), each.size * group, max(0, len(context) - window + 1)
        first, hidden = divmod(horizon, SPAN)
        if (
            hidden
        ):  # Slots before the window may be another sequence's by now, and a share of zero would not hide a NaN.
            tables.append(slots[each.start].repeat(hidden))
        tables += [context[horizon:], slots[each.start : each.stop]]
        tiles, spans, table = -(-queries // QUERIES), -(-(known + each.size) // SPAN) - first, length - first * SPAN
        segments.append((tasks, tiles, spans, first, queries, each.start, table, known, each.trunk, sums))
        length, tasks, sums = table + known + each.size, tasks + tiles * spans, sums + queries * spans
    tables.append(slots[-1:].repeat(MOST_KEYS))  # Whole tiles and prefetches read past a table's end.
    return Tasks(np.concatenate(tables), segments, tasks, sums)


@kernel
def _locate(plan: AttentionPlan, task: int) -> tuple[int, int, int, int, int]:
    """A task's KV head, segment and span, and its first query and their count. Tasks that share keys are adjacent."""
    head, index = divmod(task, len(plan.softmax) // plan.kv_heads)
    number = len(plan.segments) - 1
    while plan.segments[number]["task"] > index:
        number -= 1
    segment = plan.segments[number]
    span, tile = divmod(index - segment["task"], segment["tiles"])
    first = tile * QUERIES
    return head, number, segment["first_span"] + span, first, min(QUERIES, segment["queries"] - first)


@kernel
def _first_sum(plan: AttentionPlan, head: int, segment: np.void, span: int, first: int) -> int:
    """Where the partial sums of a task's queries start."""
    before = head * (len(plan.partial) // plan.kv_heads) + segment["sum"]
    return int(before + (span - segment["first_span"]) * segment["queries"] + first)


@kernel
def attend(op: Attend, task: int) -> None:
    """Fill the task's `partial` and `softmax`."""
    plan, kv = op.plan, op.kv
    head, number, span, first, count = _locate(plan, task)
    segment = plan.segments[number]
    start, context, trunk = segment["start"], segment["context"], segment["trunk"]
    group, size, window = plan.group, plan.head_dim, plan.window
    positions, parents = plan.positions[start:], plan.parents[start:]

    # The task's keys are `begin` to `end` in the table. Up to `known`, a key's place there is its position.
    low, high, known, last_node = span * SPAN, (span + 1) * SPAN, context + trunk, (first + count - 1) // group
    begin, end = high, min(context + last_node + 1, high if high <= known else known + MOST_KEYS)
    for node in range(first // group, last_node + 1):
        begin = max(low, min(begin, positions[node] - window + 1) // LANES * LANES)
    length, table = max(end - begin, 0), plan.tables[segment["table"] + begin :]
    keys, values = kv[head * PAGE], kv[(plan.kv_heads + head) * PAGE]
    next_head, next_number, next_span, _, _ = _locate(plan, (task + 1) % len(plan.softmax))
    later, later_table = kv[next_head * PAGE], plan.tables[plan.segments[next_number]["table"] + next_span * SPAN :]
    gap = plan.kv_heads * PAGE * len(keys)

    if length:
        for row in range(count + -count % SCORE_ROWS):
            node, member = divmod(first + min(row, count - 1), group)
            query = op.queries[start + node][(head * group + member) * size :]
            copy_padded(op.scaled[row], query, size, np.float32(op.scale))
        score_tiles(
            op.layout,
            op.scores,
            MOST_KEYS,
            count,
            op.scaled,
            keys,
            table,
            length,
            later,
            later_table,
            gap,
            op.transposed,
        )

    for row in range(count):
        scores, node = op.scores[row], (first + row) // group
        horizon = max(low, positions[node] - window + 1)
        for key in range(min(horizon, known, end) - begin):
            scores[key] = -np.inf
        # Hide every node but the ancestors. Once those reach the trunk, all earlier nodes are ancestors.
        other = last_node if end > context else -1
        while other >= trunk or other > node:
            if (other != node or not horizon <= positions[other] < high) and begin <= context + other < end:
                scores[context + other - begin] = -np.inf
            if other == node:
                node = parents[node]
            other -= 1
        plan.softmax[task, _PEAK, row] = _exponentiate(scores, length)

        # A share is added in the lane of its position, wherever it lies in the table.
        lanes, whole = splat(0.0), max(min(known, end) - begin, 0) // LANES * LANES
        for key in range(0, whole, LANES):
            lanes = lanes + load(scores, key)
        store(op.lanes, 0, lanes)
        for key in range(begin + whole, end):
            op.lanes[(key if key < known else positions[key - context]) % LANES] += scores[key - begin]
        plan.softmax[task, _TOTAL, row] = lane_sum(load(op.lanes, 0))

    out = plan.partial[_first_sum(plan, head, segment, span, first) :]
    _mix(op, out, count, values, table, length, later, later_table[length // 2 :], gap)


@kernel
def merge(op: Merge, task: int) -> None:
    """The task of the first span joins all of them, in order."""
    head, number, span, first, count = _locate(op.plan, task)
    segment = op.plan.segments[number]
    if span != segment["first_span"]:
        return
    group, size, softmax = op.plan.group, op.plan.head_dim, op.plan.softmax
    parts = range(task, task + segment["tiles"] * segment["spans"], segment["tiles"])
    for row in range(0, count, LANES):
        for lane in range(LANES):
            op.mixed[lane] = op.sinks[head * group + (first + row + lane) % group]
        sink = load(op.mixed, 0)
        peak = maximum(sink, splat(_NO_PEAK))
        for part in parts:
            peak = maximum(peak, load(softmax[part, _PEAK], row))
        total = exp(sink - peak)
        for part in parts:  # Each span's peak makes way for its weight.
            weight = exp(load(softmax[part, _PEAK], row) - peak)
            store(softmax[part, _PEAK], row, weight)
            total = total + weight * load(softmax[part, _TOTAL], row)
        store(softmax[task, _TOTAL], row, total)
    sums = op.plan.partial[_first_sum(op.plan, head, segment, span, first) :]
    for row in range(count):
        for i in range(0, size, LANES):
            mixed, at = splat(0.0), row
            for part in parts:
                mixed = mixed + splat(softmax[part, _PEAK, row]) * load(sums[at], i)
                at += segment["queries"]
            store(op.mixed, i, mixed)
        node, member = divmod(first + row, group)
        out = op.out[segment["start"] + node][(head * group + member) * size :]
        copy_scaled(out, op.mixed, size, np.float32(1) / softmax[task, _TOTAL, row])


@kernel
def _exponentiate(scores: np.ndarray, length: int) -> float:
    """Softmax, but for the division by the total. Returns the highest score."""
    store(scores, length, splat(-np.inf))
    peaks = splat(_NO_PEAK)
    for key in range(0, length, LANES):
        peaks = maximum(peaks, load(scores, key))
    peak: float = lane_max(peaks)
    for key in range(0, length, LANES):
        store(scores, key, exp(load(scores, key) - splat(peak)))
    return peak


@kernel
def _mix(
    op: Attend,
    out: np.ndarray,
    count: int,
    values: np.ndarray,
    table: np.ndarray,
    length: int,
    later: np.ndarray,
    later_table: np.ndarray,
    gap: int,
) -> None:
    size, passes = len(values), (count + TILE_ROWS - 1) // TILE_ROWS
    for i in range(0, count * size, LANES):
        store(out, i, splat(0.0))
    for key in range(0, length, _VALUE_KEYS):
        depth, first = min(_VALUE_KEYS, length - key), 0
        for part in range(passes):
            rows = (count - first) // (passes - part)
            value_tiles(
                op.layout,
                out[first],
                rows,
                op.scores[first][key:],
                MOST_KEYS,
                values,
                table[key:],
                depth,
                later,
                later_table[key // 2 :],
                gap,
            )
            first += rows
