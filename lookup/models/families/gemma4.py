"""Gemma 4: a head size for each type of layer, shared keys and values, per-layer embeddings, and experts."""

import dataclasses

import torch

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.spec import (
    Attention,
    Block,
    Branch,
    Experts,
    KeyValues,
    Layer,
    LayerEmbedding,
    LayerEmbeddings,
    Model,
    Norm,
)
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    latest: dict[str, KeyValues] = {}  # by the type of layer
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers

    def layer(index: int, own: Tensors) -> Layer:
        kind, shares = config.layer_types[index], index >= first_sharing
        if shares and kind not in latest:
            raise UnsupportedError("layers that read another model's keys and values")
        attention = _attention(
            config.per_layer_config[index], own / "self_attn", index, latest[kind] if shares else None
        )
        latest[kind] = attention.kv
        mixer = Branch(parts.norm(config, own, "input_layernorm"), attention)
        blocks = [
            Block((mixer,), parts.norm(config, own, "post_attention_layernorm")),
            _feed_forward(config, own, shares),
        ]
        if size := _entry_size(config):
            hidden, function = config.hidden_size, parts.activation(config.hidden_activation)
            gate, down = (
                own.linear("per_layer_input_gate", size, hidden),
                own.linear("per_layer_projection", hidden, size),
            )
            branch = Branch(None, LayerEmbedding(index, gate, down, function))
            blocks.append(Block((branch,), parts.norm(config, own, "post_per_layer_input_norm")))
        return Layer(tuple(blocks), float(own.floats("layer_scalar", 1)))

    return dataclasses.replace(
        parts.decoder(config, tensors, layer, varying=("head_dim", "num_key_value_heads")),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        layer_embeddings=_layer_embeddings(config, tensors / "model") if _entry_size(config) else None,
    )


def _entry_size(config: Config) -> int:
    return getattr(config, "hidden_size_per_layer_input", None) or 0


def _attention(config: Config, own: Tensors, layer: int, shared: KeyValues | None) -> Attention:
    """`config` is the layer's own."""
    heads, hidden, size, biased = config.num_attention_heads, config.hidden_size, config.head_dim, config.attention_bias
    kv = shared or KeyValues(config.num_key_value_heads, size, parts.window_of(config, layer))
    reader = Attention(
        heads=heads,
        kv=kv,
        scale=1.0,
        query=own.linear("q_proj", heads * size, hidden, biased),
        key=None,
        value=None,
        output=own.linear("o_proj", hidden, heads * size, biased),
        rope=parts.rope(config, config.layer_types[layer]),
        query_norm=parts.norm(config, own, "q_norm", size),
    )
    if shared:
        return reader
    keys_are_values = config.attention_k_eq_v and kv.window is None
    return dataclasses.replace(
        reader,
        key=own.linear("k_proj", kv.heads * size, hidden, biased),
        value=None if keys_are_values else own.linear("v_proj", kv.heads * size, hidden, biased),
        key_norm=parts.norm(config, own, "k_norm", size),
        value_norm=Norm(torch.ones(size), float(config.rms_norm_eps)),
    )


def _feed_forward(config: Config, own: Tensors, shares: bool) -> Block:
    def norm(module: str) -> Norm:
        return parts.norm(config, own, module)

    hidden, function = config.hidden_size, parts.activation(config.hidden_activation)
    size = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
    dense = Branch(norm("pre_feedforward_layernorm"), parts.gated(config, own / "mlp", size, function=function))
    if not getattr(config, "enable_moe_block", False):
        return Block((dense,), norm("post_feedforward_layernorm"))
    count = config.num_experts
    experts = Experts(
        count=count,
        top=config.top_k_experts,
        router=own.linear("router.proj", count, hidden),
        experts=parts.stacked_experts(own / "experts", count, config.moe_intermediate_size, hidden, function),
        router_norm=Norm(own.floats("router.scale", hidden) * hidden**-0.5, float(config.rms_norm_eps)),
        scales=own.floats("router.per_expert_scale", count),
    )
    dense = dataclasses.replace(dense, post_norm=norm("post_feedforward_layernorm_1"))
    sparse = Branch(norm("pre_feedforward_layernorm_2"), experts, norm("post_feedforward_layernorm_2"))
    return Block((dense, sparse), norm("post_feedforward_layernorm"))


def _layer_embeddings(config: Config, own: Tensors) -> LayerEmbeddings:
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise UnsupportedError("per-layer embeddings for only a part of the vocabulary")
    size = _entry_size(config)
    width = config.num_hidden_layers * size
    return LayerEmbeddings(
        table=own.matrix("embed_tokens_per_layer.weight", config.vocab_size_per_layer_input, width),
        table_scale=size**0.5,
        projection=own.linear("per_layer_model_projection", width, config.hidden_size),
        projection_scale=config.hidden_size**-0.5,
        norm=parts.norm(config, own, "per_layer_projection_norm", size),
        scale=0.5**0.5,
    )
