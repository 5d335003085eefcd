"""Trained drafters through the engine, with tiny random weights and with oracles."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from lookup import LoadError, RequestError
from lookup.runners.drafter import Ranking
from lookup.spec_decode.proposers.trained import TrainedProposer
from tests.support.answers import NARROW, Pending, answer, answers_together, exact, params
from tests.support.drafter_costs import always_runs, set_costs
from tests.support.drafter_reference import reference_logits
from tests.support.drafters import HEADS, KINDS, save_tiny_pair
from tests.support.models import SMOL
from tests.support.oracles import oracle_text

PROMPT = list(range(20, 50))
ORACLE_PROMPT = oracle_text(0, 100)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return functools.cache(lambda kind, oracle=None: save_tiny_pair(tmp_path_factory.mktemp("pair"), kind, oracle))


@pytest.fixture
def start(start_engine, pair):
    def start_with_drafter(kind, oracle=None, a_pass=0.02, **options):
        target, drafter = pair(kind, oracle)
        steps = []
        engine = start_engine(target, on_step=steps.append, draft_model=drafter, use_history=False, **options)
        set_costs(engine, a_pass)
        engine.steps = steps
        return engine

    return start_with_drafter


def passes(engine):
    return sum(step.drafter_passes for step in engine.steps)


@pytest.mark.parametrize("kind", KINDS)
def test_every_guess_of_the_engine_is_the_references_over_steps_with_rejections(start, pair, monkeypatch, kind):
    engine, seen = start(kind), []
    always_runs(engine, monkeypatch)
    proposer = engine.speculator.proposer(TrainedProposer)
    run_round = proposer.run_round

    def record(expansions):
        run_round(expansions)
        for state, _, tokens in expansions:
            known = state.sequence.tokens[: state.sequence.length].tolist()
            entry, path = len(state.tokens) - 1, []
            logprobs = np.sort(state.record["top_logprobs"][entry].copy())[::-1]
            while entry:
                path, entry = [state.tokens[entry], *path], state.parents[entry]
            seen.append((known, path, logprobs, len(tokens)))

    monkeypatch.setattr(proposer, "run_round", record)
    requests = [(prompt, params("auto", max_tokens=14, logit_bias=NARROW)) for prompt in (PROMPT, [10, 11, 12] * 3)]
    answers_together(engine, requests)
    assert len({len(known) for known, *_ in seen}) > 5 and (kind == "DFlash" or any(each[1] for each in seen))
    for known, path, logprobs, _ in seen[:: max(len(seen) // 25, 1)]:
        expected = torch.as_tensor(reference_logits(pair(kind), known, path)).float().log_softmax(-1).topk(8).values
        np.testing.assert_allclose(logprobs, expected, atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_bit_identical_with_and_without_each_drafter(start, start_engine, pair, monkeypatch, kind):
    settings = [
        {"logprobs": 3},
        {"logprobs": 1, "temperature": 0.8, "seed": 2, "n": 3, "repetition_penalty": 1.2},
        {"logprobs": 0, "logit_bias": NARROW, "grammar": 'start: /[a-f]{5}/ ": forced" /[0-9]+/'},
    ]
    prompts = [PROMPT, [7], list(range(3, 250))]  # The last takes several chunks.

    def answers(engine, mode):
        pending = [Pending(engine, prompt, params(mode, **each)) for prompt in prompts for each in settings]
        return [exact(choice) for request in pending for choice in request.choices()]

    expected = answers(start_engine(pair(kind)[0], use_drafter=False), "off")
    engine = start(kind)
    always_runs(engine, monkeypatch)
    assert answers(engine, "auto") == answers(engine, "drafter") == expected
    assert passes(engine) > 50 and not engine.drafting.rounds.failed
    engine.kv_manager.audit()


@pytest.mark.parametrize("kind", ["GLM MTP", "Nemotron-H MTP", "Muse Glimmer assistant", "LFM DSpark"])
def test_a_familys_own_drafter_changes_no_bit_of_an_answer(start, monkeypatch, kind):
    engine = start(kind)
    always_runs(engine, monkeypatch)
    settings = {"logprobs": 2, "logit_bias": NARROW, "max_tokens": 24, "cache_prompt": False}
    expected = exact(answer(engine, PROMPT, "off", **settings))
    assert passes(engine) == 0
    assert exact(answer(engine, PROMPT, "drafter", **settings)) == expected
    assert passes(engine) > 5 and not engine.drafting.rounds.failed
    engine.kv_manager.audit()


ORACLES = [(kind, "tokens") for kind in KINDS] + [(kind, "hidden") for kind in HEADS]


@pytest.mark.parametrize(("kind", "oracle"), ORACLES)
def test_an_oracle_halves_the_steps_also_after_a_cache_hit(start, kind, oracle):
    engine = start(kind, oracle)
    alone = answer(engine, ORACLE_PROMPT, "lookup", max_tokens=60, cache_salt="other")
    assert not passes(engine)
    first, again = (answer(engine, ORACLE_PROMPT, "auto", max_tokens=60) for _ in range(2))
    assert alone.ids == first.ids == again.ids and again.summary.cached_tokens > 0 == first.summary.cached_tokens
    assert again.summary.decode_steps <= first.summary.decode_steps <= (alone.summary.decode_steps + 1) / 2
    credited = sum(token.source == "drafter" for token in first.tokens)
    assert credited == first.summary.accepted_drafter_tokens >= 25


@pytest.mark.parametrize("kind", KINDS)
def test_acceptance_is_as_high_after_a_preemption(start, kind):
    engine = start(kind, "tokens", prefix_cache=False)
    answer(engine, ORACLE_PROMPT, "auto", max_tokens=60)
    undisturbed = answer(engine, ORACLE_PROMPT, "auto", max_tokens=60)
    scheduler = engine.scheduler

    def preempt_once(report):
        for sequence in list(scheduler.kv_manager.running):
            if sequence.decode_steps == 1 and not preempted:
                preempted.append(sequence)
                scheduler.remove(sequence)
                scheduler.add([sequence])

    preempted = []
    engine.start_serving(preempt_once, lambda: None)
    result = answer(engine, ORACLE_PROMPT, "auto", max_tokens=60)
    assert preempted and result.ids == undisturbed.ids
    assert result.summary.decode_steps <= undisturbed.summary.decode_steps + 1  # The step that resumes has no draft.


def test_at_temperature_a_drafter_that_is_the_target_shares_its_noise_and_is_nearly_always_right(start):
    engine = start(KINDS[0], "tokens")
    result = answer(engine, PROMPT, "drafter", temperature=0.3, top_k=4, seed=5, max_tokens=100)
    assert result.ids == answer(engine, PROMPT, "off", temperature=0.3, top_k=4, seed=5, max_tokens=100).ids
    assert result.summary.decode_steps < 25


def test_a_drafter_does_not_run_in_a_long_copy_and_catches_up_after_it(start):
    engine = start(KINDS[0], "tokens")
    set_costs(engine, a_pass=0.1, a_missed_token=0.001)
    answer(engine, oracle_text(0, 200) + oracle_text(0, 40), "auto", max_tokens=250)
    generated = np.cumsum([step.generated_tokens for step in engine.steps])
    in_the_copy = [step for step, total in zip(engine.steps, generated, strict=True) if total < 160]
    assert sum(step.accepted["context"] for step in in_the_copy) > 90
    assert not any(step.drafter_passes for step in in_the_copy)
    assert sum(step.accepted["drafter"] for step in engine.steps) > 60


def test_a_long_prompt_is_caught_up_with_only_for_an_answer_that_is_long_enough(start):
    engine, prompt = start(KINDS[0], "tokens"), oracle_text(0, 250)
    set_costs(engine, a_pass=0.02, a_missed_token=0.04)
    answer(engine, prompt, "drafter", max_tokens=12)
    assert not passes(engine)
    assert answer(engine, prompt, "drafter", max_tokens=150).summary.accepted_drafter_tokens > 80


@pytest.mark.parametrize("sure_of_itself", [False, True])
def test_a_useless_drafter_is_soon_left_nearly_idle(start, monkeypatch, sure_of_itself):
    engine, random = start(KINDS[0], a_pass=0.15), np.random.default_rng(0)
    logprobs = np.log([0.9, *[0.01] * 7] if sure_of_itself else [1e-4] * 8)

    def guess(batch, rare_tokens=None):
        rows = len(batch.outputs)
        return Ranking(random.integers(3, 250, (rows, 8)), np.tile(logprobs, (rows, 1)))

    monkeypatch.setattr(engine.runner.drafter, "run", guess)
    for seed in range(3):
        engine.steps.clear()
        answer(engine, PROMPT, "auto", temperature=2, seed=seed, max_tokens=400)
    assert 0.15 * passes(engine) < 0.03 * len(engine.steps)


@pytest.mark.parametrize("fault", ["nan", "tokens", "raises"])
def test_a_broken_drafter_changes_no_answer_and_fails_no_request(start, monkeypatch, fault):
    engine = start(KINDS[0])
    always_runs(engine, monkeypatch)

    def broken(batch, rare_tokens=None):
        if fault == "raises":
            raise RuntimeError("out of memory")
        shape = len(batch.outputs), 8
        return Ranking(
            np.full(shape, 2**30 if fault == "tokens" else 5), np.full(shape, np.nan if fault == "nan" else -3)
        )

    monkeypatch.setattr(engine.runner.drafter, "run", broken)
    result = answer(engine, PROMPT, "auto", logit_bias=NARROW)
    assert result.ids == answer(engine, PROMPT, "off", logit_bias=NARROW).ids and result.summary.accepted_tokens
    assert np.isfinite(engine.speculator.weights).all() and engine.drafting.rounds.failed == (fault == "raises")


def test_the_drafter_alone_needs_a_drafter_and_the_options_must_agree(engine, start_engine, tiny):
    with pytest.raises(RequestError, match="No trained drafter"):
        answer(engine, PROMPT, "drafter")
    with pytest.raises(LoadError, match="needs a trained drafter"):
        start_engine(speculation="drafter")
    with pytest.raises(LoadError, match="contradict"):
        start_engine(draft_model=tiny(), use_drafter=False)


def test_a_real_drafter_in_six_bits_with_a_shortlist_guesses_its_own_model_well(start_engine):
    engine = start_engine(Path(SMOL), draft_model=SMOL, max_model_len=256)
    set_costs(engine, a_pass=0.05)
    prompt = engine.render([{"role": "user", "content": "Why is the sky blue?"}])
    result = answer(engine, prompt, "drafter", max_tokens=32)
    assert result.ids == answer(engine, prompt, "off", max_tokens=32).ids and result.summary.decode_steps <= 10


def test_catching_up_goes_past_slots_that_an_earlier_request_has_written(start, monkeypatch):
    engine = start("EAGLE-3", "tokens", prefix_cache=False)
    monkeypatch.setattr(engine.runner.drafter, "max_nodes", 64)
    proposer, prompt = engine.speculator.proposer(TrainedProposer), oracle_text(0, 300)
    first = answer(engine, prompt, "auto")
    # The same slots come back, with only the first ones' stamps overwritten.
    written = np.flatnonzero(proposer._stamps)
    proposer._stamps[written[:20]] = 0
    free = engine.kv_manager.pool._free
    free[:] = np.arange(len(free))[::-1]
    again = answer(engine, prompt, "auto")
    assert again.ids == first.ids and again.summary.decode_steps <= first.summary.decode_steps
    assert not engine.drafting.rounds.failed


def test_a_head_that_was_only_found_never_stops_a_start_that_works_without_it(start_engine, pair, monkeypatch, caplog):
    target = pair("MTP")[0]
    assert start_engine(target).status().drafter_kind == "MTP"
    plain = start_engine(target, speculation="off")
    assert plain.status().drafter is None

    spec = plain.runner.pool_size.kv_cache_spec
    just_enough = (500 * spec.slot_bytes + spec.state_bytes + 1) / 2**30
    tight = start_engine(target, max_model_len=500, kv_cache_gib=just_enough).status()
    assert (tight.drafter, tight.max_model_len) == (None, 500) and "Raise --kv-cache-gib to use it" in caplog.text

    monkeypatch.setattr("lookup.spec_decode.proposers.trained.measure_drafter", lambda *arguments: 1 / 0)
    engine = start_engine(target)
    assert engine.status().drafter is None and answer(engine, PROMPT, "auto").ids == answer(plain, PROMPT).ids


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_works_up_to_the_end_of_a_tiny_context(start, monkeypatch, kind):
    engine = start(kind, max_model_len=6, max_num_seqs=1)
    always_runs(engine, monkeypatch)
    assert answer(engine, [7], "auto").ids == answer(engine, [7], "off").ids
    assert passes(engine) and not engine.drafting.rounds.failed
