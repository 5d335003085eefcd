"""The default model's files, as commits 67d7377 and 829fce0 both wrote them, byte for byte. Never make them again."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest

from lookup.offline.build import build_corpus
from lookup.offline.tokenizer import open_tokenizer
from lookup.progress import silent
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.ngram.corpus import merge_corpora, open_corpus
from lookup.spec_decode.ngram.history import History, HistoryFile
from lookup.spec_decode.ngram.index import SEPARATOR, tokens_of
from lookup.spec_decode.speculator import DraftState
from tests.support.models import SMOL

DATA = Path(__file__).parents[2] / "data"
TEXTS = [
    "The harbour closes at dusk, and the ferry waits for the morning tide.\n\n1. Moor\n2. Pay",
    "Every lighthouse on this coast has its own rhythm, so a pilot can name it in the dark.",
]
SALTS = [":", hashlib.sha256(b"key").hexdigest() + ":team"]  # a server's, without a key and with one


@pytest.fixture(scope="module")
def smol():
    return open_tokenizer(SMOL, silent)


def documents(tokenizer, index):
    tokens = tokens_of(index)
    return [
        tokenizer.decode(ids[:-1].tolist()) for ids in np.split(tokens, np.flatnonzero(tokens == SEPARATOR) + 1)[:-1]
    ]


def continues(tokenizer, speculator, text, salt):
    ids = tokenizer.encode(text)
    proposal = DraftState(speculator, np.array(ids[:8], np.int32), salt=salt).propose(4, 4, 1e-4, branches=False)
    return proposal.first(len(proposal.probabilities)).tokens.tolist() == ids[8:12]


def test_a_corpus_opens_whole_drafts_and_merges_with_a_new_one(smol, tmp_path):
    tokenizer, vocabulary = smol
    index = open_corpus(DATA / "smollm2.corpus", vocabulary).index
    assert documents(tokenizer, index) == TEXTS
    assert all(continues(tokenizer, default_speculator(tokenizer.size, None, index), text, "any") for text in TEXTS)

    (tmp_path / "new.txt").write_text("Gulls")
    build_corpus([tmp_path / "new.txt"], tmp_path / "new.corpus", SMOL, silent)
    merge_corpora(tmp_path / "all.corpus", [DATA / "smollm2.corpus", tmp_path / "new.corpus"])
    assert documents(tokenizer, open_corpus(tmp_path / "all.corpus", vocabulary).index) == [*TEXTS, "Gulls"]


def test_a_history_opens_whole_and_each_answer_stays_its_tenants(smol, tmp_path):
    tokenizer, vocabulary = smol
    path = Path(shutil.copy(DATA / "smollm2.history", tmp_path))
    HistoryFile(history := History(1024), path, vocabulary)
    assert documents(tokenizer, history.index) == TEXTS
    speculator = default_speculator(tokenizer.size, history)
    drafts = [[continues(tokenizer, speculator, text, salt) for text in TEXTS] for salt in SALTS]
    assert drafts == [[True, False], [False, True]]
    assert path.read_bytes() == (DATA / "smollm2.history").read_bytes()  # Opening saved it again.
