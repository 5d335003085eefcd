"""A self-taught head in the engine."""

import numpy as np
import pytest
import torch

from lookup.models.quantize import Q4_0
from lookup.models.spec import KeyValues
from lookup.models.transforms import requantize
from lookup.runners.cpu import shortlist
from lookup.spec_decode.proposers.trained import TrainedProposer
from lookup.training import trainer
from lookup.training.texts import Texts
from tests.support.answers import NARROW, Pending, answer, answers_together, exact, params
from tests.support.converted import converted
from tests.support.drafter_costs import always_runs, set_costs
from tests.support.drafter_reference import reference_logits
from tests.support.drafters import Pair
from tests.support.training import FORMAT_1, train

PROMPTS = [list(range(20, 50)), [7], list(range(3, 250))]


@pytest.fixture
def engine(start_engine, trained, monkeypatch):
    engine = start_engine(draft_model=trained.folder, use_history=False)
    set_costs(engine, a_pass=0.02)
    always_runs(engine, monkeypatch)
    return engine


def test_answers_are_bit_identical_with_and_without_the_head(engine, start_engine):
    settings = [
        {"logprobs": 3},
        {"logprobs": 1, "temperature": 0.8, "seed": 2, "n": 3, "repetition_penalty": 1.2},
        {"logprobs": 0, "logit_bias": NARROW, "grammar": 'start: /[a-f]{5}/ ": forced" /[0-9]+/'},
    ]

    def answers(engine, mode):
        pending = [Pending(engine, prompt, params(mode, **each)) for prompt in PROMPTS for each in settings]
        return [exact(choice) for request in pending for choice in request.choices()]

    assert answers(engine, "auto") == answers(engine, "drafter") == answers(start_engine(), "off")
    assert not engine.drafting.rounds.failed
    engine.kv_manager.audit()


def test_the_engine_guesses_as_eagle_3_does_with_no_keys_and_values(tiny, trained, engine, monkeypatch):
    assert not engine.runner.drafter.drafter.model.find(KeyValues)
    proposer = engine.speculator.proposer(TrainedProposer)
    run_round = proposer.run_round
    seen = []

    def record(expansions):
        run_round(expansions)
        for state, *_ in expansions:
            entry = len(state.tokens) - 1
            logprobs = state.record["top_logprobs"][entry].copy()
            path = []
            while entry:
                path.insert(0, state.tokens[entry])
                entry = state.parents[entry]
            seen.append((state.sequence.tokens[: state.sequence.length].tolist(), path, logprobs))

    monkeypatch.setattr(proposer, "run_round", record)
    answers_together(engine, [(prompt, params("auto", max_tokens=12)) for prompt in PROMPTS[:2]])
    assert any(path for _, path, _ in seen)
    for known, path, logprobs in seen:
        expected = reference_logits(Pair(tiny(), trained.folder), known, path).log_softmax(-1).topk(8).values
        np.testing.assert_allclose(logprobs, expected, atol=2e-3)


def test_the_head_alone_saves_steps_on_held_out_prompts(trained, engine):
    texts = Texts(trained.folder / "training", "held-out")
    summaries = [answer(engine, text.tokens[: text.first].tolist(), "drafter").summary for text in texts]
    assert sum(each.completion_tokens - 1 for each in summaries) > 1.1 * sum(each.decode_steps for each in summaries)


def test_a_cpu_ranks_the_tokens_that_the_model_wrote_most(tiny, start_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SHORTLIST", 40)
    monkeypatch.setattr(trainer, "_MAX_EPOCHS", 99)  # one round, so that the head has seen every text
    monkeypatch.setattr(shortlist, "FREQUENT_ROWS", 100)
    counts = Texts(train(tiny(), output=tmp_path).folder / "training", "texts").token_counts(259)
    listed = torch.from_numpy(start_engine(draft_model=tmp_path).runner.drafter.shortlist)
    assert listed.sum() == 40 and counts[listed].min() >= counts[~listed].max()


def test_on_a_cpu_its_layers_get_four_bits(start_engine, monkeypatch):
    monkeypatch.setattr(requantize, "_LEAST_WEIGHTS", 1)
    drafter = start_engine(converted("llama3"), draft_model=FORMAT_1).runner.drafter.drafter
    assert drafter.fusion.projection.matrix.format == drafter.taps.projection.matrix.format == Q4_0
