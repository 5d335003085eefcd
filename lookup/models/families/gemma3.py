"""Gemma 3: norms of the form 1 + w before and after each part, and a RoPE for each type of layer."""

import dataclasses
from typing import Any

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import FULL, SLIDING, Translation, decoder_settings, layer_types, less_one_in_norms
from lookup.models.spec import (
    Block,
    Branch,
    Layer,
    Model,
    Norm,
)
from lookup.models.tensors import Tensors

GGUF_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def describe(config: Config, tensors: Tensors) -> Model:
    if config.use_bidirectional_attention:
        raise UnsupportedError("attention that is not causal")
    if config.attn_logit_softcapping:
        raise UnsupportedError("a soft cap on attention's scores")

    def norm(weights: Tensors, module: str, size: int | None = None) -> Norm:
        return parts.norm(config, weights, module, size, plus=1.0)

    def layer(index: int, weights: Tensors) -> Layer:
        mixer = weights / "self_attn"
        window = parts.window_of(config, index)
        rope = parts.rope(config, config.layer_types[index])
        attention = dataclasses.replace(
            parts.attention(config, mixer, rope, window, config.attention_bias),
            scale=config.query_pre_attn_scalar**-0.5,
            query_norm=norm(mixer, "q_norm", config.head_dim),
            key_norm=norm(mixer, "k_norm", config.head_dim),
        )
        mlp = parts.gated_mlp(config, weights / "mlp", function=parts.activation(config.hidden_activation))
        first = Block((Branch(norm(weights, "input_layernorm"), attention),), norm(weights, "post_attention_layernorm"))
        second = Block(
            (Branch(norm(weights, "pre_feedforward_layernorm"), mlp),), norm(weights, "post_feedforward_layernorm")
        )
        return Layer((first, second))

    model = parts.decoder(config, tensors, layer, norm(tensors, "model.norm"))
    return dataclasses.replace(model, embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)


def from_gguf(header: Header) -> Translation:
    settings = gguf_settings(header)
    # No file has the scale of the scores. Only the 27B model, of 62 layers, doesn't take it from the head's size.
    large = settings["num_hidden_layers"] == 62
    size = settings["hidden_size"] // settings["num_attention_heads"] if large else settings["head_dim"]
    return Translation("gemma3_text", settings | {"query_pre_attn_scalar": size}, GGUF_NORMS, values=less_one_in_norms)


def gguf_settings(header: Header) -> dict[str, Any]:
    settings = decoder_settings(header)
    local = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", 1e4)}
    return settings | {
        "layer_types": layer_types(header, 6),
        "sliding_window": header.get("attention.sliding_window", 0) or settings["max_position_embeddings"],
        "rope_parameters": {SLIDING: local, FULL: settings["rope_parameters"]},
        "final_logit_softcapping": header.get("final_logit_softcapping", None),
    }
