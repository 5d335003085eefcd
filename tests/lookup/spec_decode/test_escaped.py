"""Drafts for a text that the answer repeats inside a JSON string."""

import inspect
import itertools
import json
import shlex

import numpy as np
import pytest

from benchmarks.escaped_edits import MODULES, recordings, short_recordings
from lookup.offline.replay import Auto, Recording, modelled_costs, read_recordings, replay
from lookup.offline.tokenizer import open_tokenizer
from lookup.progress import silent
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import index_of
from lookup.spec_decode.speculator import DraftState
from tests.support.models import SMOL

CODE = inspect.getsource(shlex)
FUNCTION = inspect.getsource(shlex.shlex.get_token).lstrip()


@pytest.fixture(scope="module")
def tokenizer():
    return open_tokenizer(SMOL, silent)[0]


class Counting:
    """A codec that notes what it is asked."""

    def __init__(self, tokenizer):
        self._tokenizer, self.tokens_with = tokenizer, tokenizer.tokens_with
        self.decoded, self.encoded = 0, 0

    def decode(self, token_ids):
        self.decoded += len(token_ids)
        return self._tokenizer.decode(token_ids)

    def encode_fragment(self, text):
        self.encoded += len(text)
        return self._tokenizer.encode_fragment(text)


def scores(tokenizer, records, codec):
    costs = modelled_costs("gpu")
    return replay(Auto(default_speculator(tokenizer.size, None, None, codec), costs), records, costs)


def test_an_edit_in_an_argument_is_drafted_nearly_as_well_as_in_plain_text(tokenizer, tmp_path):
    lines = itertools.chain(recordings("plain"), recordings("argument"))
    (path := tmp_path / "edits.jsonl").write_text("\n".join(map(json.dumps, lines)))
    records = read_recordings(path, tokenizer)
    plain, argument = (each.tokens / each.steps for each in scores(tokenizer, records, tokenizer).values())
    unaided = scores(tokenizer, records[-10:], None)["argument"]
    assert argument > 0.8 * plain and argument > 2 * unaided.tokens / unaided.steps


@pytest.mark.parametrize("modules", [MODULES, ("calendar", "difflib", "heapq", "gettext", "textwrap", "pprint")])
def test_a_short_edit_in_an_argument_reaches_three_quarters_of_the_plain_one(tokenizer, tmp_path, modules):
    lines = itertools.chain(short_recordings("plain", modules), short_recordings("argument", modules))
    (path := tmp_path / "edits.jsonl").write_text("\n".join(map(json.dumps, lines)))
    records = read_recordings(path, tokenizer)
    plain, argument = (each.tokens / each.steps for each in scores(tokenizer, records, tokenizer).values())
    assert len(records) > 40 and argument > 0.75 * plain


def after_first_backslash(tokenizer):
    """A state whose answer has written FUNCTION's first line and a backslash, and the tokens of the escaped rest."""
    escaped = np.array(tokenizer.encode_fragment(json.dumps(FUNCTION)), np.int32)
    written = next(end for end in range(len(escaped)) if tokenizer.decode(escaped[:end]).endswith("\\"))
    speculator = default_speculator(tokenizer.size, None, None, tokenizer)
    state = DraftState(speculator, np.array(tokenizer.encode_fragment(FUNCTION), np.int32))
    state.accept(escaped[:written])
    return state, escaped[written:]


def test_the_first_backslash_is_enough_and_no_node_goes_to_the_plain_spelling(tokenizer):
    state, rest = after_first_backslash(tokenizer)
    tokens = state.propose(40, 40, 1e-4, branches=False).first(40).tokens
    assert tokens.tolist() == rest[:40].tolist()
    assert "\n" not in tokenizer.decode(state.propose(64, 64, 1e-4).first(64).tokens)


@pytest.mark.parametrize("escaped_tokens", [0, 50])
def test_the_plain_spelling_is_drafted_again_when_the_answer_returns_to_it(tokenizer, escaped_tokens):
    state, rest = after_first_backslash(tokenizer)
    plain = np.array(tokenizer.encode_fragment(FUNCTION), np.int32)
    state.accept(rest[:escaped_tokens])
    state.accept(plain[:20])
    assert state.propose(40, 40, 1e-4, branches=False).first(40).tokens.tolist() == plain[20:60].tolist()


@pytest.mark.parametrize("source", [Source.CONTEXT, Source.PREDICTION])
def test_only_the_stretch_that_is_repeated_is_escaped_and_its_source_is_credited(tokenizer, source):
    def ids(text):
        return np.array(tokenizer.encode_fragment(text), np.int32)

    codec, escaped = Counting(tokenizer), ids(json.dumps(CODE[6000:7000]))
    speculator = default_speculator(tokenizer.size, None, None, codec)
    predicted = source == Source.PREDICTION
    drafter = DraftState(
        speculator, ids("Go." if predicted else CODE), prediction=index_of(ids(CODE)) if predicted else None
    )
    for step in np.split(escaped[:60], [40, 50]):  # The first is long enough to have one place in the code.
        drafter.accept(step)
        draft = drafter.propose(40, 40, 1e-4, branches=False).first(40)
    assert draft.tokens.tolist() == escaped[60:100].tolist() and set(draft.sources) == {source}
    assert 0 < codec.encoded < len(CODE) / 2


@pytest.mark.parametrize(
    ("answer", "looks"), [(CODE[:400], False), (CODE[:3000], True), ('print("Something new.\\n")\n' * 3, True)]
)
def test_other_answers_get_the_same_drafts_and_nothing_is_escaped_for_them(tokenizer, answer, looks):
    codec, records = Counting(tokenizer), [Recording("all", *map(tokenizer.encode_fragment, (CODE, answer)))]
    assert scores(tokenizer, records, codec) == scores(tokenizer, records, None)
    assert codec.encoded == 0 and bool(codec.decoded) == looks
