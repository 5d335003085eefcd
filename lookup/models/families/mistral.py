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
    def layer(index: int, own: Tensors) -> Layer:
        attention = parts.attention(config, own / "self_attn", parts.rope(config), config.sliding_window)
        if config.model_type == "ministral3" and (rate := config.rope_parameters.get("llama_4_scaling_beta")):
            growth = QueryGrowth(rate, config.rope_parameters["original_max_position_embeddings"])
            attention = dataclasses.replace(attention, growth=growth)
        feed_forward = _experts(config, own) if config.model_type == "mixtral" else parts.gated(config, own / "mlp")
        return parts.plain_layer(config, own, attention, feed_forward)

    return parts.decoder(config, tensors, layer)


def _experts(config: Config, layer: Tensors) -> MoE:
    own = layer / ("mlp" if layer.has("mlp.gate.weight") else "block_sparse_moe")
    count, hidden, function = config.num_local_experts, config.hidden_size, parts.activation(config.hidden_act)
    each = parts.stacked_experts(own / "experts", count, config.intermediate_size, hidden, function, ("w1", "w3", "w2"))
    return MoE(count, config.num_experts_per_tok, own.linear("gate", count, hidden), each)


def from_gguf(header: Header) -> Translation:
    settings = decoder_settings(header)
    settings["sliding_window"] = None
    if header.get("expert_count", 0):
        return Translation("mixtral", settings | expert_settings(header), rows=paired_rows(settings))
    if rate := header.get("attention.temperature_scale", 0):
        settings["rope_parameters"]["llama_4_scaling_beta"] = rate
    return Translation("ministral3" if rate else "mistral", settings, rows=paired_rows(settings))
