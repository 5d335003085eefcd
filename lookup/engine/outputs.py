"""Output processing: turns a committed step into events for its callers, while the device runs the next step."""

import numpy as np

from lookup.engine.events import Output, Token
from lookup.engine.request import Request
from lookup.engine.scheduler_output import FINISH_REASONS, LENGTH, NAN_LOGITS, InputBatch, SchedulerOutput
from lookup.jit import entry_point_with_gil
from lookup.runners.sampling import StepOutput
from lookup.spec_decode.draft import SOURCE


def record_prompt_logprobs(scheduled: SchedulerOutput) -> None:
    inputs = scheduled.inputs
    for index in range(scheduled.num_decodes, len(scheduled.sequences)):
        request = scheduled.sequences[index].request
        for row in range(inputs.first_row[index], inputs.root_row[index]):
            token_id = int(request.prompt[len(request.prompt_logprobs) + 1])
            top = request.params.logprobs or 0
            token = _with_logprobs(token_id, text="", source=None, output=scheduled.output, row=row, top=top)
            request.prompt_logprobs.append(token)


def build_outputs(scheduled: SchedulerOutput, source_labels: list[str]) -> list[tuple[Request, Output]]:
    """An Output for each sequence that sampled, or has been pooled. This also completes the step's stats."""
    inputs = scheduled.inputs
    stats = scheduled.stats
    labels = [*source_labels, None]  # A bonus token's source is -1.
    ids = scheduled.new.tokens.tolist()
    rows = scheduled.new.rows.tolist()
    sources = scheduled.new.sources.tolist()
    per_sequence = zip(
        scheduled.sequences,
        inputs.samples.tolist(),
        (inputs.context + inputs.trunk).tolist(),  # its length before the step, since it may have moved on
        inputs.root_row.tolist(),
        inputs.num_new.tolist(),
        inputs.finish.tolist(),
        strict=True,
    )
    outputs = []
    for index, (sequence, sampled, length, start, num_new, finish) in enumerate(per_sequence):
        if not sampled or finish == NAN_LOGITS:
            continue
        request = sequence.request
        is_first = length == sequence.prompt_length
        finish_reason = FINISH_REASONS[finish]
        if (texts := scheduled.texts.get(index)) is None:
            texts, _ = sequence.detokenize(ids[start : start + num_new], length, finish_reason)
        if sequence.logprobs < 0:
            tokens = [Token(id=ids[i], text=text, source=labels[sources[i]]) for i, text in enumerate(texts, start)]
        else:
            tokens = [
                _with_logprobs(ids[i], text, labels[sources[i]], scheduled.output, rows[i], sequence.logprobs)
                for i, text in enumerate(texts, start)
            ]
        output = Output(
            choice=sequence.choice,
            tokens=tuple(tokens),
            finish_reason=finish_reason,
            summary=sequence.summary() if finish_reason else None,
            prompt_logprobs=tuple(request.prompt_logprobs) if is_first else (),
        )
        outputs.append((request, output))
        stats.generated_tokens += num_new
        if not is_first:
            stats.decode_steps += 1
        elif sequence.choice == 0:
            stats.prompt_tokens += sequence.prompt_length
            stats.images += len(request.images or ())
    for index in scheduled.pooling:
        if inputs.finish[index] == LENGTH:
            sequence = scheduled.sequences[index]
            outputs.append((sequence.request, Output(choice=0, tokens=(), finish_reason="length")))
            stats.prompt_tokens += sequence.prompt_length
    if len(scheduled.draft_slots):
        _record_draft_stats(scheduled, source_labels)
    return outputs


def _record_draft_stats(scheduled: SchedulerOutput, source_labels: list[str]) -> None:
    drafted = np.zeros(len(source_labels), np.int64)
    accepted = np.zeros(len(source_labels), np.int64)
    accepted_lengths = np.zeros(len(scheduled.sequences), np.int64)
    num_drafts = _count_by_source(
        scheduled.inputs, scheduled.drafts, scheduled.new.sources, drafted, accepted, accepted_lengths
    )
    stats = scheduled.stats
    stats.accepted_lengths = accepted_lengths[:num_drafts].tolist()
    for counter, totals in ((stats.drafted, drafted), (stats.accepted, accepted)):
        counter.update({label: total for label, total in zip(source_labels, totals.tolist(), strict=True) if total})


@entry_point_with_gil
def _count_by_source(
    inputs: InputBatch,
    drafts: np.ndarray,
    new_sources: np.ndarray,
    drafted: np.ndarray,  # [source]
    accepted: np.ndarray,  # [source]
    accepted_lengths: np.ndarray,  # [draft]
) -> int:
    """Count nodes into the last three arrays. Returns the number of sequences that had a draft."""
    num_drafts = 0
    for i, draft_size in enumerate(inputs.draft_size):
        for node in range(draft_size):
            drafted[drafts[i, SOURCE, node]] += 1
        start = inputs.root_row[i]
        for source in new_sources[start : start + inputs.num_new[i]]:
            if source >= 0:
                accepted[source] += 1
                accepted_lengths[num_drafts] += 1
        if draft_size:
            num_drafts += 1
    return num_drafts


def _with_logprobs(token_id: int, text: str, source: str | None, output: StepOutput, row: int, top: int) -> Token:
    assert output.logprobs is not None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    if output.top_tokens is not None and output.top_logprobs is not None:
        top_ids = output.top_tokens[row, :top].tolist()
        top_logprobs = tuple(zip(top_ids, output.top_logprobs[row, :top].tolist(), strict=True))
    return Token(id=token_id, text=text, source=source, logprob=float(output.logprobs[row]), top_logprobs=top_logprobs)
