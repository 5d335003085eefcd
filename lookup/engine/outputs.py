"""Turns a committed step into what its callers are told. A device can run the next step meanwhile."""

import numpy as np

from lookup.engine.events import Output, Token
from lookup.engine.request import Request
from lookup.engine.scheduler_output import BROKEN, ENDINGS, InputBatch, SchedulerOutput
from lookup.jit import entry_point_with_gil
from lookup.runners.sampling import StepOutput
from lookup.spec_decode.draft import SOURCE


def score_prompts(scheduled: SchedulerOutput) -> None:
    """Keep the logprobs that the step gave for its prompts."""
    for index in range(scheduled.decoding, len(scheduled.sequences)):
        request = scheduled.sequences[index].request
        for row in range(scheduled.inputs.row[index], scheduled.inputs.root[index]):
            token = int(request.prompt[len(request.prompt_logprobs) + 1])
            request.prompt_logprobs.append(_scored(token, "", None, scheduled.draws, row, request.params.logprobs or 0))


def outputs_of(scheduled: SchedulerOutput, source_labels: list[str]) -> list[tuple[Request, Output]]:
    """It also completes the plan's counts."""
    inputs, counts, outputs = scheduled.inputs, scheduled.counts, []
    labels = [*source_labels, None]  # The last is that of the source -1.
    ids, rows, _, sources = scheduled.new.tolist()
    lengths = (inputs.context + inputs.trunk).tolist()
    facts = zip(*(each.tolist() for each in (inputs.draws, inputs.root, inputs.new, inputs.ending)), strict=True)
    for index, (sequence, (drew, start, count, ending)) in enumerate(zip(scheduled.sequences, facts, strict=True)):
        if not drew or ending == BROKEN:
            continue
        request, first, reason = sequence.request, lengths[index] == sequence.prompt_length, ENDINGS[ending]
        if (texts := scheduled.texts.get(index)) is None:
            texts, _ = sequence.detokenize(ids[start : start + count], lengths[index], reason)
        if sequence.logprobs < 0:
            tokens = [Token(id=ids[i], text=text, source=labels[sources[i]]) for i, text in enumerate(texts, start)]
        else:
            tokens = [
                _scored(ids[i], text, labels[sources[i]], scheduled.draws, rows[i], sequence.logprobs)
                for i, text in enumerate(texts, start)
            ]
        output = Output(
            choice=sequence.choice,
            tokens=tuple(tokens),
            finish_reason=reason,
            summary=sequence.summary() if reason else None,
            prompt_logprobs=tuple(request.prompt_logprobs) if first else (),
        )
        outputs.append((request, output))
        counts.generated_tokens += count
        counts.decode_steps += not first
        counts.prompt_tokens += sequence.prompt_length if first and sequence.choice == 0 else 0
    if len(scheduled.draft_slots):
        _count_drafts(scheduled, source_labels)
    return outputs


def _count_drafts(scheduled: SchedulerOutput, source_labels: list[str]) -> None:
    totals, lengths = np.zeros((2, len(source_labels)), np.int64), np.zeros_like(scheduled.inputs.new)
    drafts = _sum_by_source(scheduled.inputs, scheduled.drafts, scheduled.new[3], totals, lengths)
    scheduled.counts.accepted_lengths = lengths[:drafts].tolist()
    for counter, row in zip((scheduled.counts.drafted, scheduled.counts.accepted), totals.tolist(), strict=True):
        counter.update({label: total for label, total in zip(source_labels, row, strict=True) if total})


@entry_point_with_gil
def _sum_by_source(
    inputs: InputBatch, drafts: np.ndarray, sources: np.ndarray, totals: np.ndarray, lengths: np.ndarray
) -> int:
    """Fills `totals` with the nodes drafted and accepted, and `lengths` with each draft's. Returns their number."""
    count = 0
    for i, drafted in enumerate(inputs.drafted):
        for node in range(drafted):
            totals[0, drafts[i, SOURCE, node]] += 1
        for source in sources[inputs.root[i] : inputs.root[i] + inputs.new[i]]:
            if source >= 0:
                totals[1, source] += 1
                lengths[count] += 1
        count += drafted > 0
    return count


def _scored(token: int, text: str, source: str | None, draws: StepOutput, row: int, top: int) -> Token:
    assert draws.logprobs is not None
    likeliest: tuple[tuple[int, float], ...] = ()
    if draws.top_tokens is not None and draws.top_logprobs is not None:
        likeliest = tuple(
            zip(draws.top_tokens[row, :top].tolist(), draws.top_logprobs[row, :top].tolist(), strict=True)
        )
    return Token(id=token, text=text, source=source, logprob=float(draws.logprobs[row]), top_logprobs=likeliest)
