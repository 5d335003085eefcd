"""What a GGUF file's metadata and names are in transformers' terms, as far as the families agree."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lookup.errors import UnsupportedError
from lookup.models.gguf.blocks import read_matrix
from lookup.models.gguf.header import Header

# A module or a tensor of transformers', and its name in a file. Those of a layer lose `model.layers.N.` and `blk.N.`.
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
SLIDING = "sliding_attention"
FULL = "full_attention"


@dataclass(frozen=True)
class Translation:
    """How to undo what llama.cpp's converter did to a family. The tables have keys like those of `NAMES`."""

    model_type: str
    settings: dict[str, Any]  # of the config
    names: Mapping[str, str] = field(default_factory=dict)  # beyond `NAMES`
    rows: Mapping[str, np.ndarray] = field(default_factory=dict)  # where each of transformers' rows lies in the file
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # the same for columns
    values: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, values: values  # of a small tensor
    alternating: bool = False  # whether experts' gate and up rows alternate in transformers
    spare: Collection[str] = ()  # tensors of the file that rightly go unread


def decoder_settings(header: Header) -> dict[str, Any]:
    """Those that every family has. Of a setting that differs by layer, this has the largest value."""
    heads = largest(header.get("attention.head_count"))
    hidden = header.get("embedding_length")
    head_dim = header.get("attention.key_length", hidden // heads)
    if heads % (kv_heads := largest(header.get("attention.head_count_kv", heads))):
        raise ValueError(f"{heads} heads can't share {kv_heads} heads of keys")
    epsilon = "attention.layer_norm_rms_epsilon"
    if header.architecture.startswith("nemotron_h") and header.get("attention.layer_norm_epsilon", None):
        epsilon = "attention.layer_norm_epsilon"
    return {
        "vocab_size": _vocab_size(header),
        "hidden_size": hidden,
        "intermediate_size": largest(header.get("feed_forward_length", 0)),
        "num_hidden_layers": header.get("block_count") - header.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": header.get("context_length"),
        "rms_norm_eps": header.get(epsilon),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in header.tensors),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in header.tensors),
        "rope_parameters": _rope(header, head_dim),
    }


def expert_settings(header: Header) -> dict[str, Any]:
    return {"num_local_experts": header.get("expert_count"), "num_experts_per_tok": header.get("expert_used_count")}


def largest(value: int | list[int]) -> int:
    return max(value) if isinstance(value, list) else value


def numbers(header: Header, name: str) -> list[float]:
    return read_matrix(header.tensor(name)).floats().flatten().tolist()


def layer_types(header: Header, period: int) -> list[str]:
    """For a family whose every `period`-th layer sees the whole context, unless the file says otherwise."""
    pattern = header.get("attention.sliding_window_pattern", period)
    layers = header.get("block_count")
    sliding = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(layers)]
    return [SLIDING if each and header.get("attention.sliding_window", 0) else FULL for each in sliding]


def paired_rows(settings: Mapping[str, Any], module: str = "self_attn") -> dict[str, np.ndarray]:
    """For Llama and its kin, llama.cpp puts the two dimensions that RoPE rotates together side by side."""

    def places(heads: int) -> np.ndarray:
        return np.arange(heads * settings["head_dim"]).reshape(heads, -1, 2).swapaxes(1, 2).ravel()

    return {
        f"{module}.q_proj": places(settings["num_attention_heads"]),
        f"{module}.k_proj": places(settings["num_key_value_heads"]),
    }


def less_one_in_norms(name: str, values: torch.Tensor) -> torch.Tensor:
    """Where transformers keeps the w of a norm's 1 + w, llama.cpp keeps the sum."""
    return values - 1 if name.endswith("norm.weight") else values


def _vocab_size(header: Header) -> int:
    """A drafter that uses its target's embedding has only the tokenizer to go by."""
    if "token_embd.weight" not in header.tensors and (tokens := header.metadata.get("tokenizer.ggml.tokens")):
        return len(tokens)
    return header.tensor("token_embd.weight").shape[0]


def _rope(header: Header, head_dim: int) -> dict[str, Any]:
    context = header.get("context_length")
    factor = header.get("rope.scaling.factor", header.get("rope.scale_linear", 0))
    kind = header.get("rope.scaling.type", "linear" if factor else "none")
    original = {"original_max_position_embeddings": header.get("rope.scaling.original_context_length", context)}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": header.get("rope.freq_base", 1e4)}
    if (rotated := header.get("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = math.nextafter(rotated / head_dim, 1)  # Its readers round down.
    if "rope_factors_long.weight" in header.tensors:
        factors = {f"{which}_factor": numbers(header, f"rope_factors_{which}.weight") for which in ("short", "long")}
        scale = header.get("rope.scaling.attn_factor", 1.0)
        return rope | original | factors | {"rope_type": "longrope", "attention_factor": scale}
    if "rope_freqs.weight" in header.tensors:
        # Llama 3's scaling survives only as a divisor for each frequency, which is LongRoPE with one set of factors.
        divisors = numbers(header, "rope_freqs.weight")
        fixed = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": context}
        return rope | fixed | {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
    if kind in ("none", "default", ""):
        return rope
    if kind == "linear":
        return rope | {"rope_type": "linear", "factor": factor or 1.0}
    if kind != "yarn":
        raise UnsupportedError(f"RoPE of type {kind}")
    keys = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "truncate": "truncate"}
    keys |= {"attention_factor": "attn_factor", "mscale_all_dim": "log_multiplier"}
    stated = {ours: header.get(f"rope.scaling.yarn_{theirs}", None) for ours, theirs in keys.items()}
    rope |= original | {name: value for name, value in stated.items() if value is not None}
    return rope | {"rope_type": "yarn", "factor": factor} | ({"mscale": 1.0} if stated["mscale_all_dim"] else {})
