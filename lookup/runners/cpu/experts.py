"""MoE routing. A pair is a row and one of its experts. Pairs are sorted by expert, so each active one is read once."""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.simd import LANES, load, splat, store


class Route(NamedTuple):
    """See `spec.MoE`. Of equal scores, the lower expert comes first."""

    chosen: Array  # [row, top], the best first
    weights: Array  # [row, top]
    scores: Array
    scales: np.ndarray  # [expert]
    normalized: int


@kernel
def route(op: Route, row: int) -> None:
    scores = op.scores[row]
    chosen = op.chosen[row]
    weights = op.weights[row]
    top = op.chosen.shape[1]
    for expert in range(len(op.scales)):
        place = min(expert, top)
        while place and scores[chosen[place - 1]] < scores[expert]:
            if place < top:
                chosen[place] = chosen[place - 1]
            place -= 1
        if place < top:
            chosen[place] = expert
    peak = scores[chosen[0]]
    total = np.float32(0)
    for i in range(top if op.normalized else len(op.scales)):
        total += np.exp(scores[chosen[i] if op.normalized else i] - peak)
    for place in range(top):
        weights[place] = np.exp(scores[chosen[place]] - peak) / total * op.scales[chosen[place]]


class Sort(NamedTuple):
    """One task, which makes the groups of a `Matmul`."""

    groups: Array
    active: Array  # the number of active experts, which is the count of the groups
    rows: Array  # by pair
    pairs: Array  # [row, top]
    chosen: Array
    cursors: Array  # scratch, by expert


@kernel
def sort(op: Sort, task: int) -> None:
    rows, top = op.chosen.shape
    for expert in range(len(op.cursors)):
        op.cursors[expert] = 0
    for row in range(rows):
        for place in range(top):
            op.cursors[op.chosen[row, place]] += 1
    active = 0
    first = 0
    for expert in range(len(op.cursors)):
        size = op.cursors[expert]
        if size:
            op.groups[active]["matrix"] = expert
            op.groups[active]["first"] = first
            op.groups[active]["last"] = first + size
            op.cursors[expert] = first
            active = active + 1
            first = first + size
    op.active[0] = active
    for row in range(rows):
        for place in range(top):
            pair = op.cursors[op.chosen[row, place]]
            op.cursors[op.chosen[row, place]] += 1
            op.pairs[row, place] = pair
            op.rows[pair] = row


class Combine(NamedTuple):
    """Adds a row's results up, in the order of its own scores."""

    out: Array
    results: Array  # by pair
    pairs: Array
    weights: Array
    size: int


@kernel
def combine(op: Combine, row: int) -> None:
    for i in range(0, op.size, LANES):
        total = splat(0.0)
        for place in range(op.pairs.shape[1]):
            total = total + splat(op.weights[row, place]) * load(op.results[op.pairs[row, place]], i)
        store(op.out[row], i, total)
