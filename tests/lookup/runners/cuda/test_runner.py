import dataclasses
import gc
import itertools
import time
import weakref

import numpy as np
import pytest
import torch

from lookup import EngineOptions, Failure
from lookup.engine.engine import InternalEngine
from lookup.limits import MAX_DRAFT_NODES
from lookup.runners.base import NO_STATE, KVCacheSpec, StateMove
from lookup.runners.cuda.buffers import StagingBuffer
from lookup.runners.standalone import time_step
from lookup.runners.validation.batches import SegmentSpec, bushy_draft, make_batch, varied_sampling
from lookup.runners.validation.comparison import compare, trace
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.profile_run import measure_costs
from lookup.spec_decode.proposers.bigram_table import LEAD_IN
from lookup.spec_decode.proposers.recycling import WIDTH, RecyclingProposer
from tests.support.answers import REPETITIVE, Pending, answer, answers_together, params
from tests.support.batches import Driver, open_runner, random_tokens
from tests.support.models import FAMILY_MODELS, RECENT, VOCAB_SIZE, WINDOW, reference_logits, reference_model

NEAR = {"cpu": 1e-3, "cuda": 0.1}  # in a logit: fp32 under the interpreter, and fp16 on a GPU
FREE_NODES = StepCosts(np.ones(2049), learns=False)


def assert_greedy(reference, prompt, ids, near):
    logits = reference_logits(reference, prompt + ids)[len(prompt) - 1 : -1]
    assert (logits.amax(1) - logits[range(len(ids)), ids]).max() <= near


@pytest.mark.parametrize(
    "model", [*FAMILY_MODELS, "granite4-moe", "nemotron-h-moe", "muse-glimmer", "lfm3", "glm4-moe"]
)
def test_every_family_matches_transformers_on_trees_and_past_the_window(tiny, settings, unchecked, model):
    runner = open_runner(tiny(model), "cuda", **settings)
    result = compare(trace(runner), reference_model(tiny(model)), runner.dtype)
    assert runner.name == "cuda" and result.passed, result


@pytest.mark.parametrize("model", ["gpt-oss", "qwen3.5", "lfm2"])
def test_the_engine_gives_transformers_answers_through_accepted_and_rejected_drafts(tiny, start, device, model):
    reference = reference_model(tiny(model))
    prompt = [10] * 5 + [11, 12, 10]
    fields = {"max_tokens": 6, "logit_bias": {10: 100}, "logprobs": 0}
    with start(model) as engine:
        replies = answers_together(engine, [(prompt, params(mode, **fields)) for mode in ("classic", "off")])
    assert 0 < replies[0].summary.accepted_tokens < replies[0].summary.draft_tokens
    expected = reference_logits(reference, prompt + [10] * 5)[-6:].log_softmax(1)[:, 10].tolist()
    for reply in replies:
        assert [token.logprob for token in reply.tokens] == pytest.approx(expected, abs=NEAR[device])


def test_the_narrow_types_pass_the_self_check_and_match_transformers(tiny, device, settings):
    models, dtypes = (FAMILY_MODELS | RECENT, ["float16", "bfloat16"]) if device == "cuda" else (["lfm2"], ["float16"])
    for model, dtype in itertools.product(models, dtypes):  # The interpreter is slow, and its bf16 is wrong.
        runner = open_runner(tiny(model), "cuda", **{**settings, "dtype": dtype})
        assert compare(trace(runner), reference_model(tiny(model)), runner.dtype).passed, (model, dtype)


def test_the_kv_cache_can_have_a_type_of_its_own(tiny, device, settings, unchecked):
    kv_dtype = {"cpu": "float16", "cuda": "bfloat16"}[device]
    runner = open_runner(tiny(), "cuda", kv_cache_dtype=kv_dtype, **settings)
    assert runner.slot_bytes == 2 * 2 * 2 * 12 * 2  # layers, keys and values, heads, their size, bytes
    assert {pool.dtype for pool in runner.step.pools.tensors()} == {getattr(torch, kv_dtype)}
    assert compare(trace(runner), reference_model(tiny()), getattr(torch, kv_dtype)).passed


