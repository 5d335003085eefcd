"""Where a head is kept, who picks it up, and what a fault leaves."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from lookup import LoadError
from lookup.chat.conversation import Chat
from lookup.models.digest import weights_digest
from lookup.models.drafters import self_taught
from lookup.training import trainer
from lookup.training.writing import Prompt
from tests.support.asking import user
from tests.support.converted import converted
from tests.support.drafter_steps import drive, open_pair
from tests.support.drafters import Pair
from tests.support.training import FORMAT_1, train

PROMPTS = [Prompt("secret", Chat(messages=user("The code is 4711.")))]


class Killed(BaseException):
    pass


def weights(head):
    return (head / "model.safetensors").read_bytes()


def edit_origin(head, **changes):
    config = json.loads((head / "config.json").read_text())
    config["lookup_server"] |= changes
    (head / "config.json").write_text(json.dumps(config))


def cached(head, model, heads):
    return shutil.copytree(head, heads / weights_digest(model.glob("*.safetensors")))


def test_a_cached_head_serves_with_no_flag_wherever_the_model_lies(tiny, heads, start_engine, tmp_path):
    outcome = train(tiny())
    assert outcome.is_served and outcome.folder.parent == heads
    moved = shutil.copytree(tiny(), tmp_path / "moved", copy_function=shutil.copy)
    (moved / "README.md").write_text("Only the weights count.")
    assert start_engine(moved).status().drafter == str(outcome.folder)
    assert start_engine(moved, use_drafter=False).status().drafter is None
    assert start_engine(moved, speculation="lookup").status().drafter is None


def test_a_head_for_other_weights_is_not_picked_up(tiny, trained, heads, start_engine, tmp_path, caplog):
    tuned = shutil.copytree(tiny(), tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.layers.1.self_attn.q_proj.weight"] *= 1.1
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    cached(trained.folder, tiny(), heads)
    assert start_engine(tuned).status().drafter is None
    head = cached(trained.folder, tuned, heads)
    assert start_engine(tuned).status().drafter is None and "made for other weights" in caplog.text
    assert start_engine(tuned, draft_model=head).status().drafter
    with pytest.raises(LoadError, match="holds a head for other weights"):
        train(tuned, output=head)


def test_a_head_that_has_seen_prompts_is_used_only_by_name(tiny, trained, heads, start_engine, caplog):
    with pytest.raises(LoadError, match="--prompts needs --output"):
        train(tiny(), prompts=PROMPTS)
    head = cached(trained.folder, tiny(), heads)
    assert not train(tiny(), prompts=PROMPTS, output=head).is_served
    assert not train(tiny()).is_served  # A later run without prompts doesn't clear it.
    assert start_engine().status().drafter is None and "learned from prompts" in caplog.text
    assert start_engine(draft_model=head).status().drafter == str(head)


def test_a_damaged_or_newer_head_stops_only_a_start_that_names_it(tiny, trained, heads, start_engine):
    head = cached(trained.folder, tiny(), heads)
    whole = weights(head)
    (head / "model.safetensors").write_bytes(whole[:1000])
    assert start_engine().status().drafter is None
    with pytest.raises(LoadError, match=r"model\.safetensors is damaged"):
        train(tiny())
    (head / "model.safetensors").write_bytes(whole)
    edit_origin(head, format_version=2)
    assert start_engine().status().drafter is None
    for use in (lambda: start_engine(draft_model=head), lambda: train(tiny())):
        with pytest.raises(LoadError, match=r"format version 2\. Upgrade"):
            use()


def test_another_run_goes_on_with_the_texts_and_the_weights(tiny, trained, copied, monkeypatch):
    monkeypatch.setattr(trainer, "_LEARNING_RATE", 0.0)
    (copied / "model.safetensors").unlink()
    again = train(tiny(), output=copied)
    assert again.kept_tokens == trained.kept_tokens + again.written_tokens > trained.kept_tokens
    assert again.acceptance.first_guess > 0.7 * trained.acceptance.first_guess


def test_a_head_that_has_taken_no_step_or_holds_nan_is_not_saved(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_LEARNING_RATE", float("inf"))
    with pytest.raises(LoadError, match="have become NaN"):
        train(tiny(), output=tmp_path)
    monkeypatch.setattr(trainer.Batches, "__iter__", lambda batches: iter(()))
    with pytest.raises(LoadError, match="too little time"):
        train(tiny(), output=tmp_path)
    assert not list(tmp_path.glob("*.safetensors")) and not list(tmp_path.glob("*/latest*"))


def test_too_little_memory_is_reported_before_anything_is_written(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "free_memory", lambda device: 2**20)
    with pytest.raises(LoadError, match=r"needs 1\.0 GiB, and 0\.0 GiB are free"):
        train(tiny(), output=tmp_path)
    assert not list(tmp_path.glob("training/*"))


def test_a_cache_that_cannot_be_searched_stops_no_start(start_engine, monkeypatch):
    monkeypatch.setattr(self_taught, "cache_folder", lambda: Path("x" * 5000))  # Root is denied nothing else.
    assert start_engine().status().drafter is None


def test_a_head_never_replaces_a_better_one(tiny, copied, monkeypatch):
    monkeypatch.setattr(trainer, "_LEARNING_RATE", 100.0)
    before = weights(copied)
    assert not train(tiny(), output=copied).improved
    assert weights(copied) == before


@pytest.mark.parametrize("name", ["texts-", "model.safetensors", "latest"])
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), Killed()], ids=["full", "kill"])
def test_a_fault_in_any_write_leaves_a_head_that_loads(tiny, copied, monkeypatch, name, fault):
    """A kill leaves the partial file."""
    replace = os.replace
    before = weights(copied)

    def fail(source, target):
        if not target.name.startswith(name):
            return replace(source, target)
        os.truncate(source, 100)
        if isinstance(fault, Killed):
            patch.setattr(type(source), "unlink", lambda *arguments, **options: None)
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        scores = itertools.count(0, -1)  # The new head's is read first, and so is the better.
        patch.setattr(trainer.Acceptance, "tokens_per_step", property(lambda _: next(scores)))
        with pytest.raises((LoadError, Killed), match="No space left" if isinstance(fault, OSError) else None):
            train(tiny(), output=copied)
    assert (weights(copied) == before) == (name != "latest")
    assert drive(open_pair(Pair(tiny(), copied), "cpu")).guesses
    if isinstance(fault, Killed):
        assert list(copied.rglob("*.partial"))
        assert train(tiny(), output=copied).acceptance.first_guess > 0.05
        assert not list(copied.rglob("*.partial"))


def test_a_folder_with_other_files_or_another_run_is_refused_and_left_alone(tiny, copied, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / "todo.txt").write_text("Buy milk.")
    for other in (notes, tiny()):
        before = sorted(other.iterdir())
        with pytest.raises(LoadError, match="holds other files"):
            train(tiny(), output=other)
        assert sorted(other.iterdir()) == before
    with pytest.raises(LoadError, match="Not a directory"):
        train(tiny(), output=notes / "todo.txt")
    with FileLock(copied / ".lock"), pytest.raises(LoadError, match="Another lookup train-drafter"):
        train(tiny(), output=copied)


@pytest.mark.parametrize(("name", "reason"), [("gpt2", "gpt2"), ("llama-gelu", "gelu")])
def test_a_model_on_the_transformers_runner_is_refused_before_it_loads(tiny, heads, name, reason):
    stages = []
    with pytest.raises(LoadError, match=f"transformers runner, since .*{reason}"):
        train(tiny(name), progress=lambda stage, *_: stages.append(stage))
    assert not stages and not heads.exists()


def test_a_head_of_format_1_is_found_guesses_as_it_did_and_trains_on(heads, start_engine):
    stored = json.loads((FORMAT_1 / "expected.json").read_text())
    head = shutil.copytree(FORMAT_1, heads / stored["folder"])
    assert start_engine(converted("llama3")).status().drafter == str(head)
    guesses = drive(open_pair(Pair(converted("llama3"), None), "cpu")).guesses
    assert [guess.logprobs[0] for guess in guesses] == pytest.approx(stored["logprobs"], abs=1e-3)
    again = train(converted("llama3"))
    assert again.kept_tokens == stored["tokens"] + again.written_tokens
