import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lookup import LoadError
from lookup.offline.tokenizer import open_tokenizer
from lookup.progress import silent
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.ngram.corpus import open_corpus, write_corpus
from lookup.spec_decode.ngram.files import Vocabulary
from lookup.spec_decode.ngram.history import History, HistoryFile
from lookup.spec_decode.ngram.index import SEPARATOR, TOKENS, extend, tokens_of
from lookup.spec_decode.speculator import DraftState, tenant_id

OURS, FOREIGN = Vocabulary("aaaa", "our/model"), Vocabulary("bbbb", "their/model")
TEXT = np.arange(100, 140, dtype=np.int32)
DATA = Path(__file__).parents[2] / "data"


def write_history(path, vocabulary):
    history = History(1024)
    file = HistoryFile(history, path, vocabulary)
    file.start()
    history.add(tenant_id("salt"), TEXT)
    file.close()


def read_history(path, vocabulary):
    HistoryFile(history := History(1024), path, vocabulary)
    return history


WRITE = {"history": write_history, "corpus": lambda path, vocabulary: write_corpus(path, vocabulary, [TEXT])}
READ = {"history": read_history, "corpus": open_corpus}
HARMS = {
    "truncated": (lambda data: data[:-5], "truncated or damaged"),
    "cut in the header": (lambda data: data[:30], "truncated or damaged"),
    "empty": (lambda data: b"", "truncated or damaged"),
    "extended": (lambda data: data + b"1234", "truncated or damaged"),
    "foreign": (lambda data: b"my notes\n", "is not a"),
    "newer": (lambda data: data.replace(b'"version": 1', b'"version": 9'), "version 9. Upgrade"),
    "other tokenizer": (lambda data: data.replace(b"aaaa", b"cccc"), "made with the tokenizer of"),
}


def leftovers(path):
    return [file for file in path.parent.iterdir() if file != path and file.suffix != ".lock"]


def drafted(speculator):
    proposal = DraftState(speculator, TEXT[:9], salt="salt").propose(5, 5, 1e-4, branches=False)
    return proposal.first(len(proposal.probabilities)).tokens.tolist()


@pytest.mark.parametrize("kind", WRITE)
@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_file_is_refused_by_name_and_never_overwritten(tmp_path, kind, harm):
    path, (change, message) = tmp_path / "precious", HARMS[harm]
    WRITE[kind](path, OURS)
    path.write_bytes(before := change(path.read_bytes()))
    for use in (READ[kind], WRITE[kind]):
        with pytest.raises(LoadError, match=f"precious.*{message}"):
            use(path, OURS)
    assert path.read_bytes() == before and leftovers(path) == []


def test_one_kind_is_not_taken_for_the_other(tmp_path):
    write_history(tmp_path / "file", FOREIGN)
    with pytest.raises(LoadError, match="is not a corpus file"):
        open_corpus(tmp_path / "file")


def test_a_flipped_bit_in_a_history_is_noticed(tmp_path):
    write_history(path := tmp_path / "history", OURS)
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)
    with pytest.raises(LoadError, match="damaged"):
        read_history(path, OURS)


def test_noise_inside_a_corpus_yields_only_valid_tokens(tmp_path):
    write_corpus(tmp_path / "corpus", OURS, [TEXT])
    index, rng = open_corpus(tmp_path / "corpus").index.copy(), np.random.default_rng(0)
    for _ in range(200):
        noisy = index.copy()
        places = rng.integers(TOKENS, len(index), 60)
        noisy[places] = rng.choice([-(2**31), -3, 0, 7, 39, 41, 5000, 2**31 - 1], 60)
        assert all(0 <= token < 200 for token in drafted(default_speculator(200, None, noisy)))


def test_a_kill_during_a_save_leaves_the_last_good_file(tmp_path):
    write_history(path := tmp_path / "history", OURS)
    before = path.read_bytes()
    program = f"""
import os, signal, pathlib, numpy
from lookup.spec_decode.ngram.files import Vocabulary
from lookup.spec_decode.ngram.history import History, HistoryFile
file = HistoryFile(history := History(), pathlib.Path({str(path)!r}), {OURS!r})
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
file.start()
history.add(1, numpy.arange(5000))
file.close()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert path.read_bytes() == before
    assert drafted(default_speculator(200, read_history(path, OURS))) == TEXT[9:14].tolist()
    assert leftovers(path) == []


def test_two_servers_on_one_file_keep_each_others_answers(tmp_path):
    histories = History(1024), History(1024)
    files = [HistoryFile(history, tmp_path / "history", OURS) for history in histories]
    for number, (history, file) in enumerate(zip(histories, files, strict=True)):
        file.start()
        history.add(number, TEXT + number)
    for file in files:
        file.close()
    kept = tokens_of(read_history(tmp_path / "history", OURS).index)
    assert kept.tolist() == [*TEXT, SEPARATOR, *TEXT + 1, SEPARATOR]


def test_a_full_history_indexes_only_the_new_answer_and_drafts_from_it(monkeypatch):
    history, indexed = History(1024), []
    monkeypatch.setattr(
        "lookup.spec_decode.ngram.history.extend", lambda *all: indexed.append(len(all[1])) or extend(*all)
    )
    for text in [*np.random.default_rng(0).integers(100, size=(99, len(TEXT))), TEXT]:
        history.add(tenant_id("salt"), text)
    assert indexed == [len(TEXT) + 1] * 100 and drafted(default_speculator(200, history)) == TEXT[9:14].tolist()


def test_files_of_format_1_still_open_and_draft(tiny, tmp_path):
    """These files must never be made again: they stand for what users have stored."""
    _, vocabulary = open_tokenizer(str(tiny()), silent)
    corpus = open_corpus(DATA / "format-1.corpus", vocabulary)
    history = read_history(Path(shutil.copy(DATA / "format-1.history", tmp_path)), vocabulary)
    assert (
        drafted(default_speculator(259, None, corpus.index))
        == drafted(default_speculator(259, history))
        == TEXT[9:14].tolist()
    )
    stored = np.frombuffer((DATA / "format-1.history").read_bytes()[-4 * (len(TEXT) + 1) :], "<i4").tolist()
    assert tokens_of(history.index).tolist() == tokens_of(corpus.index).tolist() == stored == [*TEXT, SEPARATOR]
