"""Muse Glimmer: Gemma's norms around each part, gated attention, and no RoPE in the layers that see everything."""

import dataclasses

import torch

from lookup.errors import UnsupportedError
from lookup.models.families import gemma3, parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import SLIDING, Translation, decoder_settings, layer_types, numbers, paired_rows
from lookup.models.spec import Block, Branch, Layer, Model, Norm, Part
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def constant_norm(size: int, weight: float = 1.0) -> Norm:
        return Norm(torch.full((size,), float(weight)), float(config.rms_norm_eps))

    def block(weights: Tensors, before: str, part: Part, after: str) -> Block:
        post_norm = dataclasses.replace(parts.norm(config, weights, after, plus=1.0), epsilon=config.post_norm_eps)
        return Block((Branch(parts.norm(config, weights, before, plus=1.0), part),), post_norm)

    def layer(index: int, weights: Tensors) -> Layer:
        mixer = weights / "self_attn"
        rope = (
            parts.rope(config) if config.layer_rope_theta[index] else None
        )  # transformers reads only whether it is 0.
        attention = dataclasses.replace(
            parts.attention(config, mixer, rope, parts.window_of(config, index), config.attention_bias),
            query_norm=constant_norm(config.head_dim, config.qk_scale_factor),
            key_norm=constant_norm(config.head_dim),
            gate=mixer.linear("gate_proj", config.num_attention_heads * config.head_dim, config.hidden_size),
        )
        mlp = parts.gated_mlp(config, weights / "mlp", function=parts.activation(config.hidden_activation))
        first = block(weights, "input_layernorm", attention, "post_attention_layernorm")
        second = block(weights, "pre_feedforward_layernorm", mlp, "post_feedforward_layernorm")
        return Layer((first, second))

    return dataclasses.replace(
        parts.decoder(config, tensors, layer),
        embedding_norm=constant_norm(config.hidden_size),
        logit_scale=config.output_multiplier,
        logit_cap=config.final_logit_softcapping,
    )


def from_gguf(header: Header) -> Translation:
    """The converter writes `qk_scale_factor` as the weights of each query norm, and ones for each key norm."""
    settings = decoder_settings(header)
    layers = range(settings["num_hidden_layers"])
    query_norms = [f"blk.{layer}.attn_q_norm.weight" for layer in layers]
    key_norms = [f"blk.{layer}.attn_k_norm.weight" for layer in layers]
    scales = {weight for name in query_norms for weight in numbers(header, name)}
    if len(scales) != 1 or any(set(numbers(header, name)) != {1.0} for name in key_norms):
        raise UnsupportedError("trained weights in the norms of Muse Glimmer's queries and keys")
    kinds = layer_types(header, 4)
    theta = header.get("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    settings["rope_parameters"]["rope_theta"] = theta
    settings |= {
        "layer_types": kinds,
        "layer_rope_theta": [theta if kind == SLIDING else 0 for kind in kinds],
        "sliding_window": header.get("attention.sliding_window"),
        "qk_scale_factor": scales.pop(),
        "output_multiplier": header.get("logit_scale"),
        "final_logit_softcapping": header.get("final_logit_softcapping"),
    }
    return Translation(
        "muse_glimmer_text",
        settings,
        names=gemma3.GGUF_NORMS | {"self_attn.gate_proj": "attn_gate"},
        rows=paired_rows(settings),
        values=lambda name, values: values - 1 if name.endswith("layernorm.weight") else values,
        spare=query_norms + key_norms,
    )
