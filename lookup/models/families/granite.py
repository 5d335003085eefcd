"""Granite and Granite-MoE: Llama's layers, with four multipliers."""

import dataclasses
from typing import Any

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, expert_settings, paired_rows
from lookup.models.spec import Attention, Layer, Model, MoE, Part, Rope
from lookup.models.tensors import Tensors

GGUF_NAMES = {
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
}


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        mixer = attention(config, weights / "self_attn", parts.rope(config))
        if config.model_type == "granitemoe":
            feed_forward: Part = moe(config, weights / "block_sparse_moe")
        else:
            feed_forward = parts.gated_mlp(config, weights / "mlp", biased=config.mlp_bias)
        return parts.pre_norm_layer(config, weights, mixer, feed_forward, float(config.residual_multiplier))

    return with_multipliers(config, parts.decoder(config, tensors, layer))


def with_multipliers(config: Config, model: Model) -> Model:
    scale = float(config.embedding_multiplier)
    return dataclasses.replace(model, embedding_scale=scale, logit_scale=1 / config.logits_scaling)


def attention(config: Config, weights: Tensors, rope: Rope | None) -> Attention:
    unscaled = parts.attention(config, weights, rope, biased=config.attention_bias)
    return dataclasses.replace(unscaled, scale=float(config.attention_multiplier))


def moe(config: Config, weights: Tensors) -> MoE:
    """The tensors have their published names, or those that transformers uses in memory."""
    count = config.num_local_experts
    hidden = config.hidden_size
    size = config.intermediate_size
    function = parts.activation(config.hidden_act)
    router = weights.linear("router" if weights.has("router.weight") else "router.layer", count, hidden)
    if weights.has("experts.gate_up_proj") or weights.has("experts.0.gate_proj.weight"):
        each = parts.stacked_experts(weights / "experts", count, size, hidden, function)
    else:
        each = parts.fused_experts(
            weights, "input_linear.weight", "output_linear.weight", count, size, hidden, function
        )
    return MoE(count, config.num_experts_per_tok, router, each)


def from_gguf(header: Header) -> Translation:
    settings = gguf_settings(header)
    if not header.get("rope.scaling.finetuned", True):
        raise UnsupportedError("Granite without RoPE")
    if header.get("expert_count", 0):
        return Translation("granitemoe", settings, GGUF_NAMES, paired_rows(settings))
    if size := header.get("expert_shared_feed_forward_length", 0):  # Granite 4 calls its only MLP a shared one.
        settings["intermediate_size"] = size
    return Translation("granite", settings, rows=paired_rows(settings))


def gguf_settings(header: Header) -> dict[str, Any]:
    settings = decoder_settings(header)
    return settings | {
        "attention_multiplier": header.get("attention.scale", settings["head_dim"] ** -0.5),
        "embedding_multiplier": header.get("embedding_scale", 1.0),
        "residual_multiplier": header.get("residual_scale", 1.0),
        "logits_scaling": header.get("logit_scale", 1.0),
        **(expert_settings(header) if header.get("expert_count", 0) else {}),
    }
