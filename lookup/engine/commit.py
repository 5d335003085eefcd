"""Verifies a draft against a step's draws, and turns them into a sequence's new tokens."""

import time

import numpy as np

from lookup.draft.tree import Draft, Source
from lookup.engine.batching import Rows
from lookup.engine.events import Output, StepCounts, Token
from lookup.engine.scheduler import Work
from lookup.runners.sampler import Draws

_LABELS = [source.label for source in Source]
_PREDICTION = Source.PREDICTION.label


def commit(work: Work, rows: Rows, draws: Draws, path: list[int], counts: StepCounts) -> Output | None:
    """Advance the work's sequence. Accepted nodes pass their slots to it; the rest stay in `work.draft_slots`."""
    sequence, request = work.sequence, work.sequence.request
    for row in range(rows.start, rows.root):
        token = int(request.prompt[len(request.prompt_logprobs) + 1])
        request.prompt_logprobs.append(_token(token, "", None, draws, row, request.params.logprobs or 0))
    drew, first = work.draws, sequence.first_token_at is None
    sequence.computed += work.count
    if not drew:
        return None

    if first:
        sequence.first_token_at = time.perf_counter()
        counts.prompt_tokens += sequence.prompt_length if sequence.choice == 0 else 0
    if sequence.remaining == 0:
        sequence.finish_reason = "length"

    # One at a time, so that a stop inside an accepted draft ends the answer where it would have without one.
    tokens: list[Token] = []
    for parent, node in zip([-1, *path], [*path, None], strict=True):
        if sequence.finish_reason:
            break
        row = rows.root + 1 + parent
        token, source = draws.tokens.item(row), None if node is None else _LABELS[work.draft.sources.item(node)]
        tokens.append(_token(token, sequence.append(token), source, draws, row, request.params.logprobs))

    counts.generated_tokens += len(tokens)
    if not first:
        sequence.decode_steps += 1
        counts.decode_steps += 1
    if len(work.draft):
        _keep_accepted(work, path[: len(tokens)], counts)
    return Output(
        choice=sequence.choice,
        tokens=tuple(tokens),
        finish_reason=sequence.finish_reason,
        summary=sequence.summary() if sequence.finish_reason else None,
        prompt_logprobs=tuple(request.prompt_logprobs) if first else (),
    )


def _keep_accepted(work: Work, path: list[int], counts: StepCounts) -> None:
    sequence, draft = work.sequence, work.draft
    labels = [_LABELS[source] for source in draft.sources.tolist()]
    for node in path:
        sequence.slots[sequence.held] = work.draft_slots[node]
        sequence.computed = sequence.held = sequence.held + 1
        sequence.accepted_prediction_tokens += labels[node] == _PREDICTION
        counts.accepted[labels[node]] += 1
    for node in reversed(path):
        del work.draft_slots[node]
    for label in labels:
        counts.drafted[label] += 1

    sequence.spec_steps += 1
    sequence.draft_tokens += len(draft)
    sequence.accepted_tokens += len(path)
    sequence.predicted_tokens += labels.count(_PREDICTION)
    counts.accepted_lengths.append(len(path))


def _token(token: int, text: str, source: str | None, draws: Draws, row: int, top: int | None) -> Token:
    if top is None or draws.logprobs is None:
        return Token(id=token, text=text, source=source)
    likeliest: tuple[tuple[int, float], ...] = ()
    if draws.top_tokens is not None and draws.top_logprobs is not None:
        likeliest = tuple(
            zip(draws.top_tokens[row, :top].tolist(), draws.top_logprobs[row, :top].tolist(), strict=True)
        )
    return Token(id=token, text=text, source=source, logprob=float(draws.logprobs[row]), top_logprobs=likeliest)


def accepted_path(draft: Draft, draws: np.ndarray) -> list[int]:
    """The draft's nodes that the model itself drew, from the root down.

    `draws[0]` was drawn at the root and `draws[1 + node]` at each node. The answer takes the model's draws and
    nothing else, so it has the model's distribution exactly. A draft only decides how many of them are at hand.
    """
    if not len(draft):
        return []
    drawn, path, current = draws.tolist(), [], -1
    for node, (token, parent) in enumerate(zip(draft.tokens.tolist(), draft.parents.tolist(), strict=True)):
        if parent == current and token == drawn[1 + current]:
            path.append(node)
            current = node
    return path
