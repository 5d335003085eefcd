"""LFM2: a short convolution in most layers, and attention in the rest."""

import dataclasses

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.families.parts import Config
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


def describe(config: Config, tensors: Tensors) -> Model:
    def norm(own: Tensors, module: str, size: int = config.hidden_size) -> Norm:
        return Norm(own.floats(f"{module}.weight", size), float(config.norm_eps))

    def attention(own: Tensors) -> Attention:
        plain, size = parts.attention(config, own, parts.rope(config), output="out_proj"), parts.head_dim(config)
        return dataclasses.replace(
            plain, query_norm=norm(own, "q_layernorm", size), key_norm=norm(own, "k_layernorm", size)
        )

    def layer(index: int, own: Tensors) -> Layer:
        kind = config.layer_types[index]
        if kind not in ("conv", "full_attention"):
            raise UnsupportedError(f"layers of type {kind}")
        mixer = _convolution(config, own / "conv") if kind == "conv" else attention(own / "self_attn")
        mlp = parts.gated(config, own / "feed_forward", _inner_size(config), names=("w1", "w3", "w2"), function=SILU)
        return Layer(
            (Block((Branch(norm(own, "operator_norm"), mixer),)), Block((Branch(norm(own, "ffn_norm"), mlp),)))
        )

    return parts.decoder(config, tensors, layer, norm(tensors, "model.embedding_norm"))


def _convolution(config: Config, own: Tensors) -> ShortConvolution:
    hidden, biased = config.hidden_size, config.conv_bias
    weight = own.floats("conv.weight", hidden, 1, config.conv_L_cache)[:, 0]
    return ShortConvolution(
        own.linear("in_proj", 3 * hidden, hidden, biased),
        Convolution(weight, own.floats("conv.bias", hidden) if biased else None),
        own.linear("out_proj", hidden, hidden, biased),
    )


def _inner_size(config: Config) -> int:
    size: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return size
    size, unit = 2 * size // 3, int(config.block_multiple_of)
    if config.block_ffn_dim_multiplier is None:
        return size
    return -(-int(config.block_ffn_dim_multiplier * size) // unit) * unit
