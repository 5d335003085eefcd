"""`auto` through the engine: each source, isolation, and the files."""

import shutil

import numpy as np
import pytest

from lookup import LoadError, RequestError
from lookup.engine import worker
from lookup.engine.params import MAX_PREDICTION_LENGTH
from lookup.host import cache_folder
from lookup.offline.build import build_corpus
from lookup.progress import silent
from lookup.spec_decode.ngram import history
from lookup.spec_decode.proposers import bigram_table
from lookup.spec_decode.proposers.bigram_table import LEAD_IN
from lookup.spec_decode.proposers.recycling import RecyclingProposer
from tests.support.answers import answer
from tests.support.models import reference_logits, reference_model
from tests.support.servers import wait_until

PROMPT = [20, 30, 40]


def ask(engine, mode="auto", **fields):
    """Sixty random letters, which nothing in the prompt foretells."""
    letters = dict.fromkeys(engine.encode("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"), 100)
    return answer(engine, PROMPT, mode, logit_bias=letters, temperature=2, seed=1, max_tokens=60, **fields)


def drafted_by(result, source):
    return sum(token.source == source for token in result.tokens)


def test_a_right_prediction_is_accepted_and_counted(start_engine):
    steps = []
    engine = start_engine(on_step=steps.append)
    plain = ask(engine, "off")
    result = ask(engine, prediction=plain.text[:30] + "##" + plain.text[31:])
    summary = result.summary
    assert result.ids == plain.ids and summary.decode_steps < 12
    assert summary.accepted_prediction_tokens == drafted_by(result, "prediction") > 40
    assert summary.accepted_prediction_tokens == sum(step.accepted["prediction"] for step in steps)
    assert (
        summary.rejected_prediction_tokens == sum(s.drafted["prediction"] - s.accepted["prediction"] for s in steps) > 0
    )


@pytest.mark.parametrize("prediction", ["", "wrong " * 9, "\ud800<|im_end|>", "x" * MAX_PREDICTION_LENGTH], ids=len)
def test_a_wrong_or_huge_prediction_never_changes_the_answer(engine, prediction):
    assert (
        ask(engine, prediction=prediction).ids
        == ask(engine, "off", prediction=prediction).ids
        == ask(engine, "off").ids
    )


def test_a_prediction_past_the_limit_is_refused(engine):
    with pytest.raises(RequestError, match=f"prediction may have at most {MAX_PREDICTION_LENGTH}"):
        ask(engine, prediction="x" * (MAX_PREDICTION_LENGTH + 1))


@pytest.mark.parametrize("use_history", [True, False])
def test_an_earlier_answer_is_drafted_only_within_its_salt(start_engine, use_history):
    engine = start_engine(use_history=use_history)
    first, other, again = (ask(engine, cache_salt=salt) for salt in "aba")
    assert first.ids == other.ids == again.ids
    assert min(first.summary.decode_steps, other.summary.decode_steps) > 40 and not drafted_by(other, "history")
    assert (drafted_by(again, "history") > 30) == use_history == (again.summary.decode_steps < 40)


def test_recycled_logits_draft_what_no_text_holds(start_engine):
    engine = start_engine(use_history=False)
    settings = {"max_tokens": 300, "temperature": 0.5, "seed": 0}
    result = answer(engine, PROMPT, "auto", **settings)
    assert result.ids == answer(engine, PROMPT, "off", **settings).ids and drafted_by(result, "recycled") > 0


def test_tokens_that_a_grammar_forces_are_drafted(engine):
    grammar = 'start: "The quick brown fox: " /[0-9]/'
    result = answer(engine, PROMPT, "auto", grammar=grammar)
    assert result.ids == answer(engine, PROMPT, "off", grammar=grammar).ids
    assert drafted_by(result, "grammar") >= 15 and result.summary.decode_steps <= 4


def test_a_corpus_is_drafted_from_under_any_salt(engine, start_engine, tiny, tmp_path):
    plain = ask(engine, "off")
    (tmp_path / "notes.txt").write_text(plain.text)
    build_corpus([tmp_path / "notes.txt"], tmp_path / "corpus", str(tiny()), silent)
    result = ask(start_engine(corpus=tmp_path / "corpus", use_history=False), cache_salt="anyone")
    assert result.ids == plain.ids and drafted_by(result, "corpus") > 30


def test_the_transformers_runner_gets_chains(start_engine):
    engine = start_engine("gpt2")
    plain = ask(engine, "off")
    result = ask(engine, prediction=plain.text[:30] + plain.text[:10] + "#" + plain.text[30:])
    assert result.ids == plain.ids and result.summary.accepted_tokens > 30


def test_history_outlives_a_restart_and_keeps_its_salts_apart(start_engine, tmp_path):
    file = tmp_path / "new folder" / "history"
    with start_engine(history=file) as engine:
        first = ask(engine, cache_salt="a secret")
    assert b"a secret" not in file.read_bytes() and file.stat().st_mode & 0o077 == 0
    engine = start_engine(history=file)
    assert not drafted_by(ask(engine), "history")
    again = ask(engine, cache_salt="a secret")
    assert again.ids == first.ids and drafted_by(again, "history") > 30


def test_history_is_saved_at_intervals(start_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "SAVE_SECONDS", 0.05)
    ask(start_engine(history=(file := tmp_path / "history")))
    wait_until(lambda: b'"answers": 1' in file.read_bytes())
    assert drafted_by(ask(start_engine(history=shutil.copy(file, tmp_path / "copy"))), "history") > 30


def test_contradictory_or_unusable_history_options_are_refused(start_engine, tmp_path):
    with pytest.raises(LoadError, match="contradict"):
        start_engine(history=tmp_path / "history", use_history=False)
    (tmp_path / "file").touch()
    with pytest.raises(LoadError, match="Can't write the history file"):
        start_engine(history=tmp_path / "file" / "history")


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_the_bigram_table_is_computed_while_idle_and_cached(start_engine, tiny, monkeypatch, tmp_path, model):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(bigram_table, "cache_folder", cache_folder)
    monkeypatch.setattr(worker, "QUIET_SECONDS", 0)
    monkeypatch.setattr(worker, "REST_SECONDS", 0)
    with start_engine(model, max_model_len=100, max_num_seqs=1) as engine:
        plain = ask(engine, "off")
        wait_until(lambda: engine.bigram_table.complete)
        assert ask(engine).ids == plain.ids  # from the prefix cache, beside the slots that were borrowed
        rows = engine.speculator.proposer(RecyclingProposer).bigrams
        expected = (
            reference_logits(reference_model(tiny(model)), [*engine.encode(LEAD_IN), 258])[-1].softmax(-1).topk(8)
        )
        assert rows[258]["tokens"].tolist() == expected.indices.tolist()
        np.testing.assert_allclose(rows[258]["shares"], expected.values, rtol=1e-3)

    monkeypatch.setattr(worker, "QUIET_SECONDS", None)
    assert np.array_equal(start_engine(model).speculator.proposer(RecyclingProposer).bigrams, rows)
    [cached] = (tmp_path / "cache").rglob("*.npy")
    for damaged in (cached.read_bytes()[:-9], cached.read_bytes().replace(b"]", b"[", 1), b"PK\3\4"):
        cached.write_bytes(damaged)
        assert not start_engine(model).bigram_table.complete
