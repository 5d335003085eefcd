import json
import shutil
import threading

import pytest
import torch

from lookup import EngineError, Failure, QueueFullError, RequestError, SamplingParams, Speculation
from lookup.runners.cpu.runner import CpuRunner
from tests.support.answers import MODES, REPETITIVE, Pending, answer, params
from tests.support.batches import random_tokens
from tests.support.models import EOS, reference_logits, reference_model
from tests.support.servers import wait_until


class Gate:
    """An `on_step` that lets a test run the engine a step at a time."""

    def __init__(self):
        self.steps = []
        self._passes = threading.Semaphore(0)

    def __call__(self, step):
        self.steps.append(step)
        self._passes.acquire(timeout=60)

    def open(self):
        self._passes.release(100_000)


@pytest.mark.parametrize("mode", MODES)
def test_a_chunked_prefill_does_not_stall_a_stream(start_engine, mode):
    gate = Gate()
    engine = start_engine(on_step=gate)
    stream = Pending(engine, REPETITIVE, params(mode, max_tokens=300))
    wait_until(lambda: gate.steps)
    long = Pending(engine, random_tokens(480), params(mode, max_tokens=1))
    gate.open()
    long.choices(), stream.choices()
    last_chunk = next(index for index, step in enumerate(gate.steps) if step.prompt_tokens == 480)
    assert last_chunk >= 4 and all(step.decode_steps == 1 for step in gate.steps[1 : last_chunk + 1])


@pytest.mark.parametrize("mode", MODES)
def test_a_stop_inside_an_accepted_draft_ends_text_tokens_and_usage_together(engine, mode):
    [a] = engine.encode("a")
    result = answer(engine, [a] * 20, mode, logit_bias={a: 100}, stop="aaaaa", min_tokens=0, logprobs=0)
    assert (result.text, result.finish_reason) == ("", "stop")
    assert len(result.tokens) == result.summary.completion_tokens == 5
    assert result.summary.accepted_tokens == sum(token.source is not None for token in result.tokens)
    assert mode != "classic" or result.summary.accepted_tokens > 0


@pytest.mark.parametrize("mode", MODES)
def test_end_of_sequence_ends_an_answer_unless_it_is_ignored_or_too_early(engine, mode):
    def ids(**fields):
        return answer(engine, [EOS] * 9, mode, logit_bias={EOS: 100}, max_tokens=12, **fields).ids

    assert ids(ignore_eos=False) == [EOS]
    assert ids(ignore_eos=True) == [EOS] * 12
    late = ids(ignore_eos=False, min_tokens=6)
    assert len(late) == 7 and late.index(EOS) == 6


@pytest.mark.parametrize("mode", MODES)
def test_max_tokens_is_clamped_to_the_room_left(engine, mode):
    result = answer(engine, (REPETITIVE * 17)[:500], mode, max_tokens=65535)
    assert (len(result.ids), result.finish_reason) == (12, "length")


@pytest.mark.parametrize("mode", MODES)
def test_penalties_follow_their_definitions(engine, tiny, mode):
    settings = {"repetition_penalty": 1.4, "frequency_penalty": -0.3, "presence_penalty": 0.6, "logit_bias": {11: 2}}
    ids = answer(engine, REPETITIVE, mode, **settings).ids
    for step, logits in enumerate(reference_logits(reference_model(tiny()), REPETITIVE + ids)[29:-1].clone()):
        for token in set(REPETITIVE + ids[:step]):
            logits[token] *= 1 / 1.4 if logits[token] > 0 else 1.4
        for token in set(ids[:step]):
            logits[token] -= -0.3 * ids[:step].count(token) + 0.6
        logits[11] += 2
        assert ids[step] == logits.argmax()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_tokens", [0, 20])
def test_logprobs_of_prompt_and_answer_match_transformers_even_when_the_prompt_is_cached(
    engine, tiny, mode, max_tokens
):
    prompt = random_tokens(270) + REPETITIVE
    answer(engine, prompt, max_tokens=1)
    result = answer(engine, prompt, mode, max_tokens=max_tokens, logprobs=2, prompt_logprobs=True)
    scored = [*result.outputs[0].prompt_logprobs, *result.tokens]
    expected = reference_logits(reference_model(tiny()), prompt + result.ids)[:-1].log_softmax(-1)
    assert [token.id for token in scored] == prompt[1:] + result.ids and len(result.ids) == max_tokens
    for token, row in zip(scored, expected, strict=True):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-3)
        torch.testing.assert_close(
            torch.tensor([p for _, p in token.top_logprobs]), row.topk(2).values, atol=1e-3, rtol=0
        )


