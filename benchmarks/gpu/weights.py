"""Checkpoints with random weights, in the shapes of real models."""

import itertools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_SHARD_TENSORS = 16


def _shape(kind: str, *sizes: int, vocab_size: int, tied: bool = False, **more: Any) -> dict[str, Any]:
    named = dict(zip(_SIZES, sizes, strict=True))
    return {"model_type": kind, **named, "vocab_size": vocab_size, "tie_word_embeddings": tied, **more}


def _delta_heads(key_heads: int, value_heads: int, size: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return {**heads, "linear_key_head_dim": size, "linear_value_head_dim": size}


def _experts(count: int, top: int, size: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": top, "moe_intermediate_size": size, "norm_topk_prob": True}


_TINY: dict[str, Any] = {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 16,
    "head_dim": 16,
}
SHAPES = {
    "llama-3.1-8b": _shape("llama", 32, 4096, 14336, 32, 8, vocab_size=128256),
    "smollm2-1.7b": _shape("llama", 24, 2048, 8192, 32, 32, vocab_size=49152, tied=True),
    "qwen3.5-9b": _shape(
        "qwen3_5_text", 32, 4096, 12288, 16, 4, vocab_size=248320, head_dim=256, **_delta_heads(16, 32, 128)
    ),
    # All 48 layers would be 61 GB to write.
    "qwen3-30b-a3b-12-layers": _shape(
        "qwen3_moe", 12, 2048, 6144, 32, 4, vocab_size=151936, head_dim=128, **_experts(128, 8, 768)
    ),
    "tiny": _shape("llama", 1, 32, 32, 2, 1, vocab_size=256),
    "tiny-hybrid-experts": _shape(
        "qwen3_5_moe_text", 2, 32, 32, 2, 1, vocab_size=256, **_TINY, **_delta_heads(1, 1, 16), **_experts(2, 1, 16)
    ),
}


def write_random_model(shape: str, folder: Path, device: str) -> None:
    """A shard at a time. Each matrix keeps the scale of its input, so that activations stay in a real model's range."""
    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=32768, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = iter(AutoModelForCausalLM.from_config(config).named_parameters())
    generator = torch.Generator(device).manual_seed(0)
    files: dict[str, str] = {}
    centre = 0.5 if "qwen3_5" in config.model_type else 1.0  # of the vectors. Most of its norms add 1 to theirs.

    def fill(like: torch.Tensor) -> torch.Tensor:
        noise: torch.Tensor = torch.randn(like.shape, generator=generator, device=device) / like.shape[-1] ** 0.5
        return (noise if like.ndim > 1 else centre + noise).bfloat16().cpu()

    while shard := {name: fill(like) for name, like in itertools.islice(parameters, _SHARD_TENSORS)}:
        file = f"model-{len(files):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(shard, file))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
