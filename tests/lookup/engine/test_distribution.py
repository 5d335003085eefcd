"""Sampling through drafts keeps the model's distribution."""

import itertools

import numpy as np
import pytest

from lookup.engine import loop
from tests.support.answers import Pending, params
from tests.support.models import reference_logits, reference_model
from tests.support.statistics import SIGNIFICANCE, p_value

ALPHABET, LENGTH, TEMPERATURE = [10, 11, 12], 4, 1.5
PROMPT = [10, 11, 12, 10, 10, 12, 11, 11, 10, 12, 12, 11]  # every token has a continuation to draft


@pytest.fixture(scope="module")
def true_distribution(tiny):
    """The probability of every possible answer, from transformers."""
    reference = reference_model(tiny())
    probabilities = np.empty((len(ALPHABET),) * LENGTH)
    for choice in itertools.product(range(len(ALPHABET)), repeat=LENGTH):
        logits = reference_logits(reference, PROMPT + [ALPHABET[i] for i in choice])[-LENGTH - 1 : -1, ALPHABET]
        probabilities[choice] = (logits / TEMPERATURE).softmax(-1)[range(LENGTH), choice].prod()
    return probabilities


def sample_answers(engine, mode="classic"):
    counts = np.zeros((len(ALPHABET),) * LENGTH)
    summaries = []
    only = dict.fromkeys(ALPHABET, 100)
    for seed in range(30):
        request = params(mode, n=100, max_tokens=LENGTH, temperature=TEMPERATURE, seed=seed, logit_bias=only)
        for result in Pending(engine, PROMPT, request).choices():
            counts[tuple(ALPHABET.index(token) for token in result.ids)] += 1
            summaries.append(result.summary)
    assert 300 < sum(s.accepted_tokens for s in summaries) < sum(s.draft_tokens for s in summaries)
    return counts


@pytest.mark.parametrize("mode", ["classic", "auto"])
def test_answers_sampled_through_drafts_have_the_models_distribution(start_engine, true_distribution, mode):
    assert p_value(sample_answers(start_engine(max_num_seqs=32), mode), true_distribution) > SIGNIFICANCE


def test_the_same_test_catches_a_verifier_biased_towards_drafts(start_engine, true_distribution, monkeypatch):
    honest = loop.verify
    calls = itertools.count()

    def lenient(scheduled):
        for index, root_row in enumerate(scheduled.inputs.root_row):
            if len(draft := scheduled.draft(index)) and next(calls) % 6 == 0:
                scheduled.output.tokens[root_row] = draft.tokens[0]
        honest(scheduled)

    monkeypatch.setattr(loop, "verify", lenient)
    assert p_value(sample_answers(start_engine(max_num_seqs=32)), true_distribution) < SIGNIFICANCE
