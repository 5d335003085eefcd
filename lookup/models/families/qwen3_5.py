"""Qwen3.5 and later, dense or with experts: a gated delta net in most layers, and gated attention in the rest."""

import dataclasses

import numpy as np
import torch

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import FULL, Translation, decoder_settings, less_one_in_norms
from lookup.models.spec import (
    SILU,
    Attention,
    Block,
    Branch,
    Convolution,
    GatedDeltaNet,
    KeyValues,
    Layer,
    Linear,
    Model,
    MoE,
    Norm,
    Part,
)
from lookup.models.tensors import Tensors

_GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        return describe_layer(config, weights, config.layer_types[index])

    return parts.decoder(config, tensors, layer, norm(config, tensors, "model.norm"))


def describe_layer(config: Config, weights: Tensors, kind: str) -> Layer:
    if kind not in ("linear_attention", "full_attention"):
        raise UnsupportedError(f"layers of type {kind}")
    mixer = (
        _attention(config, weights / "self_attn")
        if kind == "full_attention"
        else _gated_delta_net(config, weights / "linear_attn")
    )
    sparse = "moe" in config.model_type
    second_norm = norm(config, weights, "post_attention_layernorm")
    feed_forward = _moe(config, weights / "mlp") if sparse else (parts.gated_mlp(config, weights / "mlp"),)
    first = Block((Branch(norm(config, weights, "input_layernorm"), mixer),))
    return Layer((first, Block(tuple(Branch(second_norm, part) for part in feed_forward))))


def norm(config: Config, weights: Tensors, module: str, size: int | None = None) -> Norm:
    return parts.norm(config, weights, module, size, plus=1.0)


def _attention(config: Config, weights: Tensors) -> Attention:
    heads = config.num_attention_heads
    hidden = config.hidden_size
    size = config.head_dim
    biased = config.attention_bias
    kv = KeyValues(config.num_key_value_heads, size)
    both = weights.linear("q_proj", 2 * heads * size, hidden, biased)
    # Each head's rows of the query are followed by its rows of the gate.
    biases = (None, None) if both.bias is None else both.bias.view(heads, 2, size).transpose(0, 1).flatten(1)
    query, gate = map(Linear, both.matrix.split(size, size), biases)
    return Attention(
        heads=heads,
        kv=kv,
        scale=size**-0.5,
        query=query,
        key=weights.linear("k_proj", kv.heads * size, hidden, biased),
        value=weights.linear("v_proj", kv.heads * size, hidden, biased),
        output=weights.linear("o_proj", hidden, heads * size, biased),
        rope=parts.rope(config, partial=True),
        query_norm=norm(config, weights, "q_norm", size),
        key_norm=norm(config, weights, "k_norm", size),
        gate=gate,
    )


def _gated_delta_net(config: Config, weights: Tensors) -> GatedDeltaNet:
    if parts.activation(config.hidden_act) != SILU:
        raise UnsupportedError(f"the {config.hidden_act} activation in a recurrent layer")
    hidden = config.hidden_size
    heads = config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    return GatedDeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        qkv=weights.linear("in_proj_qkv", channels, hidden),
        gate=weights.linear("in_proj_z", values, hidden),
        rate=weights.linear("in_proj_b", heads, hidden),
        decay=weights.linear("in_proj_a", heads, hidden),
        convolution=Convolution(weights.floats("conv1d.weight", channels, 1, config.linear_conv_kernel_dim)[:, 0]),
        decay_scale=-weights.floats("A_log", heads).exp(),
        decay_bias=weights.floats("dt_bias", heads),
        norm=parts.norm(config, weights, "norm", config.linear_value_head_dim),
        output=weights.linear("out_proj", hidden, values),
    )


def _moe(config: Config, weights: Tensors) -> tuple[Part, ...]:
    """The routed experts, and the shared one."""
    count = config.num_experts
    hidden = config.hidden_size
    function = parts.activation(config.hidden_act)
    each = parts.stacked_experts(weights / "experts", count, config.moe_intermediate_size, hidden, function)
    shared = parts.gated_mlp(config, weights / "shared_expert", config.shared_expert_intermediate_size)
    return (
        MoE(count, config.num_experts_per_tok, weights.linear("gate", count, hidden), each),
        dataclasses.replace(shared, share=weights.linear("shared_expert_gate", 1, hidden)),
    )


def from_gguf(header: Header) -> Translation:
    settings = decoder_settings(header)
    period = header.get("full_attention_interval", 4)
    layers = range(settings["num_hidden_layers"])
    recurrent = header.get("attention.recurrent_layers", [(layer + 1) % period for layer in layers])
    if isinstance(kv_heads := header.get("attention.head_count_kv", None), list) and 0 in kv_heads:  # Ollama's way
        recurrent = [count == 0 for count in kv_heads]
    key_heads = header.get("ssm.group_count")
    heads = header.get("ssm.time_step_rank")
    key_dim = header.get("ssm.state_size")
    value_dim = header.get("ssm.inner_size") // heads
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    settings["rope_parameters"]["mrope_section"] = header.get("rope.dimension_sections")[:3]
    settings |= {
        "layer_types": ["linear_attention" if recurrent[layer] else FULL for layer in layers],
        "linear_conv_kernel_dim": header.get("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
    }
    if count := header.get("expert_count", 0):
        settings |= {
            "num_experts": count,
            "num_experts_per_tok": header.get("expert_used_count"),
            "moe_intermediate_size": header.get("expert_feed_forward_length"),
            "shared_expert_intermediate_size": header.get("expert_shared_feed_forward_length"),
        }
    # llama.cpp lists every key head's first value head, then every key head's second, and so on.
    by_head = np.arange(heads).reshape(-1, key_heads).T.ravel()
    if not header.get("ssm.v_head_reordered", True):
        by_head = np.arange(heads)
    by_value = (by_head[:, None] * value_dim + np.arange(value_dim)).ravel()
    keys = 2 * key_heads * key_dim
    by_channel = np.concatenate([np.arange(keys), keys + by_value])
    rows = dict.fromkeys(("in_proj_a", "in_proj_b", "A_log", "dt_bias"), by_head)
    rows |= {"in_proj_z": by_value, "in_proj_qkv": by_channel, "conv1d": by_channel}
    return Translation(
        "qwen3_5_moe_text" if count else "qwen3_5_text",
        settings,
        names=_GGUF_NAMES,
        rows={f"linear_attn.{name}": places for name, places in rows.items()},
        columns={"linear_attn.out_proj": by_value},
        values=_gguf_values,
    )


def _gguf_values(name: str, values: torch.Tensor) -> torch.Tensor:
    if name.endswith("A_log"):
        return (-values).log()
    return values if name.endswith("linear_attn.norm.weight") else less_one_in_norms(name, values)
