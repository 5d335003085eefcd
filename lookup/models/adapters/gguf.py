"""An adapter as llama.cpp's convert_lora_to_gguf.py writes it. The base may be a GGUF file or a folder."""

import math
import re
from pathlib import Path

import numpy as np
import torch

from lookup.models.adapters.spec import AdapterError, Base, Factors, check_fit, for_another_base, not_applied, pair_up
from lookup.models.families import nemotron_h
from lookup.models.families.parts import Config, head_dim
from lookup.models.gguf.blocks import read_matrix
from lookup.models.gguf.header import GgufTensor, Header, read_part
from lookup.models.gguf.translation import NAMES, paired_rows

_Pair = tuple[torch.Tensor, torch.Tensor]  # down and up

_FACTOR = re.compile(r"(?P<module>.+)\.weight\.lora_(?P<half>[ab])")
_LAYER = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<rest>.*)")
# The `model_type`s that an architecture stands for, where they are more than its own name.
_MODEL_TYPES = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text", "gemma4_unified_text"),
    "glm4moe": ("glm4_moe",),
    "gpt-oss": ("gpt_oss",),
    "granite": ("granite", "granitemoehybrid"),
    "granitehybrid": ("granitemoehybrid",),
    "granitemoe": ("granitemoe", "granitemoehybrid"),
    "llama": ("llama", "mistral", "mixtral"),
    "mistral3": ("ministral3", "mistral"),
    "muse-glimmer": ("muse_glimmer_text",),
    "nemotron_h_moe": ("nemotron_h",),
    "qwen35": ("qwen3_5_text",),
    "qwen35moe": ("qwen3_5_moe_text",),
    "qwen3moe": ("qwen3_moe",),
    "qwen3vl": ("qwen3_vl_text",),
    "qwen3vlmoe": ("qwen3_vl_moe_text",),
}
_PAIRED_ROWS = ("granite", "granitehybrid", "granitemoe", "llama", "mistral3", "muse-glimmer", "smollm3")
# Every family's projections. No name of transformers' means two things, so one table serves them all.
_PROJECTIONS = NAMES | {
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.out_proj": "attn_output",
    "self_attn.gate_proj": "attn_gate",
    "self_attn.g_proj": "attn_gate",
    "mlp.gate_up_proj": "ffn_up",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mamba.in_proj": "ssm_in",
    "mamba.out_proj": "ssm_out",
    "shared_mlp.input_linear": "ffn_gate_up",
    "shared_mlp.output_linear": "ffn_down",
    **{module: stored for module, stored in nemotron_h.GGUF_NAMES.items() if module.startswith("mixer.")},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "model.per_layer_model_projection": "per_layer_model_proj",
}


def read_gguf(file: Path, base: Base, config: Config) -> dict[str, Factors]:
    """`config` is that of the base's text model."""
    header = read_part(file)
    _check_metadata(header, base, config)
    halves = []
    for name, tensor in header.tensors.items():
        if not (found := _FACTOR.fullmatch(name)):
            raise not_applied(f"the tensor {name:.160}")
        if "token_embd" in name:
            raise not_applied(f"weights for the embeddings, in {name:.160}")
        halves.append((found["module"], found["half"] == "b", _read(tensor)))

    alpha = header.metadata.get("adapter.lora.alpha", 0)
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise AdapterError("has an invalid adapter.lora.alpha. Convert it again.")
    module_of = {_stored_name(module): module for module in (*base.others, "lm_head", *base.shapes)}
    rows, columns = _file_orders(header.architecture, config)
    pairs = pair_up(halves)
    if config.model_type == "granitemoehybrid":
        pairs = _join_shared_mlps(pairs)
    modules = {}
    for stored, (down, up) in pairs.items():
        module = module_of.get(stored, stored)
        scale = alpha / len(down) if alpha else 1.0
        check_fit(base, module, Factors(down, up, scale))
        kind = found["rest"] if (found := _LAYER.fullmatch(module)) else module
        modules[module] = Factors(down[:, columns.get(kind, slice(None))], up[rows.get(kind, slice(None))], scale)
    return modules


def _check_metadata(header: Header, base: Base, config: Config) -> None:
    metadata = header.metadata
    if metadata.get("general.type") != "adapter":
        raise AdapterError("is a GGUF file of something else. Name one that convert_lora_to_gguf.py wrote.")
    if (kind := metadata.get("adapter.type")) != "lora":
        raise not_applied(f"the type {kind!s:.40} in place of LoRA")
    if metadata.get("adapter.alora.invocation_tokens"):
        raise not_applied("activated LoRA")
    if config.model_type not in _MODEL_TYPES.get(header.architecture, (header.architecture,)):
        raise for_another_base(base, f"its architecture is {header.architecture:.40}, not {config.model_type}")


def _read(tensor: GgufTensor) -> torch.Tensor:
    weights = read_matrix(tensor).read(np.arange(tensor.rows))
    return (weights if isinstance(weights, torch.Tensor) else weights.float()).view(tensor.shape)


def _join_shared_mlps(stored: dict[str, _Pair]) -> dict[str, _Pair]:
    """Granite 4's gate and up projection are one module, which the converter cuts in two with the same `down`."""
    pairs = {name.removesuffix("_shexp"): pair for name, pair in stored.items()}
    for layer in sorted({name.rpartition(".")[0] for name in pairs if name.endswith((".ffn_gate", ".ffn_up"))}):
        gate = pairs.pop(f"{layer}.ffn_gate", None)
        up = pairs.pop(f"{layer}.ffn_up", None)
        if not (gate and up and torch.equal(gate[0], up[0])):
            raise not_applied(f"separate weights for the two halves of the shared MLP's input in {layer:.40}")
        pairs[f"{layer}.ffn_gate_up"] = gate[0], torch.cat([gate[1], up[1]])
    return pairs


def _stored_name(module: str) -> str:
    if found := _LAYER.fullmatch(module):
        return f"blk.{found['layer']}.{_PROJECTIONS.get(found['rest'], found['rest'])}"
    return _PROJECTIONS.get(module, module)


def _file_orders(architecture: str, config: Config) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Where transformers' rows and columns lie in the file. The converter moves an adapter's as it moves a model's."""
    if architecture in _PAIRED_ROWS or architecture.startswith("nemotron_h"):
        heads = {key: getattr(config, key) for key in ("num_attention_heads", "num_key_value_heads")}
        module = "self_attn" if architecture in _PAIRED_ROWS else "mixer"
        return paired_rows(heads | {"head_dim": head_dim(config)}, module), {}
    if not architecture.startswith("qwen35"):
        return {}, {}
    by_head = np.arange(config.linear_num_value_heads).reshape(-1, config.linear_num_key_heads).T.ravel()
    by_value = (by_head[:, None] * config.linear_value_head_dim + np.arange(config.linear_value_head_dim)).ravel()
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    rows = {
        "linear_attn.in_proj_a": by_head,
        "linear_attn.in_proj_b": by_head,
        "linear_attn.in_proj_z": by_value,
        "linear_attn.in_proj_qkv": np.concatenate([np.arange(keys), keys + by_value]),
    }
    return rows, {"linear_attn.out_proj": by_value}
