import shutil

import pytest
import torch

from lookup import LoadError
from lookup.models.checkpoint import Checkpoint
from tests.support import gguf_files
from tests.support.answers import answer
from tests.support.batches import Driver, open_runner, random_tokens
from tests.support.converted import converted
from tests.support.folders import change_json
from tests.support.models import reference_logits, reference_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def scaled(tiny, tmp_path):
    """A model that states a context of 40 tokens, with RoPE scaling added as its model card would say."""

    def folder(scaling):
        copy = shutil.copytree(tiny("qwen3"), tmp_path / "model")
        change_json(copy / "config.json", max_position_embeddings=40, rope_scaling=scaling, rope_theta=1e4)
        return copy

    return folder


@pytest.mark.parametrize(
    ("scaling", "default", "longest"),
    [
        (YARN, 128, 128),
        ({"type": "yarn", "factor": 2}, 80, 80),
        ({**YARN, "original_max_position_embeddings": 8}, 40, 40),
        ({"type": "linear", "factor": 2.5}, 40, 100),
        ({"type": "dynamic", "factor": 2.0}, 40, 80),
        (LLAMA3, 40, 40),
    ],
)
def test_rope_scaling_extends_the_context(scaled, scaling, default, longest):
    folder = scaled(scaling)
    assert Checkpoint("tiny", folder).fit_context(None) == default
    assert Checkpoint("tiny", folder).fit_context(longest) == longest
    with pytest.raises(LoadError, match=f"has a context of {longest} tokens"):
        Checkpoint("tiny", folder).fit_context(longest + 1)


def test_gemma_3_states_its_context_after_scaling(tiny):
    with pytest.raises(LoadError, match="has a context of 512 tokens"):
        Checkpoint("tiny", tiny("gemma3")).fit_context(513)


def test_yarn_extends_the_context_of_a_gguf_file(tmp_path):
    file = gguf_files.changed(converted("qwen2.5"), tmp_path / "m.gguf", {"qwen2.context_length": 128})
    assert Checkpoint("tiny", file).fit_context(None) == 512


@pytest.mark.parametrize("runner", ["cpu", "transformers"])
@pytest.mark.parametrize("scaling", [YARN, {"type": "dynamic", "factor": 2.0}])
def test_a_full_extended_context_has_transformers_logits_however_it_is_chunked(scaled, scaling, runner):
    folder = scaled(scaling)
    tokens = random_tokens(80)
    logits, _ = Driver(open_runner(folder, runner, max_model_len=80)).feed(tokens, 30)
    torch.testing.assert_close(logits, reference_logits(reference_model(folder), tokens), atol=3e-4, rtol=1e-4)


def test_speculation_changes_no_answer_past_the_stated_context(scaled, start_engine):
    engine = start_engine(scaled(YARN), max_model_len=128)
    prompt = random_tokens(10) * 7
    undrafted, drafted = (answer(engine, prompt, mode).ids for mode in ("off", "auto"))
    assert len(undrafted) == 40 and drafted == undrafted
