"""`InternalEngine.pool`, against transformers' hidden states."""

import queue

import numpy as np
import pytest
import torch

from lookup import EngineError, EngineOptions, RequestError
from lookup.engine.engine import InternalEngine
from tests.support.batches import random_tokens
from tests.support.models import reference_model

CONTEXT = 300


@pytest.fixture(scope="module")
def engine(tiny):
    steps = []
    options = EngineOptions(device="cpu", max_model_len=CONTEXT, max_queue=0)
    with InternalEngine(tiny(), options, on_step=steps.append, pools=True) as pooling:
        pooling.steps = steps
        yield pooling


def pool_all(engine, inputs, pooling, salt=""):
    results = [queue.SimpleQueue() for _ in inputs]
    first = engine.pool(inputs[0], pooling, salt, results[0].put)
    for tokens, result in zip(inputs[1:], results[1:], strict=True):
        engine.pool(tokens, pooling, salt, result.put, beside=first)
    return [result.get(timeout=120) for result in results]


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_vectors_match_transformers_and_no_bit_depends_on_the_batch(engine, tiny, pooling):
    inputs = [random_tokens(length, seed) for seed, length in enumerate([CONTEXT, 1, 130, *[3] * 100])]
    engine.steps.clear()
    together = pool_all(engine, inputs, pooling)
    assert sum(step.prompt_tokens for step in engine.steps) == sum(map(len, inputs))
    assert not any(step.generated_tokens for step in engine.steps)
    model = reference_model(tiny()).model
    for tokens, vector in zip(inputs[:5], together, strict=False):
        with torch.inference_mode():
            hidden = model(torch.tensor(np.array([tokens]))).last_hidden_state[0]
        assert vector.dtype == np.float32
        np.testing.assert_allclose(vector, hidden[-1] if pooling == "last" else hidden.mean(0), atol=1e-4)
        np.testing.assert_array_equal(vector, pool_all(engine, [tokens], pooling, salt="alone")[0])


def test_short_inputs_share_a_step(engine):
    results = queue.SimpleQueue()

    def submit_more(vector):  # On the engine's thread, so that all are there before its next step.
        engine.steps.clear()
        for seed in range(20):
            engine.pool(random_tokens(5, seed), "mean", "", results.put)

    engine.pool([5], "last", "", submit_more)
    assert all(isinstance(results.get(timeout=120), np.ndarray) for _ in range(20))
    assert [step.prompt_tokens for step in engine.steps] == [100]


@pytest.mark.parametrize(("pooling", "hits"), [("last", 99), ("mean", 0)])
def test_only_the_last_token_can_come_after_a_cached_prefix(engine, pooling, hits):
    tokens = random_tokens(100)
    [first] = pool_all(engine, [tokens], "last", salt=pooling)
    engine.steps.clear()
    [again] = pool_all(engine, [tokens], pooling, salt=pooling)
    assert sum(step.prefix_hits for step in engine.steps) == hits
    assert np.array_equal(first, again) == (pooling == "last")


def test_a_preemption_starts_the_mean_again(engine, monkeypatch):
    tokens = random_tokens(CONTEXT)
    [expected] = pool_all(engine, [tokens], "mean")
    schedule, preempted = engine.scheduler.schedule, []

    def preempt_once(stats):
        if engine.kv_manager.running and not preempted:
            preempted.append(engine.kv_manager.running[0].computed)
            engine.scheduler.admission.preempt(stats)
        return schedule(stats)

    monkeypatch.setattr(engine.scheduler, "schedule", preempt_once)
    np.testing.assert_array_equal(pool_all(engine, [tokens], "mean")[0], expected)
    assert preempted[0] > 0


def test_a_cancelled_input_gets_no_call(engine):
    cancelled, done = [], queue.SimpleQueue()

    def submit_and_cancel(vector):
        engine.cancel(engine.pool(random_tokens(CONTEXT), "mean", "", cancelled.append))
        engine.pool(random_tokens(CONTEXT), "mean", "", done.put)

    engine.pool([5], "last", "", submit_and_cancel)
    assert isinstance(done.get(timeout=120), np.ndarray) and not cancelled


def test_bad_calls_are_refused(engine, start_engine):
    for tokens, pooling, message in [
        ([], "last", "empty"),
        (random_tokens(CONTEXT + 1), "last", "maximum context length"),
        ([5], "cls", "last or mean"),
    ]:
        with pytest.raises(RequestError, match=message):
            pool_all(engine, [tokens], pooling)
    with pytest.raises(EngineError, match="pools=True"):
        pool_all(start_engine(), [[5]], "last")
