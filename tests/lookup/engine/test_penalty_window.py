"""`repeat_last_n`, against llama.cpp's rule applied to transformers' logits."""

import pytest
import torch

from tests.support.answers import MODES, Pending, answer, params
from tests.support.models import VOCAB_SIZE, reference_logits, reference_model

FEW = dict.fromkeys(range(10, 18), 9)
PROMPT = [10, 11, 12, 13, 14, 15, 16, 17] * 2 + [10, 10, 11]
PENALTIES = {"repetition_penalty": 1.4, "frequency_penalty": 0.6, "presence_penalty": 0.9}


@pytest.fixture(scope="module")
def reference(tiny):
    return reference_model(tiny())


def check_window(reference, ids, window):
    tokens = PROMPT + ids
    logits = reference_logits(reference, tokens)
    for position in range(len(PROMPT), len(tokens)):
        start = 0 if window == -1 else max(position - window, 0)
        counts = torch.tensor(tokens[start:position]).bincount(minlength=VOCAB_SIZE)
        raw = logits[position - 1]
        scores = torch.where(counts > 0, torch.where(raw > 0, raw / 1.4, raw * 1.4) - 0.6 * counts - 0.9, raw)
        scores[list(FEW)] += 9
        assert scores[tokens[position]] > scores.max() - 1e-3, position


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("window", [1, 2, 7, 30, 2**70, -1])
def test_all_three_penalties_count_the_last_tokens_of_prompt_and_answer(engine, reference, mode, window):
    settings = {"logit_bias": FEW, "repeat_last_n": window, "max_tokens": 60, **PENALTIES}
    prediction = answer(engine, PROMPT, **settings).text
    choices = Pending(engine, PROMPT, params(mode, n=2, prediction=prediction, **settings)).choices()
    assert choices[0].ids == choices[1].ids
    assert mode != "auto" or choices[0].summary.accepted_tokens > 0
    check_window(reference, choices[0].ids, window)


def test_the_transformers_runner_has_the_same_window(start_engine, reference):
    engine = start_engine(runner="transformers", dtype="float32")
    for mode in MODES:
        result = answer(engine, PROMPT, mode, logit_bias=FEW, repeat_last_n=2, **PENALTIES)
        assert mode == "off" or result.summary.accepted_tokens > 0
        check_window(reference, result.ids, 2)


def test_a_window_of_zero_is_no_penalty(engine):
    plain = answer(engine, PROMPT, logit_bias=FEW).ids
    assert answer(engine, PROMPT, logit_bias=FEW, repeat_last_n=0, **PENALTIES).ids == plain
    assert answer(engine, PROMPT, logit_bias=FEW, repeat_last_n=-1, **PENALTIES).ids != plain


def test_a_default_window_applies_to_all_but_a_requests_repetition_penalty(engine, start_engine, reference):
    windowed = start_engine(sampling_defaults={**PENALTIES, "repeat_last_n": 3})
    by_default = answer(windowed, PROMPT, logit_bias=FEW).ids
    check_window(reference, by_default, 3)
    unbounded = answer(engine, PROMPT, logit_bias=FEW, **PENALTIES).ids
    assert answer(windowed, PROMPT, logit_bias=FEW, repetition_penalty=1.4).ids == unbounded != by_default
    assert answer(windowed, PROMPT, logit_bias=FEW, repeat_penalty=1.4).ids == by_default
    check_window(reference, answer(windowed, PROMPT, logit_bias=FEW, repetition_penalty=1.4, repeat_last_n=9).ids, 9)


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_repeat_penalty_has_a_window_of_64_if_nothing_sets_one(engine, mode):
    settings = {"logit_bias": {10: 100, 11: 90}, "repeat_penalty": 5, "frequency_penalty": 2, "max_tokens": 1}
    firsts = [answer(engine, [10] * 9 + [5] * gap, mode, **settings).ids for gap in (55, 64)]
    assert firsts == [[11], [10]]
