"""Paged tree attention, split along the keys: split-KV attention, also known as flash-decoding.

A task is one KV head, a span of SPAN positions, and up to QUERIES queries, where a query is a (node, head in the
group) pair. A draft's nodes share one read of the keys and values, and the spans let all threads share even a single
token's work. `attend` computes an unnormalized softmax over one span, and `merge` rescales and adds the spans' results.

The result is batch-invariant. Spans are fixed by position, a query meets its keys in the order of their positions, and
a masked key gets a weight of exactly zero. So a query gives the same bits in a prefill chunk, in a tree, or alone.
"""

import math
from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import ForwardBatch
from lookup.runners.cpu.attention_tiles import PREFETCHER_WORDS, count_ticks, score_tiles, start_prefetcher, value_tiles
from lookup.runners.cpu.buffers import Scratch
from lookup.runners.cpu.heads import copy_padded
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.pool import PAGE
from lookup.runners.cpu.rows import copy_scaled
from lookup.runners.cpu.simd import LANES, Static, exp2, lane_max, lane_sum, load, maximum, splat, store
from lookup.runners.cpu.tiles import TILE_ROWS

LOG2_E = math.log2(math.e)
SPAN = 256
QUERIES = 3 * LANES
MAX_TASK_KEYS = SPAN + MAX_DRAFT_NODES + 16  # in a task: its span, a draft, and the rest of a vector
_VALUE_KEYS = 64  # few enough to stay in the L1 cache while every query passes over them
_PEAK = 0
_TOTAL = 1
_NO_PEAK = -3e38


class SegmentTasks(NamedTuple):
    """How one segment is split into tasks, for one KV head. Kernels read it as a record of SEGMENT."""

    first_task: int
    tiles: int  # of queries, for each span
    spans: int
    first_span: int  # the first that reaches into the sliding window
    queries: int
    start: int  # its first node in the batch
    table: int  # where position 0 would lie in the tables, which leave out the spans before `first_span`
    context: int  # tokens already in the KV cache
    trunk: int
    first_sum: int  # its first row of `AttentionPlan.partial`


SEGMENT = np.dtype([(name, np.int64) for name in SegmentTasks._fields])


class AttentionPlan(NamedTuple):
    """A batch, as the layers of one shape and window see it."""

    kv_heads: int
    group: int  # query heads to a KV head
    head_dim: int
    window: int
    causal: int  # Otherwise a segment is all trunk, and each of its nodes sees all the others.
    positions: Array
    parents: Array
    ahead: Array  # [node]: how many later nodes it sees too, which are the rest of its image
    tables: Array  # for each segment, its context's slots and then its nodes', as offsets into the pool
    segments: Array
    partial: Array  # [KV head, segment, span, query] of [padded head_dim]: each query's sum over one span
    softmax: Array  # [task, 2, QUERIES]: its highest score there, and the sum of its exponentials


class Attend(NamedTuple):
    plan: AttentionPlan
    queries: Array
    scale: float  # Scores are in powers of two, so it includes LOG2_E.
    layout: Static
    kv: np.ndarray  # the pool's rows, from the layer's first
    scaled: Array  # scratch [QUERIES, padded head_dim]
    converted: Array  # scratch [padded head_dim, LANES]
    scores: Array = Scratch((QUERIES, MAX_TASK_KEYS))
    lanes: Array = Scratch((LANES,))
    prefetcher: Array = Scratch((PREFETCHER_WORDS,), np.int64)


class Merge(NamedTuple):
    plan: AttentionPlan
    out: Array
    sinks: np.ndarray  # [head], times LOG2_E
    mixed: Array  # scratch [padded head_dim]


class Tasks(NamedTuple):
    tables: np.ndarray
    segments: list[SegmentTasks]
    tasks: int  # for each KV head
    sums: int  # rows of partial sums, for each KV head


