"""LFM3: LFM2 with sliding windows, a gate for each head of attention, and a norm after each part too."""

import dataclasses
import math
from typing import Any

from lookup.errors import UnsupportedError
from lookup.models.families import lfm2, parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import FULL, SLIDING, Translation, decoder_settings, layer_types, numbers
from lookup.models.spec import SILU, Attention, Block, Branch, Layer, Model, Part
from lookup.models.tensors import Tensors

_GGUF_NAMES = lfm2.GGUF_NAMES | {
    "model.embedding_norm": "output_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
}
_UNROTATED = 1e20  # A file divides the frequencies of the dimensions that don't rotate by more than this.


def describe(config: Config, tensors: Tensors) -> Model:
    def block(weights: Tensors, norm: str, part: Part) -> Block:
        post_norm = parts.norm(config, weights, f"post_{norm}") if config.use_sandwich_norm else None
        return Block((Branch(parts.norm(config, weights, norm), part),), post_norm)

    def layer(index: int, weights: Tensors) -> Layer:
        if config.layer_types[index] == "conv":
            mixer: Part = lfm2.convolution(config, weights / "conv")
        else:
            mixer = _attention(config, weights / "self_attn", index)
        mlp = parts.gated_mlp(config, weights / "feed_forward", names=("w1", "w3", "w2"), function=SILU)
        return Layer((block(weights, "operator_norm", mixer), block(weights, "ffn_norm", mlp)))

    return parts.decoder(config, tensors, layer, parts.norm(config, tensors, "model.embedding_norm"))


def _attention(config: Config, weights: Tensors, layer: int) -> Attention:
    window = parts.window_of(config, layer)
    rope = parts.rope(config, config.layer_types[layer])
    attention = parts.attention(config, weights, rope, window, config.attention_bias)
    attention = parts.with_head_norms(config, weights, attention)
    if not config.use_attention_gate:
        return attention
    name = "gate_proj" if weights.has("gate_proj.weight") else "g_proj"  # as published, or as transformers renames it
    return dataclasses.replace(attention, gate=weights.linear(name, attention.heads, config.hidden_size))


def from_gguf(header: Header) -> Translation:
    kinds = zip(layer_types(header, 1), header.get("attention.head_count_kv"), strict=True)
    settings = decoder_settings(header) | lfm2.gguf_settings(header)
    settings |= {
        "layer_types": [kind if heads else "conv" for kind, heads in kinds],
        "sliding_window": header.get("attention.sliding_window", 0) or None,
        "rope_parameters": _gguf_rope(header),
        "use_sandwich_norm": any(name.endswith(".post_ffw_norm.weight") for name in header.tensors),
        "use_attention_gate": any(name.endswith(".attn_gate.weight") for name in header.tensors),
    }
    return Translation("lfm3", settings, _GGUF_NAMES)


def _gguf_rope(header: Header) -> dict[str, Any]:
    divisors = numbers(header, "rope_freqs.weight")
    rotated = divisors.count(1.0)
    is_scaled = header.get("rope.scaling.type", "none") != "none"
    if is_scaled or any(divisor < _UNROTATED for divisor in divisors[rotated:]):
        raise UnsupportedError("scaled RoPE in LFM3")
    fraction = math.nextafter(rotated / len(divisors), 1)  # Its readers round down.
    return {
        SLIDING: {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", 1e4)},
        FULL: {
            "rope_type": "proportional",
            "rope_theta": header.get("rope.freq_base"),
            "partial_rotary_factor": fraction,
        },
    }
