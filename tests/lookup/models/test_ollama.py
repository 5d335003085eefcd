"""Converted models, rewritten the way that Ollama's converter writes them."""

import numpy as np
import pytest
import torch

from lookup.models.checkpoint import Checkpoint
from lookup.models.gguf.header import read_part
from tests.support import gguf_files
from tests.support.converted import KEPT, TOKENS, converted, expected_logits
from tests.support.plain_model import PlainModel

TOWERS = ["v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.0.weight", "mtp.fc.weight", "model.vision_tower.std_bias"]


def as_ollama(tmp_path, model, spellings, settings):
    def respelled(entries):
        for usual, theirs in spellings.items():
            assert any(usual in name for name in [*metadata, *tensors])
            entries = {name.replace(usual, theirs): entry for name, entry in entries.items()}
        return entries

    metadata, tensors = gguf_files.read_all(converted(model))
    towers = dict.fromkeys(TOWERS, (np.zeros((4, 32), np.float16), "F16"))
    return gguf_files.write(tmp_path / "m.gguf", respelled(metadata) | settings, respelled(tensors) | towers)


@pytest.mark.parametrize(
    ("model", "spellings", "settings"),
    [
        ("qwen3-vl", {}, {"qwen3vl.rope.dimension_sections": None}),
        (
            "qwen3.5",
            {"ssm_dt.bias": "ssm_dt", "rope.dimension_sections": "rope.mrope_section"},
            {"qwen35.attention.head_count_kv": [0, 1], "qwen35.attention.recurrent_layers": None},
        ),
        (
            "gemma3",
            {"rope.freq_base_swa": "rope.local.freq_base"},
            {"gemma3.attention.layer_norm_rms_epsilon": None},
        ),
        ("gemma4-moe", {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}),
        (
            "gpt-oss",
            {"gpt-oss.": "gptoss.", "attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"},
            {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None},
        ),
        ("lfm2", {"token_embd_norm": "output_norm"}, {"lfm2.feed_forward_length": 48}),
        (
            "ministral3",
            {"attention.temperature_scale": "rope.scaling_beta", "yarn_log_multiplier": "mscale_all_dim"},
            {},
        ),
        ("mistral", {}, {"llama.rope.scaling.type": "default"}),
    ],
)
def test_a_file_of_ollamas_computes_what_its_original_does(tmp_path, model, spellings, settings):
    checkpoint = Checkpoint("tiny", as_ollama(tmp_path, model, spellings, settings))
    logits = PlainModel(checkpoint.describe()).logits(TOKENS)[-KEPT:]
    torch.testing.assert_close(logits, expected_logits(model), atol=3e-4, rtol=1e-4)
    assert checkpoint.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("stored", "key", "expected"),
    [
        ({"general.architecture": "gptoss", "tokenizer.ggml.pre": "gpt-2"}, "tokenizer.ggml.pre", "gpt-4o"),
        ({"general.architecture": "mistral3", "tokenizer.ggml.pre": "default"}, "tokenizer.ggml.pre", "tekken"),
        ({"general.architecture": "gemma4", "tokenizer.ggml.model": "llama"}, "tokenizer.ggml.model", "gemma4"),
        ({"general.architecture": "gemma3", "gemma3.block_count": 34}, "gemma3.rope.scaling.factor", 8),
        ({"general.architecture": "gemma3", "tokenizer.ggml.tokens": [*"abc"]}, "tokenizer.ggml.tokens", [*"ab"]),
    ],
)
def test_what_ollama_has_built_in_is_added(tmp_path, stored, key, expected):
    file = gguf_files.write(tmp_path / "m.gguf", stored, {"token_embd.weight": (np.zeros((2, 32), "f"), "F32")})
    assert read_part(file).metadata[key] == expected
