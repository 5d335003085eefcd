"""Mistral, Mixtral and Ministral 3."""

import dataclasses

from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, expert_settings, paired_rows
from lookup.models.spec import (
    Layer,
    Model,
    MoE,
    QueryGrowth,
)
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        attention = parts.attention(config, weights / "self_attn", parts.rope(config), config.sliding_window)
        if config.model_type == "ministral3" and (rate := config.rope_parameters.get("llama_4_scaling_beta")):
            growth = QueryGrowth(rate, config.rope_parameters["original_max_position_embeddings"])
            attention = dataclasses.replace(attention, growth=growth)
        feed_forward = (
            _moe(config, weights) if config.model_type == "mixtral" else parts.gated_mlp(config, weights / "mlp")
        )
        return parts.pre_norm_layer(config, weights, attention, feed_forward)

    return parts.decoder(config, tensors, layer)


def _moe(config: Config, layer: Tensors) -> MoE:
    weights = layer / ("mlp" if layer.has("mlp.gate.weight") else "block_sparse_moe")
    count = config.num_local_experts
    hidden = config.hidden_size
    function = parts.activation(config.hidden_act)
    each = parts.stacked_experts(
        weights / "experts", count, config.intermediate_size, hidden, function, ("w1", "w3", "w2")
    )
    return MoE(count, config.num_experts_per_tok, weights.linear("gate", count, hidden), each)


def from_gguf(header: Header) -> Translation:
    settings = decoder_settings(header)
    settings["sliding_window"] = None
    if header.get("expert_count", 0):
        return Translation("mixtral", settings | expert_settings(header), rows=paired_rows(settings))
    if rate := header.get("attention.temperature_scale", 0):
        settings["rope_parameters"]["llama_4_scaling_beta"] = rate
    return Translation("ministral3" if rate else "mistral", settings, rows=paired_rows(settings))