def test_a_later_turn_reuses_the_prompt_and_the_answer_within_its_salt(start_engine):
    engine = start_engine()
    turn = [*REPETITIVE, *answer(engine, REPETITIVE, "classic").ids, 20, 21]
    assert answer(engine, turn, cache_salt="other").summary.cached_tokens == 0
    assert answer(engine, turn).summary.cached_tokens == 69


def test_sampling_defaults_and_stop_ids_come_from_the_generation_config(engine, start_engine, tiny, tmp_path):
    greedy = answer(engine, REPETITIVE).ids
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": [EOS, greedy[5]]}))
    outputs = list(start_engine(folder).generate(REPETITIVE))
    assert [token.id for output in outputs for token in output.tokens] == greedy[: greedy.index(greedy[5]) + 1]
    assert outputs[-1].finish_reason == "stop"


def test_unseeded_answers_differ(engine):
    assert answer(engine, REPETITIVE, temperature=1).ids != answer(engine, REPETITIVE, temperature=1).ids


@pytest.mark.parametrize("mode", MODES)
def test_cancelling_ends_running_and_waiting_requests_and_a_full_queue_refuses(start_engine, mode):
    gate = Gate()
    engine = start_engine(on_step=gate, max_num_seqs=1, max_queue=1)
    requests = [Pending(engine, REPETITIVE, params(mode, max_tokens=400)) for _ in range(2)]
    with pytest.raises(QueueFullError):
        Pending(engine, REPETITIVE, params())
    wait_until(lambda: gate.steps)
    for request in requests:
        engine.cancel(request.id)
    gate.open()
    results = [request.choices()[0] for request in requests]
    assert [(each.finish_reason, len(each.ids)) for each in results] == [("abort", 1), ("abort", 0)]
    assert engine.status().kv_slots_used == 0 and len(answer(engine, REPETITIVE).ids) == 40


def test_a_callback_that_raises_cancels_only_its_request(start_engine):
    engine = start_engine()
    calls = []
    engine.submit(REPETITIVE, params(max_tokens=400), lambda event: calls.append(event) or 1 / 0)
    assert len(answer(engine, REPETITIVE).ids) == 40
    assert len(calls) == 1 and engine.status().running == 0


@pytest.mark.parametrize("mode", MODES)
def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(start_engine, monkeypatch, mode):
    engine = start_engine()
    compute = CpuRunner.logits
    expected = answer(engine, REPETITIVE).ids

    def failing(runner, batch):
        if batch.positions.max() > 40:
            raise RuntimeError("out of memory")
        return compute(runner, batch)

    with monkeypatch.context() as patch:
        patch.setattr(CpuRunner, "logits", failing)
        with pytest.raises(EngineError, match="out of memory"):
            answer(engine, REPETITIVE, mode)
    assert answer(engine, REPETITIVE, mode).ids == expected
    assert engine.status().alive and engine.status().kv_slots_used == 0


def test_a_broken_runner_kills_the_engine_and_no_request_hangs(start_engine, monkeypatch):
    engine = start_engine()
    monkeypatch.setattr(CpuRunner, "logits", lambda runner, batch: 1 / 0)
    assert isinstance(Pending(engine, REPETITIVE, params()).choices(), Failure)
    wait_until(lambda: not engine.status().alive)
    with pytest.raises(EngineError, match="died"):
        answer(engine, REPETITIVE)


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ([], {}, "empty"),
        ("text", {}, "Engine.render"),
        ([1.5], {}, "token ids"),
        ([259], {}, "from 0 to 258"),
        ([2**70], {}, "from 0 to 258"),
        ([5] * 512, {}, "maximum context length is 512 tokens"),
        ([5], {"logit_bias": {-1: 1}}, "logit_bias"),
        ([5], {"stop_token_ids": [259]}, "stop_token_ids"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"max_tokens": -1}, "max_tokens"),
        ([5], {"repeat_last_n": -2}, "repeat_last_n"),
        ([5], {"repeat_penalty": 0}, "repeat_penalty"),
        ([5], {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "differ"),
        ([5] * 500, {"min_tokens": 13}, "min_tokens is 13, but the context has room for 12 tokens"),
        ([5], {"top_k": 1.5}, "top_k must be an integer"),
        ([5], {"stop": [""]}, "stop"),
        ([5], {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    ],
)
def test_a_bad_request_is_refused_by_name(engine, prompt, fields, message):
    with pytest.raises(RequestError, match=message):
        list(engine.generate(prompt, SamplingParams(**fields)))


def test_a_request_overrides_the_engines_speculation(start_engine):
    engine = start_engine(speculation="off")
    repeat = {"logit_bias": {10: 100}}
    assert answer(engine, REPETITIVE, speculation=Speculation(), **repeat).summary.draft_tokens == 0
    assert answer(engine, REPETITIVE, "classic", **repeat).summary.draft_tokens > 0
