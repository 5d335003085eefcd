"""Tiny models of every family as llama.cpp's converter writes them, with transformers' logits for the originals.

The files are in tests/data/gguf. To make them again, with the converter's own requirements installed:

    python -m tests.support.converted LLAMA_CPP_FOLDER [NAME ...]
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.support.models import LONGROPE, WINDOW, reference_logits, reference_model, save_tiny_model

FOLDER = Path(__file__).parents[1] / "data/gguf"
TOKENS = np.random.default_rng(0).integers(3, 259, 24).tolist()
KEPT = 2  # positions at the end whose logits are stored

# Every row is a whole number of blocks, so that llama.cpp can quantize these files.
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "initializer_range": 0.25}
_HEADS_OF_16 = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_FEW = {"num_local_experts": 3}
_QWEN_FEW = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_FACTORS = {key: LONGROPE[key][:4] for key in ("short_factor", "long_factor")}
_DELTA = {"linear_value_head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
_PADDED = {"vocab_size": 264}  # The converter pads a Mamba hybrid's tokenizer to a multiple of 8.
_GRANITE4 = {**_PADDED, "num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 64}
_GRANITE4_MOE = {**_GRANITE4, **_FEW, "mamba_proj_bias": False, "time_step_limit": (0.0, float("inf"))}
_NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_NEMOTRON_H = {**_PADDED, **_HEADS_OF_16, "mamba_num_heads": 4, "ssm_state_size": 16}
# A file can't say everything that a config can, so each model is set as its family is published.
# A name is that of a tiny model, and after a + that of a variant.
CONVERTED = {
    "llama2": {"num_key_value_heads": 4},
    "llama3": {"head_dim": 16},
    "llama-biased": {},
    "mistral": {"sliding_window": None},
    "mixtral": {**_FEW, "sliding_window": None},
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "smollm3": {
        "use_sliding_window": False,
        "sliding_window": None,
        "num_hidden_layers": 4,
        "no_rope_layer_interval": 4,
    },
    "qwen2.5": {},
    "qwen3": {"head_dim": 16, "use_sliding_window": False},
    "qwen3-moe": {**_QWEN_FEW, "norm_topk_prob": True, "mlp_only_layers": []},
    "qwen3-vl": {},
    "qwen3-vl-moe": _QWEN_FEW | {"moe_intermediate_size": 96},
    "qwen3.5": _DELTA,
    "qwen3.5-moe": {**_DELTA, **_QWEN_FEW, "shared_expert_intermediate_size": 32},
    "granite": {},
    "granite-moe": _FEW,
    "gpt-oss": {**_FEW, **_HEADS_OF_16, "swiglu_limit": 7.0},
    "gemma3": {**_HEADS_OF_16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "gemma4": {"hidden_size_per_layer_input": 32, "sliding_window": WINDOW},
    "gemma4-moe": {"num_experts": 3, "moe_intermediate_size": 32},
    "lfm2": {"conv_bias": False, "intermediate_size": 48},
    "phi3-longrope": {"rope_parameters": LONGROPE | _FACTORS},
    "granite4": _GRANITE4 | {"mamba_n_groups": 2},
    "granite4-moe": _GRANITE4_MOE | {"position_embedding_type": "nope"},
    "granite4+attention": _GRANITE4 | _NO_MAMBA,
    "granite4-moe+attention": _GRANITE4_MOE | _NO_MAMBA,
    "nemotron-h": _NEMOTRON_H | {"hybrid_override_pattern": "M*-"},
    "nemotron-h-moe": {**_NEMOTRON_H, "hybrid_override_pattern": "ME*", "moe_latent_size": 64}
    | {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64},
    "muse-glimmer": _HEADS_OF_16,
    "lfm3": _HEADS_OF_16,
    "glm4-moe": {**_HEADS_OF_16, "n_routed_experts": 6, "moe_intermediate_size": 32},
}
_FUSED = ("llama-biased", "qwen3.5-moe")  # with the converter's options that merge tensors


def converted(name):
    return FOLDER / f"{name.replace('+', '-')}.gguf"


def expected_logits(name):
    with np.load(FOLDER / "logits.npz") as stored:
        return torch.from_numpy(stored[name])


def load_converter(llama_cpp):
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    converter, base = map(importlib.import_module, ("convert_hf_to_gguf", "conversion.base"))
    # The converter knows a tokenizer by its hash, and expects each family's own kind.
    base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for module, kind in [("gemma", "Gemma4Model"), ("phi", "Phi3MiniModel"), ("glm", "Glm4MoeModel")]:
        getattr(importlib.import_module(f"conversion.{module}"), kind).set_vocab = base.TextModel._set_vocab_gpt2
    # Through transformers, a dense Nemotron-H gains default settings for experts, which the converter believes.
    # Granite 4's attention layers get a name that it doesn't know, so it would leave an adapter's rows in place.
    through_transformers = base.ModelBase.load_hparams

    def load_hparams(folder, *arguments, **options):
        config = json.loads((folder / "config.json").read_text())
        as_published = config["model_type"] in ("nemotron_h", "granitemoehybrid")
        return config if as_published else through_transformers(folder, *arguments, **options)

    base.ModelBase.load_hparams = staticmethod(load_hparams)
    return converter


def write_config_as_published(file):
    """The converter knows these families' configs only in the terms of the versions that they were published with."""
    config = json.loads(file.read_text())
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention" if kind == "full_attention" else "mamba" for kind in config["layer_types"]]
    if config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            del config["num_experts_per_tok"]
    file.write_text(json.dumps(config))


def convert_all(llama_cpp, names):
    converter = load_converter(llama_cpp)
    FOLDER.mkdir(exist_ok=True)
    logits = {name: expected_logits(name).numpy() for name in CONVERTED if name not in names}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            save_tiny_model(folder, name.partition("+")[0], settings=_SMALL | CONVERTED[name])
            logits[name] = reference_logits(reference_model(folder), TOKENS)[-KEPT:].numpy()
            write_config_as_published(Path(folder, "config.json"))
            options = ["--no-mtp"] * ("3.5" in name or "glm" in name)
            options += ["--fuse-qkv", "--fuse-gate-up-exps"] * (name in _FUSED)
            sys.argv = ["", folder, "--outfile", str(converted(name)), "--outtype=bf16", "--model-name=tiny", *options]
            converter.main()
    np.savez(FOLDER / "logits.npz", **logits)


if __name__ == "__main__":
    convert_all(Path(sys.argv[1]), sys.argv[2:] or list(CONVERTED))