def plan_tasks(batch: ForwardBatch, group: int, window: int, sliding: bool) -> Tasks:
    """Split a batch into tasks. The tables hold slots, or window slots if `sliding`."""
    slots = batch.own_slots(sliding)
    tables = []
    segments = []
    table_length = 0
    tasks = 0
    sums = 0
    for segment in batch.segments:
        context = segment.context_slots(sliding)
        length = len(context) + segment.size
        window_start = max(0, len(context) - window + 1)
        first_span, masked = divmod(window_start, SPAN)
        if masked:
            # Slots before the window may be another sequence's by now, and a weight of zero would not hide a NaN
            # there. So these masked positions point at one of the segment's own slots.
            tables.append(slots[segment.start].repeat(masked))
        tables += [context[window_start:], slots[segment.start : segment.stop]]

        queries = segment.size * group
        tiles = -(-queries // QUERIES)
        spans = -(-length // SPAN) - first_span
        table = table_length - first_span * SPAN
        segments.append(
            SegmentTasks(
                first_task=tasks,
                tiles=tiles,
                spans=spans,
                first_span=first_span,
                queries=queries,
                start=segment.start,
                table=table,
                context=len(context),
                trunk=segment.trunk,
                first_sum=sums,
            )
        )
        table_length = table + length
        tasks += tiles * spans
        sums += queries * spans
    tables.append(slots[-1:].repeat(MAX_TASK_KEYS))  # Whole tiles and prefetches read past a table's end.
    return Tasks(np.concatenate(tables), segments, tasks, sums)


@kernel
def _locate(plan: AttentionPlan, task: int) -> tuple[int, int, int, int, int]:
    """A task's KV head, segment and span, and its first query and their count. Tasks that share keys are adjacent."""
    head, index = divmod(task, len(plan.softmax) // plan.kv_heads)
    number = len(plan.segments) - 1
    while plan.segments[number]["first_task"] > index:
        number -= 1
    segment = plan.segments[number]
    span, tile = divmod(index - segment["first_task"], segment["tiles"])
    first = tile * QUERIES
    return head, number, segment["first_span"] + span, first, min(QUERIES, segment["queries"] - first)


@kernel
def _first_sum(plan: AttentionPlan, head: int, segment: np.void, span: int, first: int) -> int:
    """Where the partial sums of a task's queries start."""
    before = head * (len(plan.partial) // plan.kv_heads) + segment["first_sum"]
    return int(before + (span - segment["first_span"]) * segment["queries"] + first)


@kernel
def attend(op: Attend, task: int) -> None:
    """Fill the task's `partial` and `softmax`."""
    plan = op.plan
    kv = op.kv
    head, number, span, first, count = _locate(plan, task)
    segment = plan.segments[number]
    start = segment["start"]
    context = segment["context"]
    trunk = segment["trunk"]
    group = plan.group
    size = plan.head_dim
    window = plan.window
    positions = plan.positions[start:]
    parents = plan.parents[start:]
    ahead = plan.ahead[start:]

    # The task's keys are `begin` to `end` in the table. Up to `known`, a key's place there is its position.
    low = span * SPAN
    high = (span + 1) * SPAN
    known = context + trunk
    last_node = (first + count - 1) // group
    last_seen = last_node
    begin = high
    windowed = known if plan.causal else context  # A key before this place is masked if it lies outside the window.
    for node in range(first // group, last_node + 1):
        oldest = positions[node] - window + 1
        begin = max(low, min(begin, oldest if plan.causal else min(oldest, context)) // LANES * LANES)
        last_seen = max(last_seen, node + ahead[node])
    seen = context + last_seen + 1 if plan.causal else known
    end = min(seen, high if high <= known else known + MAX_TASK_KEYS)
    length = max(end - begin, 0)
    table = plan.tables[segment["table"] + begin :]
    keys = kv[head * PAGE]
    values = kv[(plan.kv_heads + head) * PAGE]
    _prefetch_next(op, task, count_ticks(count, length, op.scaled.shape[1]))

    if length:
        for row in range(count):
            node, member = divmod(first + row, group)
            query = op.queries[start + node][(head * group + member) * size :]
            copy_padded(op.scaled[row], query, size, np.float32(op.scale))
        score_tiles(
            op.layout, op.scores, MAX_TASK_KEYS, count, op.scaled, keys, table, length, op.prefetcher, op.converted
        )

    for row in range(count):
        scores = op.scores[row]
        node = (first + row) // group
        window_start = max(low, positions[node] - window + 1)
        for key in range(min(window_start, windowed, end) - begin):
            scores[key] = -np.inf
        # The tree mask hides every node but the ancestors. From the trunk up, all earlier nodes are ancestors.
        node += ahead[node]
        other = last_seen if plan.causal and end > context else -1
        while other >= trunk or other > node:
            if (other != node or not window_start <= positions[other] < high) and begin <= context + other < end:
                scores[context + other - begin] = -np.inf
            if other == node:
                node = parents[node]
            other -= 1
        # Each weight is added in the lane of its position, not of its place in the table, to stay batch-invariant.
        whole = max(min(known, end) - begin, 0) // LANES * LANES
        plan.softmax[task, _PEAK, row] = _exponentiate(scores, length, whole, op.lanes)
        for key in range(begin + whole, end):
            op.lanes[(key if key < known else positions[key - context]) % LANES] += scores[key - begin]
        plan.softmax[task, _TOTAL, row] = lane_sum(load(op.lanes, 0))

    out = plan.partial[_first_sum(plan, head, segment, span, first) :]
    _sum_values(op, out, count, values, table, length)


@kernel
def _prefetch_next(op: Attend, task: int, ticks: int) -> None:
    """Have the inner loops fetch the next task's keys and values, unless they are this task's too."""
    plan = op.plan
    head, number, span, first, _ = _locate(plan, (task + 1) % len(plan.softmax))
    segment = plan.segments[number]
    rows = 0 if first else max(min(segment["context"] - span * SPAN, SPAN), 0)
    table = plan.tables[segment["table"] + span * SPAN :]
    start_prefetcher(op.prefetcher, op.kv[head * PAGE], op.kv[(plan.kv_heads + head) * PAGE], table, rows, ticks)


@kernel
def merge(op: Merge, task: int) -> None:
    """The split-KV reduction. The task of the first span combines all spans, in order, and the others do nothing."""
    head, number, span, first, count = _locate(op.plan, task)
    segment = op.plan.segments[number]
    if span != segment["first_span"]:
        return
    group = op.plan.group
    size = op.plan.head_dim
    softmax = op.plan.softmax
    parts = range(task, task + segment["tiles"] * segment["spans"], segment["tiles"])
    for row in range(0, count, LANES):
        for lane in range(LANES):
            op.mixed[lane] = op.sinks[head * group + (first + row + lane) % group]
        sink = load(op.mixed, 0)
        peak = maximum(sink, splat(_NO_PEAK))
        for part in parts:
            peak = maximum(peak, load(softmax[part, _PEAK], row))
        total = exp2(sink - peak)
        for part in parts:  # Overwrite each span's maximum with the factor that rescales its sums.
            weight = exp2(load(softmax[part, _PEAK], row) - peak)
            store(softmax[part, _PEAK], row, weight)
            total = total + weight * load(softmax[part, _TOTAL], row)
        store(softmax[task, _TOTAL], row, total)
    sums = op.plan.partial[_first_sum(op.plan, head, segment, span, first) :]
    for row in range(count):
        for i in range(0, size, LANES):
            mixed = splat(0.0)
            at = row
            for part in parts:
                mixed = mixed + splat(softmax[part, _PEAK, row]) * load(sums[at], i)
                at += segment["queries"]
            store(op.mixed, i, mixed)
        node, member = divmod(first + row, group)
        out = op.out[segment["start"] + node][(head * group + member) * size :]
        copy_scaled(out, op.mixed, size, np.float32(1) / softmax[task, _TOTAL, row])


@kernel
def _exponentiate(scores: np.ndarray, length: int, summed: int, lanes: np.ndarray) -> float:
    """A softmax without the division by the total. Returns the highest score. `lanes` adds up the first `summed`."""
    store(scores, length, splat(-np.inf))
    peaks = splat(_NO_PEAK)
    for key in range(0, length, LANES):
        peaks = maximum(peaks, load(scores, key))
    peak: float = lane_max(peaks)
    sums = splat(0.0)
    for key in range(0, summed, LANES):
        weights = exp2(load(scores, key) - splat(peak))
        store(scores, key, weights)
        sums = sums + weights
    store(lanes, 0, sums)
    for key in range(summed, length, LANES):
        store(scores, key, exp2(load(scores, key) - splat(peak)))
    return peak


@kernel
def _sum_values(op: Attend, out: np.ndarray, count: int, values: np.ndarray, table: np.ndarray, length: int) -> None:
    """`out[:count] = weights @ values`, where the weights are in `op.scores`."""
    passes = (count + TILE_ROWS - 1) // TILE_ROWS
    for i in range(0, count * out.shape[1], LANES):
        store(out, i, splat(0.0))
    for key in range(0, length, _VALUE_KEYS):
        depth = min(_VALUE_KEYS, length - key)
        first = 0
        for part in range(passes):
            rows = (count - first) // (passes - part)
            weights = op.scores[first][key:]
            value_tiles(op.layout, out[first], rows, weights, MAX_TASK_KEYS, values, table[key:], depth, op.prefetcher)
            first += rows
