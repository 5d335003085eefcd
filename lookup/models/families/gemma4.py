"""Gemma 4: a head size for each type of layer, shared keys and values, per-layer embeddings, and experts."""

import dataclasses

import numpy as np
import torch

from lookup.errors import UnsupportedError
from lookup.models.families import gemma3, parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import FULL, Translation, largest, numbers
from lookup.models.spec import (
    Attention,
    Block,
    Branch,
    KeyValues,
    Layer,
    LayerEmbedding,
    LayerEmbeddings,
    Model,
    MoE,
    Norm,
)
from lookup.models.tensors import Tensors

_GGUF_NAMES = gemma3.GGUF_NORMS | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def describe(config: Config, tensors: Tensors) -> Model:
    latest: dict[str, KeyValues] = {}  # by the type of layer
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers

    def layer(index: int, weights: Tensors) -> Layer:
        kind = config.layer_types[index]
        shares = index >= first_sharing
        if shares and kind not in latest:
            raise UnsupportedError("layers that read another model's keys and values")
        if not shares:
            own = config.per_layer_config[index]
            latest[kind] = KeyValues(own.num_key_value_heads, own.head_dim, parts.window_of(config, index))
        return describe_layer(config, weights, index, latest[kind], shares)

    return dataclasses.replace(
        parts.decoder(config, tensors, layer, varying=("head_dim", "num_key_value_heads")),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        layer_embeddings=_layer_embeddings(config, tensors / "model") if _entry_size(config) else None,
    )


def describe_layer(
    config: Config, weights: Tensors, index: int, kv: KeyValues, shares: bool, narrower_window: int | None = None
) -> Layer:
    """A layer that `shares` only reads `kv`."""
    attention = _attention(config.per_layer_config[index], weights / "self_attn", index, kv, shares)
    attention = dataclasses.replace(attention, narrower_window=narrower_window)
    mixer = Branch(parts.norm(config, weights, "input_layernorm"), attention)
    blocks = [
        Block((mixer,), parts.norm(config, weights, "post_attention_layernorm")),
        _feed_forward(config, weights, shares),
    ]
    if size := _entry_size(config):
        hidden = config.hidden_size
        function = parts.activation(config.hidden_activation)
        gate = weights.linear("per_layer_input_gate", size, hidden)
        down = weights.linear("per_layer_projection", hidden, size)
        branch = Branch(None, LayerEmbedding(index, gate, down, function))
        blocks.append(Block((branch,), parts.norm(config, weights, "post_per_layer_input_norm")))
    return Layer(tuple(blocks), float(weights.floats("layer_scalar", 1)))


def _entry_size(config: Config) -> int:
    return getattr(config, "hidden_size_per_layer_input", None) or 0


def _attention(config: Config, weights: Tensors, layer: int, kv: KeyValues, shares: bool) -> Attention:
    """`config` is the layer's own."""
    heads = config.num_attention_heads
    hidden = config.hidden_size
    size = config.head_dim
    biased = config.attention_bias
    reader = Attention(
        heads=heads,
        kv=kv,
        scale=1.0,
        query=weights.linear("q_proj", heads * size, hidden, biased),
        key=None,
        value=None,
        output=weights.linear("o_proj", hidden, heads * size, biased),
        rope=parts.rope(config, config.layer_types[layer]),
        query_norm=parts.norm(config, weights, "q_norm", size),
    )
    if shares:
        return reader
    keys_are_values = config.attention_k_eq_v and kv.window is None
    return dataclasses.replace(
        reader,
        key=weights.linear("k_proj", kv.heads * size, hidden, biased),
        value=None if keys_are_values else weights.linear("v_proj", kv.heads * size, hidden, biased),
        key_norm=parts.norm(config, weights, "k_norm", size),
        value_norm=Norm(torch.ones(size), float(config.rms_norm_eps)),
    )


def _feed_forward(config: Config, weights: Tensors, shares: bool) -> Block:
    def norm(module: str) -> Norm:
        return parts.norm(config, weights, module)

    hidden = config.hidden_size
    function = parts.activation(config.hidden_activation)
    size = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
    dense = Branch(norm("pre_feedforward_layernorm"), parts.gated_mlp(config, weights / "mlp", size, function=function))
    if not getattr(config, "enable_moe_block", False):
        return Block((dense,), norm("post_feedforward_layernorm"))
    count = config.num_experts
    experts = MoE(
        count=count,
        top=config.top_k_experts,
        router=weights.linear("router.proj", count, hidden),
        experts=parts.stacked_experts(weights / "experts", count, config.moe_intermediate_size, hidden, function),
        router_norm=Norm(weights.floats("router.scale", hidden) * hidden**-0.5, float(config.rms_norm_eps)),
        scales=weights.floats("router.per_expert_scale", count),
    )
    dense = dataclasses.replace(dense, post_norm=norm("post_feedforward_layernorm_1"))
    sparse = Branch(norm("pre_feedforward_layernorm_2"), experts, norm("post_feedforward_layernorm_2"))
    return Block((dense, sparse), norm("post_feedforward_layernorm"))


def _layer_embeddings(config: Config, weights: Tensors) -> LayerEmbeddings:
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise UnsupportedError("per-layer embeddings for only a part of the vocabulary")
    size = _entry_size(config)
    width = config.num_hidden_layers * size
    return LayerEmbeddings(
        table=weights.matrix("embed_tokens_per_layer.weight", config.vocab_size_per_layer_input, width),
        table_scale=size**0.5,
        projection=weights.linear("per_layer_model_projection", width, config.hidden_size),
        projection_scale=config.hidden_size**-0.5,
        norm=parts.norm(config, weights, "per_layer_projection_norm", size),
        scale=0.5**0.5,
    )


def from_gguf(header: Header) -> Translation:
    settings = gemma3.gguf_settings(header)
    layers = header.get("block_count")

    def by_layer(key: str) -> list[int]:
        return value if isinstance(value := header.get(key), list) else [value] * layers

    sizes = by_layer("feed_forward_length")
    kv_heads = by_layer("attention.head_count_kv")
    sharing = header.get("attention.shared_kv_layers", 0)
    full = settings["layer_types"].index(FULL)
    # llama.cpp marks the dimensions that don't rotate by dividing their frequency by a huge number.
    rotating = np.mean(np.array(numbers(header, "rope_freqs.weight")) == 1)
    theta = header.get("rope.freq_base")
    settings["rope_parameters"][FULL] = {
        "rope_type": "proportional",
        "rope_theta": theta,
        "partial_rotary_factor": float(rotating),
    }
    full_layer = {"head_dim": header.get("attention.key_length"), "num_key_value_heads": kv_heads[full]}
    settings |= {
        "head_dim": header.get("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {n: full_layer for n, kind in enumerate(settings["layer_types"]) if kind == FULL},
        "attention_k_eq_v": not any(f"blk.{full}.attn_{part}.weight" in header.tensors for part in ("v", "qkv")),
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "num_kv_shared_layers": sharing,
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
    }
    if count := header.get("expert_count", 0):
        settings |= {"enable_moe_block": True, "num_experts": count, "top_k_experts": header.get("expert_used_count")}
        settings["moe_intermediate_size"] = largest(header.get("expert_feed_forward_length"))
    spare = [f"blk.{n}.attn_{part}.weight" for n in range(layers - sharing, layers) for part in ("k", "v", "k_norm")]
    return Translation("gemma4_text", settings, _GGUF_NAMES, spare=spare)
