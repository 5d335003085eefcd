"""LFM2: a short convolution in most layers, and attention in the rest."""

import dataclasses
from typing import Any

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import FULL, Translation, decoder_settings
from lookup.models.spec import (
    SILU,
    Attention,
    Block,
    Branch,
    Convolution,
    Layer,
    Model,
    Norm,
    ShortConvolution,
)
from lookup.models.tensors import Tensors

GGUF_NAMES = {
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    **{f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")},
}


def describe(config: Config, tensors: Tensors) -> Model:
    def norm(weights: Tensors, module: str, size: int = config.hidden_size) -> Norm:
        return Norm(weights.floats(f"{module}.weight", size), float(config.norm_eps))

    def attention(weights: Tensors) -> Attention:
        without_norms = parts.attention(config, weights, parts.rope(config), output="out_proj")
        size = parts.head_dim(config)
        return dataclasses.replace(
            without_norms, query_norm=norm(weights, "q_layernorm", size), key_norm=norm(weights, "k_layernorm", size)
        )

    def layer(index: int, weights: Tensors) -> Layer:
        kind = config.layer_types[index]
        if kind not in ("conv", "full_attention"):
            raise UnsupportedError(f"layers of type {kind}")
        mixer = convolution(config, weights / "conv") if kind == "conv" else attention(weights / "self_attn")
        mlp = parts.gated_mlp(
            config, weights / "feed_forward", _inner_size(config), names=("w1", "w3", "w2"), function=SILU
        )
        return Layer(
            (Block((Branch(norm(weights, "operator_norm"), mixer),)), Block((Branch(norm(weights, "ffn_norm"), mlp),)))
        )

    return parts.decoder(config, tensors, layer, norm(tensors, "model.embedding_norm"))


def convolution(config: Config, weights: Tensors) -> ShortConvolution:
    hidden = config.hidden_size
    biased = config.conv_bias
    weight = weights.floats("conv.weight", hidden, 1, config.conv_L_cache)[:, 0]
    return ShortConvolution(
        weights.linear("in_proj", 3 * hidden, hidden, biased),
        Convolution(weight, weights.floats("conv.bias", hidden) if biased else None),
        weights.linear("out_proj", hidden, hidden, biased),
    )


def _inner_size(config: Config) -> int:
    size: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return size
    size = 2 * size // 3
    unit = int(config.block_multiple_of)
    if config.block_ffn_dim_multiplier is None:
        return size
    return -(-int(config.block_ffn_dim_multiplier * size) // unit) * unit


def from_gguf(header: Header) -> Translation:
    if header.get("attention.sliding_window", 0):
        raise UnsupportedError("a window in LFM2's attention")
    settings = decoder_settings(header) | gguf_settings(header)
    settings |= {
        "layer_types": [FULL if heads else "conv" for heads in header.get("attention.head_count_kv")],
        "block_auto_adjust_ff_dim": False,
    }
    names = {
        "model.embedding_norm": "token_embd_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
    }
    return Translation("lfm2", settings, GGUF_NAMES | names)


def gguf_settings(header: Header) -> dict[str, Any]:
    return {
        "norm_eps": header.get("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": header.get("shortconv.l_cache"),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in header.tensors),
    }
