"""What a head learns from, and that it learns."""

import json

import pytest
import torch

from lookup import EngineOptions, LoadError
from lookup.chat.conversation import Chat
from lookup.models.checkpoint import Checkpoint
from lookup.training import run, texts, trainer, writing
from lookup.training.batches import Batches
from lookup.training.head import Head
from lookup.training.layout import load_weights, stored_weights
from lookup.training.loss import model_outputs
from lookup.training.texts import Text, Texts
from lookup.training.whitening import Whitening, rms_norm
from lookup.training.writing import Prompt
from tests.support.asking import user
from tests.support.converted import converted
from tests.support.gguf_files import quantized
from tests.support.models import byte_tokenizer, reference_model, save_tiny_model
from tests.support.training import OPTIONS, made_up_time, train


def stored_texts(outcome, kind):
    return list(Texts(outcome.folder / "training", kind))


def test_acceptance_rises_with_training(tiny, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_LEARNING_RATE", 0.0)
    untrained = train(tiny(), output=tmp_path).acceptance
    learned = trained.acceptance
    assert untrained.one_of_three < 0.06 < 0.12 < learned.one_of_three and learned.first_guess > untrained.first_guess
    assert learned.one_of_three > learned.first_guess > learned.two_in_a_row


def test_it_keeps_to_its_time_and_shows_its_progress(tiny, tmp_path):
    reports = []
    with made_up_time() as clock:
        outcome = run.train_drafter(
            str(tiny()), EngineOptions(**OPTIONS), 4, output=tmp_path, progress=lambda *report: reports.append(report)
        )
    assert 3.5 < clock.now < 4.2
    work = [(stage, done / total) for stage, done, total in reports if stage.startswith(("Writing", "Training"))]
    assert work[0] == ("Writing answers", 0) and "Training the head" in dict(work)
    assert 0.5 <= max(share for _, share in work) <= 1
    assert outcome.speed.lookup.tokens == outcome.speed.both.tokens > 0


@pytest.mark.parametrize("name", ["granite", "gemma4-moe", "qwen3.5", "nemotron-h-moe", "Q8_0", "no template"])
def test_the_stored_states_give_the_models_own_answers(tiny, tmp_path, name):
    if name == "Q8_0":
        quantized(converted("llama3"), model := tmp_path / "model.gguf", "Q8_0")
    elif name == "no template":
        model = save_tiny_model(tmp_path / "model", "llama", template=None)
    else:
        model = tiny(name)
    outcome = train(model, output=tmp_path / "head")
    target = Checkpoint(name, model).describe()
    same = [
        (model_outputs(target, text.states[:-1, -1]) @ target.head.floats().T).argmax(1) == text.tokens[text.first :]
        for text in stored_texts(outcome, "held-out")
    ]
    assert torch.cat(same).float().mean() > 0.9  # The states have 8 bits.


def test_every_tap_is_the_residual_that_transformers_has(tiny, trained):
    taps = json.loads((trained.folder / "config.json").read_text())["eagle_aux_hidden_state_layer_ids"]
    reference = reference_model(tiny())
    reference.model.norm = torch.nn.Identity()
    for text in stored_texts(trained, "held-out")[-3:]:  # Their prompts' openings came from the prefix cache.
        with torch.no_grad():
            layers = reference(text.tokens[None], output_hidden_states=True).hidden_states
        expected = torch.stack([layers[tap][0, text.first - 1 :] for tap in taps], 1)
        assert (text.states - expected).norm() < 0.02 * expected.norm()


def test_a_users_prompts_are_answered_and_the_held_out_ones_never_trained_on(tiny, tmp_path, caplog):
    prompts = [Prompt(str(n), Chat(messages=user(f"Case {n}?")), [f"More {n}!"]) for n in range(6)]
    prompts.append(Prompt("endless", Chat(messages=user("x" * 600))))
    outcome = train(tiny(), seconds=6, prompts=prompts, output=tmp_path)

    def asked(kind, text):
        decoded = [byte_tokenizer().decode(each.tokens) for each in stored_texts(outcome, kind)]
        return {n for n in range(6) if any(text.format(n) in each for each in decoded)}

    learned = asked("texts", "Case {}?")
    held_out = asked("held-out", "Case {}?")
    assert learned and held_out and learned == set(range(6)) - held_out
    assert asked("texts", "More {}!") and asked("texts", "More {}!") <= learned
    assert not any((tmp_path / name).stat().st_mode & 0o077 for name in ("training", "model.safetensors"))
    assert caplog.text.count("Skipped the prompt 'endless'") == 1


def test_prompts_that_outlast_the_run_and_are_not_held_out_still_give_a_tested_head(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_is_held_out", lambda prompt: False)
    prompts = [Prompt(str(n), Chat(messages=user(f"Case {n}?"))) for n in range(500)]
    assert train(tiny(), prompts=prompts, output=tmp_path).acceptance.tokens > 0


def test_an_epoch_has_every_new_text_and_some_old_ones(tiny, tmp_path):
    stored = Texts(tmp_path, "texts")
    for tokens in (range(20), range(100, 103)):
        stored.add([Text(torch.full((9,), token), torch.randn(9, 2, 72)) for token in tokens], seconds=1)
    batches = Batches(stored, 1, Checkpoint("tiny", tiny()).describe(), torch.device("cpu"))
    tokens = set(next(iter(batches)).rows.tokens.tolist())
    assert tokens > {100, 101, 102} and len(tokens) == 9


def test_prompts_of_which_none_fits_are_an_error(tiny, tmp_path):
    with pytest.raises(LoadError, match="can answer none of the prompts"):
        train(tiny(), prompts=[Prompt("endless", Chat(messages=user("x" * 600)))], output=tmp_path)


def test_an_answer_is_cut_where_it_starts_to_loop():
    assert writing._length_before_loop(list(range(100))) == 100
    assert writing._length_before_loop([*range(100, 140), *[1, 2, 3] * 30]) == 43


def test_a_small_disk_gives_several_rounds_within_its_room(tiny, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "lookup")
    monkeypatch.setattr(texts.shutil, "disk_usage", lambda folder: type("Usage", (), {"free": 120_000}))
    outcome = train(tiny(), seconds=8, output=tmp_path)
    assert caplog.text.count("Training on") > 1 and outcome.kept_tokens < outcome.written_tokens
    assert sum(file.stat().st_size for file in tmp_path.glob("training/texts-*")) <= 60_000


def test_stored_states_keep_small_channels_beside_huge_ones(tmp_path):
    sizes = torch.ones(64).index_fill(0, torch.tensor([3]), 5000)
    given = [Text(torch.arange(length + 4), torch.randn(length, 2, 64) * sizes) for length in (30, 50)]
    Texts(tmp_path, "texts").add(given, seconds=1)
    for before, after in zip(given, Texts(tmp_path, "texts"), strict=True):
        assert torch.equal(before.tokens, after.tokens) and after.first == 5
        assert ((before.states - after.states) / sizes).abs().max() < 0.03


def new_head(hidden, seed):
    """With a sample of its inputs, which have a large mean."""
    torch.manual_seed(seed)
    taps = torch.randn(2000, 3, hidden) * torch.rand(3, hidden) + 2
    embeddings = torch.randn(2000, hidden) + torch.randn(hidden)
    head = Head(Whitening(taps), Whitening(embeddings[:, None]), torch.rand(hidden) + 1, 2 * hidden)
    return head.eval(), taps, embeddings


@torch.no_grad()
def test_a_stored_head_computes_the_same_under_a_later_runs_whitening():
    first, taps, embeddings = new_head(64, seed=0)
    second, *_ = new_head(64, seed=1)
    load_weights(second, stored_weights(first, {"head_dim": 64}))
    before, after = (
        each.outputs(each(each.read_taps(taps), each.read_embeddings(embeddings))) for each in (first, second)
    )
    assert (before - after).norm() < 0.02 * before.norm()


def test_a_token_attends_to_itself_in_an_engine_that_ignores_the_window():
    head, _, embeddings = new_head(128, seed=0)
    weights = {name: each.float() for name, each in stored_weights(head, {"head_dim": 64}).items()}
    x = torch.cat([rms_norm(embeddings) * weights["midlayer.input_layernorm.weight"], torch.randn(2000, 128)], 1)
    queries, keys = (
        (x @ weights[f"midlayer.self_attn.{part}_proj.weight"].T).view(-1, 2, 64).transpose(0, 1) for part in "qk"
    )
    assert (queries @ keys.mT / 8).softmax(2).diagonal(dim1=1, dim2=2).mean() > 0.99