def test_sliding_layers_keep_window_slots_and_shared_layers_keep_nothing(tiny, settings, unchecked):
    runner = open_runner(tiny("gemma4"), "cuda", **settings)
    size = runner.pool_size
    each = 2 * 2 * runner.dtype.itemsize
    assert size.kv_cache_spec == KVCacheSpec(16 * each, 8 * each, WINDOW)
    assert [pool.shape[1] for pool in runner.step.pools.tensors()] == [size.window_slots, size.slots]


def test_speculation_sampling_penalties_grammars_and_logprobs_give_the_cpu_runners_answers(start, engine, device):
    cases = [
        {"logit_bias": {10: 100}},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1, "logprobs": 3},
        {"temperature": 1, "seed": 2, "repetition_penalty": 1.5, "logprobs": 12, "prompt_logprobs": True},
        {"grammar": "start: /(abc){4}/", "ignore_eos": False},
    ]
    prompt = [10] * 6
    accepted = 0
    with start() as ours:
        for case in cases:
            expected = answer(engine, prompt, max_tokens=3, **case)
            requests = [(prompt, params(mode, max_tokens=3, **case)) for mode in ("off", "classic", "auto")]
            for reply in answers_together(ours, requests):
                assert reply.ids == expected.ids
                accepted += reply.summary.accepted_tokens
                for token, wanted in zip(
                    (*reply.outputs[0].prompt_logprobs, *reply.tokens),
                    (*expected.outputs[0].prompt_logprobs, *expected.tokens),
                    strict=True,
                ):
                    assert token.logprob == pytest.approx(wanted.logprob, abs=NEAR[device])
                    assert len(token.top_logprobs) == len(wanted.top_logprobs)
    assert accepted > 0


@pytest.mark.parametrize(("model", "cached"), [("qwen3", 149), ("qwen3.5", 150 - 64)])
def test_a_long_prompt_is_chunked_and_its_prefix_reused(tiny, start, device, model, cached):
    prompt = random_tokens(150)
    with start(model) as engine:
        first, second = (answer(engine, prompt, max_tokens=2) for _ in range(2))
    assert second.summary.cached_tokens >= cached
    for reply in (first, second):
        assert_greedy(reference_model(tiny(model)), prompt, reply.ids, NEAR[device])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("model", ["mixtral", "qwen3.5"])
def test_poisoned_pools_and_profile_runs_leave_later_answers_alone(tiny, settings, unchecked, device, model):
    runner = open_runner(tiny(model), "cuda", **settings)
    with torch.inference_mode():
        for pool in runner.step.pools.tensors():
            pool.fill_(torch.nan)
    time_step(runner, 3, context=70, top=WIDTH)
    tokens = random_tokens(14)
    logits, _ = Driver(runner).feed(tokens, 5)
    assert (logits - reference_logits(reference_model(tiny(model)), tokens)).abs().max() < NEAR[device]


def test_a_drafted_step_with_top_8_filters_and_penalties_makes_one_upload_and_one_read_back(runner, monkeypatch):
    batch = make_batch([SegmentSpec(np.arange(20), 1, bushy_draft(4))], np.arange(20, 30), VOCAB_SIZE)
    copies = []
    sampling = dataclasses.replace(varied_sampling(5, VOCAB_SIZE), top=WIDTH, masks=None)
    sampling.row_params["mask"] = -1
    for name in ("upload", "download"):
        copy = getattr(StagingBuffer, name)
        monkeypatch.setattr(StagingBuffer, name, lambda *a, name=name, copy=copy: copies.append(name) or copy(*a))
    assert runner.run(batch, sampling).top_tokens.shape == (5, 8)
    assert copies == ["upload", "download"]


@pytest.mark.parametrize(
    ("parts", "first_slot", "message"),
    [
        ([SegmentSpec([], 1)], 10**8, "outside the KV pool"),
        ([SegmentSpec([], 1)] * 65, 0, "of 64 sequences"),
        ([SegmentSpec([], 1, bushy_draft(65))], 0, "64 nodes"),
        ([SegmentSpec([0] * 3000, 1)], 0, "longer than the runner's context"),
    ],
)
def test_a_batch_that_would_write_out_of_bounds_is_refused(runner, parts, first_slot, message):
    with pytest.raises(ValueError, match=message):
        runner.logits(make_batch(parts, first_slot + np.arange(100), VOCAB_SIZE))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([SegmentSpec([], 1, state=StateMove(NO_STATE, 10**6))], "state 1000000 lies outside"),
        ([SegmentSpec([], 1, state=StateMove(0, 0, accepted=(1,)))], "not a draft node of the last step"),
    ],
)
def test_a_state_that_is_not_there_is_refused(tiny, settings, unchecked, parts, message):
    with pytest.raises(ValueError, match=message):
        open_runner(tiny("lfm2"), "cuda", **settings).logits(make_batch(parts, np.arange(9), VOCAB_SIZE))


