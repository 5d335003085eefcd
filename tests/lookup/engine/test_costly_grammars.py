"""Grammars that meet llguidance's limits, or take long: the answer stays right, and other requests go on."""

import itertools
import json
import re
import threading

import llguidance
import pytest

from lookup import EngineError, EngineOptions, RequestError
from lookup.engine import constraining
from lookup.engine.engine import InternalEngine
from lookup.text import matcher
from tests.conftest import with_cheap_nodes
from tests.support.answers import MODES, Pending, answer, exact, params
from tests.support.models import SMOL

LETTERS = "start: /[a-c]{40}/"


@pytest.fixture
def llguidance_calls(monkeypatch):
    """The names of the parsers' methods that are called."""
    calls = []
    real = llguidance.LLMatcher

    class Counted:
        def __init__(self, *arguments, parser=None, **options):
            self._parser = parser or real(*arguments, **options)

        def deep_copy(self):
            return Counted(parser=self._parser.deep_copy())

        def __getattr__(self, name):
            calls.append(name)
            return getattr(self._parser, name)

    monkeypatch.setattr(llguidance, "LLMatcher", Counted)
    return calls


def test_a_run_that_outgrows_the_lexer_is_refused(engine):
    with pytest.raises(RequestError, match="too many"):
        answer(engine, [5], grammar="start: /a{260000}/")


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_a_limit_in_mid_answer_is_an_error_and_never_a_finished_answer(engine, mode):
    with pytest.raises(EngineError, match="grammar could not be followed"):
        answer(engine, [5], mode, grammar="start: /[xy]a{260000}/")


@pytest.mark.parametrize("mode", MODES)
def test_a_long_run_in_mid_answer_is_followed(engine, mode):
    assert re.fullmatch("[xy]a+", answer(engine, [5], mode, grammar="start: /[xy]a{60000}/", max_tokens=9).text)


def test_a_grammar_that_spends_the_lexer_gives_one_answer_in_every_mode():
    sentence = "It is a cat on a mat "
    fields = {"grammar": r"start: /(\w{1,30}\s?){1,300}/", "prediction": sentence * 20, "max_tokens": 24}
    with InternalEngine(SMOL, EngineOptions(device="cpu", max_model_len=512)) as engine:
        prompt = with_cheap_nodes(engine).encode((sentence * 4).strip())
        plain, drafted = (answer(engine, prompt, mode, **fields) for mode in ("off", "auto"))
    assert exact(plain) == exact(drafted) and len(plain.ids) == 24


@pytest.mark.parametrize("model", ["llama", "qwen3.5", "gemma3"])
@pytest.mark.parametrize("mode", MODES)
def test_choices_go_on_as_before_from_a_limit_at_any_point(start_engine, monkeypatch, model, mode):
    engine = start_engine(model)
    compute = matcher.compute_allowed
    prompt = engine.encode("abcabcabcaaabbbccc")
    request = params(mode, grammar=LETTERS, n=3, temperature=0.5, seed=3, logprobs=1, cache_salt="a")
    expected = [exact(choice) for choice in Pending(engine, prompt, request).choices()]
    for failing in (2, 9, 30, 55):

        def limited(parser, calls=itertools.count(), failing=failing):  # noqa: B008
            if next(calls) == failing:
                raise matcher.LimitError("too many")
            return compute(parser)

        monkeypatch.setattr(matcher, "compute_allowed", limited)
        assert [exact(choice) for choice in Pending(engine, prompt, request).choices()] == expected
    engine.kv_manager.audit()


@pytest.mark.parametrize("mode", MODES)
def test_masks_beyond_a_steps_budget_change_no_answer(engine, monkeypatch, mode):
    expected = exact(answer(engine, [5], grammar=LETTERS))
    monkeypatch.setattr(constraining, "MASK_SECONDS", -1)
    monkeypatch.setattr(constraining, "DRAFT_MASK_SECONDS", -1)
    assert exact(answer(engine, [5], mode, grammar=LETTERS)) == expected


@pytest.mark.parametrize("mode", MODES)
def test_a_long_constant_is_tokenized_once_for_all_choices_and_drafts(engine, llguidance_calls, mode):
    text = "lorem ipsum " * 5000
    request = params(mode, grammar=f"start: %json {json.dumps({'const': text})}", n=32, max_tokens=12)
    choices = Pending(engine, [5], request).choices()
    assert all(f'"{text}'.startswith(choice.text) and len(choice.ids) == 12 for choice in choices)
    assert llguidance_calls.count("compute_bitmask") == llguidance_calls.count("compute_ff_tokens") == 1
    assert mode != "auto" or choices[0].summary.accepted_tokens > 5


def test_a_slow_mask_delays_no_other_request(engine, monkeypatch):
    expected = answer(engine, [5], grammar=LETTERS)
    compute = matcher.compute_allowed
    reached = threading.Event()
    released = threading.Event()

    def slow(parser):
        if threading.current_thread().name != "lookup-engine":
            reached.set()
            assert released.wait(60)
        return compute(parser)

    monkeypatch.setattr(matcher, "COSTLY_SECONDS", -1)
    monkeypatch.setattr(matcher, "compute_allowed", slow)
    held = Pending(engine, [5], params("auto", grammar=LETTERS))
    assert reached.wait(60) and len(answer(engine, [6], "auto").ids) == 40
    released.set()
    assert held.choices()[0].ids == expected.ids


def test_a_cheap_mask_beyond_the_budget_does_not_wait_for_a_costly_one(engine, monkeypatch):
    expected, compute = answer(engine, [5], grammar=LETTERS), matcher.compute_allowed
    reached, released = threading.Event(), threading.Event()

    def blocked(self):
        reached.set()
        assert released.wait(60)
        return compute

    costly = engine.grammars.compile("start: /[x-z]{40}/")
    costly.grammar.costly = True
    monkeypatch.setattr(costly.grammar, "parser", type("Parser", (), {"deep_copy": blocked})())
    with monkeypatch.context() as patch:
        patch.setattr(engine.grammars, "compile", lambda source: costly)
        held = Pending(engine, [5], params(grammar="any"))
    monkeypatch.setattr(constraining, "MASK_SECONDS", -1)
    monkeypatch.setattr(matcher, "COSTLY_SECONDS", 60)
    assert reached.wait(60) and answer(engine, [5], grammar=LETTERS).ids == expected.ids
    engine.cancel(held.id)
    released.set()


def test_a_thread_that_cannot_start_fails_only_the_request_that_needs_it(start_engine, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    engine = start_engine()
    monkeypatch.setattr(constraining, "MASK_SECONDS", -1)
    monkeypatch.setattr(constraining, "start_deep_thread", refuse)
    with pytest.raises(EngineError, match="can't start new thread"):
        answer(engine, [5], grammar=LETTERS)
    assert len(answer(engine, [5]).ids) == 40


def test_a_costly_grammar_does_not_have_a_recurrent_model_preempted_at_each_forced_run(start_engine, monkeypatch):
    steps = []
    engine = start_engine("qwen3.5", on_step=steps.append)
    grammar = 'start: (/[a-c]{2}/ "a forced run") {4}'
    expected = answer(engine, [5], grammar=grammar, max_tokens=50)
    monkeypatch.setattr(matcher, "COSTLY_SECONDS", -1)
    assert answer(engine, [5], "auto", grammar=grammar, max_tokens=50).ids == expected.ids
    assert sum(step.preemptions for step in steps) <= 1
