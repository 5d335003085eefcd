"""The operations that turn a drafter's logits into its top k. A candidate is a row of the head that may be among them.

With a shortlist, the logits come from a 4-bit copy and only choose the candidates. Rare tokens join those, and all are
scored again from the full head.
"""

from typing import NamedTuple

import numpy as np

from lookup.jit import kernel
from lookup.runners.cpu.operations import Array
from lookup.runners.cpu.packing import Packed
from lookup.runners.cpu.products import Embed, embed
from lookup.runners.cpu.ranking import exp_sum, top_k
from lookup.runners.cpu.rows import dot
from lookup.runners.drafter import TOP

MAX_RARE_TOKENS = 256  # for one output
_CHOSEN = 3 * TOP  # by their logits, which are rough enough to swap close tokens
MAX_CANDIDATES = _CHOSEN + MAX_RARE_TOKENS
_TASK_CANDIDATES = 6
RESCORE_TASKS = -(-MAX_CANDIDATES // _TASK_CANDIDATES)  # for each output


class Candidates(NamedTuple):
    rows: Array  # int32 [output, MAX_CANDIDATES]
    scores: Array  # [output, MAX_CANDIDATES]
    counts: Array  # int32 [output]
    rest: Array  # [output]: the log-sum-exp of the logits that were not chosen


class Choose(NamedTuple):
    candidates: Candidates
    logits: Array
    ranked_rows: np.ndarray  # the head's row for each logit
    rare_tokens: Array  # int32 [output, MAX_RARE_TOKENS + 1], ended by -1
    rare_rows: np.ndarray  # by token: its row of the head. -1 if it has none, or if that row has a logit


@kernel
def choose(op: Choose, output: int) -> None:
    rows = op.candidates.rows[output]
    scores = op.candidates.scores[output]
    logits = op.logits[output][: len(op.ranked_rows)]
    top_k(logits, rows[:_CHOSEN], scores[:_CHOSEN])
    peak = scores[0]
    rest = exp_sum(logits, peak) - exp_sum(scores[:_CHOSEN], peak)
    op.candidates.rest[output] = peak + np.log(np.maximum(rest, 0))
    for place in range(_CHOSEN):
        rows[place] = op.ranked_rows[rows[place]]
    count = _CHOSEN
    for token in op.rare_tokens[output]:
        if token < 0:
            break
        if token < len(op.rare_rows) and op.rare_rows[token] >= 0:
            rows[count] = op.rare_rows[token]
            count += 1
    op.candidates.counts[output] = count


class Rescore(NamedTuple):
    """Multiplies x by the candidates' rows of a matrix. It has RESCORE_TASKS for each output."""

    candidates: Candidates
    x: Array
    weights: Packed
    scale: float
    cap: float  # 0: none
    adds: int  # whether to add to the scores, and not replace them
    unpacked: Array  # scratch [1, padded depth]


@kernel
def rescore(op: Rescore, task: int) -> None:
    output, part = divmod(task, RESCORE_TASKS)
    rows = op.candidates.rows[output]
    scores = op.candidates.scores[output]
    first = part * _TASK_CANDIDATES
    for place in range(first, min(first + _TASK_CANDIDATES, op.candidates.counts[output])):
        embed(Embed(op.unpacked, rows[place:], op.weights, op.scale), 0)
        score = dot(op.unpacked[0], op.x[output], op.weights.depth) + op.weights.bias[0, rows[place]]
        capped = op.cap * np.tanh(score / op.cap) if op.cap else score
        scores[place] = scores[place] + capped if op.adds else capped


class Report(NamedTuple):
    tokens: Array  # int32 [output, TOP]
    logprobs: Array  # [output, TOP]
    candidates: Candidates
    token_ids: np.ndarray  # by the head's row


@kernel
def report(op: Report, output: int) -> None:
    scores = op.candidates.scores[output][: op.candidates.counts[output]]
    tokens = op.tokens[output]
    logprobs = op.logprobs[output]
    top_k(scores, tokens, logprobs)
    rest = op.candidates.rest[output]
    peak = max(logprobs[0], rest)
    log_total = peak + np.log(exp_sum(scores, peak) + np.exp(rest - peak))
    for place in range(TOP):
        tokens[place] = op.token_ids[op.candidates.rows[output, tokens[place]]]
        logprobs[place] -= log_total
