"""Granite and Granite-MoE: Llama's layers, with four multipliers."""

import dataclasses

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, expert_settings, paired_rows
from lookup.models.spec import (
    Layer,
    Model,
    MoE,
    Part,
)
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        attention = parts.attention(config, weights / "self_attn", parts.rope(config), biased=config.attention_bias)
        attention = dataclasses.replace(attention, scale=float(config.attention_multiplier))
        if config.model_type == "granitemoe":
            feed_forward: Part = _moe(config, weights / "block_sparse_moe")
        else:
            feed_forward = parts.gated_mlp(config, weights / "mlp", biased=config.mlp_bias)
        return parts.pre_norm_layer(config, weights, attention, feed_forward, float(config.residual_multiplier))

    model = parts.decoder(config, tensors, layer)
    scale = float(config.embedding_multiplier)
    return dataclasses.replace(model, embedding_scale=scale, logit_scale=1 / config.logits_scaling)


def _moe(config: Config, weights: Tensors) -> MoE:
    count = config.num_local_experts
    hidden = config.hidden_size
    size = config.intermediate_size
    function = parts.activation(config.hidden_act)
    if weights.has("router.weight"):  # the names that transformers uses in memory
        router = weights.linear("router", count, hidden)
        each = parts.stacked_experts(weights / "experts", count, size, hidden, function)
    else:
        router = weights.linear("router.layer", count, hidden)
        each = parts.fused_experts(
            weights, "input_linear.weight", "output_linear.weight", count, size, hidden, function
        )
    return MoE(count, config.num_experts_per_tok, router, each)


def from_gguf(header: Header) -> Translation:
    settings = decoder_settings(header)
    sparse = header.get("expert_count", 0)
    settings |= {
        "attention_multiplier": header.get("attention.scale", settings["head_dim"] ** -0.5),
        "embedding_multiplier": header.get("embedding_scale", 1.0),
        "residual_multiplier": header.get("residual_scale", 1.0),
        "logits_scaling": header.get("logit_scale", 1.0),
        **(expert_settings(header) if sparse else {}),
    }
    if not header.get("rope.scaling.finetuned", True):
        raise UnsupportedError("Granite without RoPE")
    names = {
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    }
    return Translation("granitemoe" if sparse else "granite", settings, names, paired_rows(settings))