def test_a_token_outside_the_vocabulary_is_refused(runner):
    batch = make_batch([SegmentSpec([], 1)], np.arange(1), VOCAB_SIZE)
    batch.tokens[0] = VOCAB_SIZE
    with pytest.raises(ValueError, match="vocabulary"):
        runner.logits(batch)


def test_a_closed_engine_holds_no_device_memory(start):
    with start() as engine:
        pool = weakref.ref(engine.runner.step.pools.tensors()[0])
    gc.collect()
    assert pool() is None and not engine.status().alive


def test_auto_measures_costs_and_fills_its_bigram_table(tiny, engine, settings, unchecked, monkeypatch):
    timed = {}  # the seconds of the profile run's steps, by their nodes and context
    measured = []

    def recorded_step(runner, nodes, context, *rest):
        assert runner.name == "cuda"
        seconds = time_step(runner, nodes, context, *rest)
        timed.setdefault((nodes, context), []).append(seconds)
        return seconds

    def recorded_costs(*arguments):
        costs = measure_costs(*arguments)
        measured.append(costs.curve.copy())  # Serving corrects the curve later.
        return costs

    monkeypatch.setattr("lookup.spec_decode.profile_run.time_step", recorded_step)
    monkeypatch.setattr("lookup.engine.builder.measure_costs", recorded_costs)
    monkeypatch.setattr("lookup.engine.worker.QUIET_SECONDS", 0)
    options = EngineOptions(runner="cuda", **{**settings, "max_num_seqs": 1, "max_model_len": 48})
    with InternalEngine(tiny(), options) as ours:
        drafter, deadline = ours.drafting, time.monotonic() + 300
        while (
            not drafter.speculator.proposer(RecyclingProposer).bigrams["reports"].all() and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        drafter.costs = FREE_NODES
        reply = answer(ours, REPETITIVE[:8], "auto", max_tokens=4)
        assert ours.status().base_table_filled == 1
    [curve] = measured
    best = {nodes: min(seconds) for (nodes, context), seconds in timed.items() if context == 0}
    assert len(best) > 1
    for nodes in best:  # A size never costs more than a larger one.
        assert curve[nodes] == pytest.approx(min(best[size] for size in best if size >= nodes))
    assert reply.ids == answer(engine, REPETITIVE[:8], max_tokens=4).ids and reply.summary.draft_tokens > 0
    wanted = reference_logits(reference_model(tiny()), [*ours.encode(LEAD_IN), 0])[-1]
    assert (
        drafter.speculator.proposer(RecyclingProposer).bigrams["tokens"][0].tolist()
        == wanted.topk(WIDTH).indices.tolist()
    )


def test_autos_largest_trees_are_verified(start, engine):
    prompt = [10] * 40
    fields = {"max_tokens": 70, "logit_bias": {10: 100}, "logprobs": 0}
    reports = []
    with start(on_step=reports.append) as ours:
        ours.drafting.costs = FREE_NODES
        reply = answer(ours, prompt, "auto", **fields)
    expected = [token.logprob for token in answer(engine, prompt, **fields).tokens]
    assert [token.logprob for token in reply.tokens] == pytest.approx(expected, abs=NEAR[ours.status().device])
    assert max(sum(report.drafted.values()) for report in reports) == MAX_DRAFT_NODES


def test_running_out_of_memory_in_a_step_fails_only_its_requests(start, monkeypatch):
    def exhausted(token_counts, opened):
        if opened:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("lookup.runners.sampler.TokenCounts.open", exhausted)
    with start() as engine:
        before = answer(engine, [5, 6, 7], max_tokens=2)
        failure = Pending(engine, [5, 6, 8], params(max_tokens=2, repetition_penalty=2)).choices()
        assert isinstance(failure, Failure) and "out of memory" in failure.message
        assert answer(engine, [5, 6, 7], max_tokens=2).ids == before.ids
