"""MoE routing. A pair is a row and one of its experts. Pairs are sorted by expert, so each active one is read once."""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.models.spec import SigmoidRouting
from lookup.runners.cpu.buffers import Scratch
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.rows import sigmoid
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
    _choose(chosen, scores, len(op.scales))
    peak = scores[chosen[0]]
    total = np.float32(0)
    for i in range(top if op.normalized else len(op.scales)):
        total += np.exp(scores[chosen[i] if op.normalized else i] - peak)
    for place in range(top):
        weights[place] = np.exp(scores[chosen[place]] - peak) / total * op.scales[chosen[place]]


class RouteBySigmoid(NamedTuple):
    """See `spec.SigmoidRouting`. Of equal groups too, the lower comes first."""

    route: Route
    bias: np.ndarray  # [expert]
    biased: Array  # scratch, by expert
    group_scores: Array  # scratch, by group
    best_groups: Array  # scratch, for each group that can be chosen from
    best_two: Array = Scratch((2,), np.int32)

    @classmethod
    def of(cls, route: Route, routing: SigmoidRouting) -> "RouteBySigmoid":
        return cls(
            route=route,
            bias=routing.bias.numpy().copy(),
            biased=Scratch((len(routing.bias),)),
            group_scores=Scratch((routing.groups,)),
            best_groups=Scratch((routing.top_groups,), np.int32),
        )


@kernel
def route_by_sigmoid(op: RouteBySigmoid, row: int) -> None:
    scores = op.route.scores[row]
    chosen = op.route.chosen[row]
    weights = op.route.weights[row]
    for expert in range(len(op.bias)):
        op.biased[expert] = sigmoid(scores[expert]) + op.bias[expert]
    if len(op.best_groups) < len(op.group_scores):
        _mask_groups(op)
    _choose(chosen, op.biased, len(op.bias))
    total = np.float32(1e-20)  # Every sigmoid may be zero.
    for place in range(len(chosen)):
        weights[place] = sigmoid(scores[chosen[place]])
        total += weights[place]
    divisor = total if op.route.normalized else np.float32(1)
    for place in range(len(chosen)):
        weights[place] = weights[place] / divisor * op.route.scales[chosen[place]]


@kernel
def _mask_groups(op: RouteBySigmoid) -> None:
    groups = len(op.group_scores)
    size = len(op.bias) // groups
    for group in range(groups):
        members = op.biased[group * size :]
        _choose(op.best_two, members, size)
        op.group_scores[group] = members[op.best_two[0]] + (members[op.best_two[1]] if size > 1 else 0)
    _choose(op.best_groups, op.group_scores, groups)
    for group in range(groups):
        is_kept = False
        for best in op.best_groups:
            is_kept |= best == group
        if not is_kept:
            for expert in range(group * size, (group + 1) * size):
                op.biased[expert] = -np.inf


@kernel
def _choose(chosen: np.ndarray, scores: np.ndarray, count: int) -> None:
    """Fill `chosen` with the places of the highest of the first `count` scores, by insertion."""
    top = len(chosen)
    for candidate in range(count):
        place = min(candidate, top)
        while place and scores[chosen[place - 1]] < scores[candidate]:
            if place < top:
                chosen[place] = chosen[place - 1]
            place -= 1
        if place < top:
            chosen[place] = candidate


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
