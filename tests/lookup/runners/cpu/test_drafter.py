import dataclasses
import logging
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lookup import EngineOptions, LoadError
from lookup.engine.builder import open_model
from lookup.errors import UnsupportedError
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.spec import Drafter
from lookup.models.matrix import Matrix
from lookup.progress import silent
from lookup.runners import memory
from lookup.runners.cpu import builder, shortlist
from lookup.runners.drafter import TOP
from lookup.runners.select import load_runner
from tests.support.batches import open_runner
from tests.support.drafter_steps import check_ranking, drive
from tests.support.models import VOCAB_SIZE, reference_logits, reference_model, save_tiny_model

CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def load(folder, describe, named=True, runner="cpu", **options):
    """`describe` makes the drafter from the target's model."""
    options = EngineOptions(runner=runner, device="cpu", max_num_seqs=8, **options)
    files = SimpleNamespace(name="small", named=named, describe=describe)
    return load_runner(runner, *open_model(str(folder), options, silent), silent, files)


def draft_model(folder, **changes):
    """`changes` are functions from the model to its new fields."""
    model = Checkpoint("small", folder).describe()
    model = dataclasses.replace(model, **{name: change(model) for name, change in changes.items()})
    return lambda target: Drafter("small", "draft model", model)


def itself(target):
    return Drafter("small", "draft model", dataclasses.replace(target, layers=()))


@pytest.mark.parametrize(("target", "small"), [("llama", "qwen2"), ("qwen3.5", "llama3")])
def test_a_draft_model_matches_transformers_and_changes_no_bit_of_its_target(tiny, target, small):
    runner = load(tiny(target), draft_model(tiny(small)))
    trace = drive(runner)
    reference = reference_model(tiny(small))
    assert len(trace.guesses) == 20
    for guess in trace.guesses:
        torch.testing.assert_close(guess.logits, reference_logits(reference, guess.known + guess.path)[-1], **CLOSE)
        check_ranking(guess, runner)
    assert torch.equal(trace.target_logits, drive(open_runner(tiny(target), "cpu")).target_logits)


def test_a_draft_models_padding_is_never_reported(tiny):
    def longer(model):
        rows = model.head.floats()
        return Matrix.of(torch.cat([rows, 3 * rows[:40]]).bfloat16())

    runner = load(tiny(), draft_model(tiny("qwen2"), head=longer))
    guesses = drive(runner).guesses
    assert any(guess.logits.argmax() >= VOCAB_SIZE for guess in guesses)
    for guess in guesses:
        check_ranking(guess, runner)


@pytest.fixture
def short_lists(monkeypatch):
    monkeypatch.setattr(shortlist, "FREQUENT_ROWS", 64)
    monkeypatch.setattr(shortlist, "SPECIAL_ROWS", 9)
    monkeypatch.setattr(shortlist, "LEAST_HEAD_SHARE", 0)


def check_shortlisted(guesses, exact_guesses, listed, rare):
    """The rankings are those of the full head among the listed and the rare tokens, though the logits are rough."""
    ranked = torch.tensor(sorted({*listed, *rare}))
    for guess, exact in zip(guesses, exact_guesses, strict=True):
        assert (guess.logits - exact.logits[listed]).norm() < 0.15 * exact.logits[listed].norm()
        assert guess.tokens[:4].tolist() == ranked[exact.logits[ranked].topk(4).indices].tolist()
        assert len(set(guess.tokens)) == TOP
        normalizers = exact.logits[guess.tokens] - torch.tensor(guess.logprobs)
        torch.testing.assert_close(normalizers, normalizers[:1].expand(TOP), **CLOSE)
        assert abs(normalizers[0] - exact.logits[ranked].logsumexp(0)) < 0.1
    assert {token for guess in guesses for token in guess.tokens} - set(listed)


def test_a_shortlist_and_rare_tokens_are_ranked_as_the_full_head_ranks_them(tiny, tmp_path, request):
    small = save_tiny_model(tmp_path, "llama", settings={"hidden_size": 96})
    describe = draft_model(small, logit_scale=lambda _: 1.5, logit_cap=lambda _: 8.0)
    exact = drive(load(tiny(), describe)).guesses
    request.getfixturevalue("short_lists")
    runner = load(tiny(), describe)
    listed = [*range(64), *range(VOCAB_SIZE - 9, VOCAB_SIZE)]
    assert np.flatnonzero(runner.drafter.shortlist).tolist() == listed
    rare = list(range(50, 200))  # Some are listed anyway.
    guesses = drive(runner, [*rare, VOCAB_SIZE + 5]).guesses
    assert not torch.allclose(guesses[0].logits, exact[0].logits[listed], **CLOSE)
    check_shortlisted(guesses, exact, listed, rare)
    assert {token for guess in drive(runner).guesses for token in guess.tokens} <= set(listed)


def test_a_drafter_that_gives_nan_reports_real_tokens(tiny, short_lists):
    def broken(model):
        return dataclasses.replace(model.norm, weight=model.norm.weight * torch.nan)

    trace = drive(load(tiny(), draft_model(tiny("qwen2"), norm=broken)), rare_tokens=[100, 101])
    assert all(0 <= token < VOCAB_SIZE for guess in trace.guesses for token in guess.tokens)
    assert trace.guesses[0].logits.isnan().all() and trace.target_logits.isfinite().all()


def test_a_drafter_shares_the_targets_threads_and_packed_matrices(tiny, monkeypatch):
    packed = []
    pack = builder.pack
    monkeypatch.setattr(builder, "pack", lambda matrix, *more: packed.append(matrix) or pack(matrix, *more))
    load(tiny(), itself).close()
    assert [matrix.rows for matrix in packed].count(VOCAB_SIZE) == 2  # the target's embedding and head
    before = set(threading.enumerate())
    runner = load(tiny(), draft_model(tiny("qwen2")), threads=2)
    drive(runner)
    [worker] = set(threading.enumerate()) - before
    runner.close()
    assert not worker.is_alive()


def test_a_drafters_kv_takes_its_share_of_the_pool(tiny):
    alone = open_runner(tiny(), "cpu", kv_cache_gib=0.01)
    runner = load(tiny(), draft_model(tiny()), kv_cache_gib=0.01)
    assert runner.slot_bytes == 2 * alone.slot_bytes
    assert runner.capacity == alone.capacity // 2 == runner.drafter.scratch_slots.start


def raising(error):
    def describe(target):
        raise error

    return describe


@pytest.mark.parametrize("fault", ["mismatch", "unsupported", "memory", "transformers"])
def test_a_named_drafter_that_cant_be_used_is_refused_and_a_found_one_is_skipped(tiny, fault, monkeypatch, caplog):
    describe, cause = {
        "mismatch": (raising(LoadError("Its width is 5.")), "Its width is 5"),
        "unsupported": (raising(UnsupportedError("a new mixer")), "no runner implements a new mixer"),
        "memory": (draft_model(tiny()), "The drafter doesn't fit beside"),
        "transformers": (draft_model(tiny()), "transformers runner"),
    }[fault]
    if fault == "memory":
        monkeypatch.setattr(memory, "free_memory", lambda device: 2**19)
    runner = "transformers" if fault == "transformers" else "cpu"
    with pytest.raises(LoadError, match=cause):
        load(tiny(), describe, runner=runner)
    with caplog.at_level(logging.WARNING):
        assert load(tiny(), describe, named=False, runner=runner).drafter is None
    assert "Not using the drafter small" in caplog.text and cause in caplog.text
