"""A new kind of proposer needs one file, and no change to the tree, the calibration or the budget."""

import numpy as np
import pytest

from lookup.jit import array_at
from lookup.spec_decode.calibration import add_candidate, add_evidence
from lookup.spec_decode.ngram.index import LENGTH
from lookup.spec_decode.proposer import Proposer, ProposerState, query_at
from tests.support.answers import answer

PROMPT = [20, 30, 40]
LENGTH_OF_ANSWER = 200
SCRIPT_LENGTH = len(PROMPT) + LENGTH_OF_ANSWER


class Scripted(Proposer):
    """Guesses by position alone, from a list of tokens."""

    source = "script"
    priors = (5.0,)
    max_candidates = 1

    def __init__(self, tokens):
        self.tokens = np.array(tokens, np.int32)

    @staticmethod
    def propose(state_address, query_address):
        query = query_at(query_address)
        tokens = array_at(state_address, SCRIPT_LENGTH, np.int32)
        candidate = add_candidate(query.candidates, tokens[query.context[LENGTH] + query.depth], query.source, 99.0)
        add_evidence(query.candidates, candidate, 0, 1.0)

    def open(self, sequence):
        state = ProposerState()
        state.address = self.tokens.ctypes.data
        return state


@pytest.fixture
def ask(start_engine):
    def ask_new_engine(mode, script=None):
        steps = []
        engine = start_engine(on_step=steps.append)
        if script:
            speculator = engine.speculator
            speculator.set_proposers([*speculator.proposers, Scripted(PROMPT + script)])
        return answer(engine, PROMPT, mode, temperature=2, seed=1, max_tokens=LENGTH_OF_ANSWER), steps

    return ask_new_engine


def test_its_tokens_are_accepted_and_credited_to_it(ask):
    plain, _ = ask("off")
    result, steps = ask("auto", plain.ids)
    credited = sum(token.source == "script" for token in result.tokens)
    assert result.ids == plain.ids
    assert credited == sum(step.accepted["script"] for step in steps) > 0.7 * LENGTH_OF_ANSWER
    assert result.summary.decode_steps < ask("auto")[0].summary.decode_steps / 3


def test_wrong_guesses_change_no_answer_and_are_drafted_less_and_less(ask):
    plain, _ = ask("off")
    result, steps = ask("auto", [token ^ 1 if token < 258 else 3 for token in plain.ids])
    drafted = [step.drafted["script"] for step in steps]
    assert result.ids == plain.ids
    assert sum(drafted[:20]) > sum(drafted[-40:-20])
