"""Qwen3.5 and later, dense or with experts: the gated delta rule in most layers, and gated attention in the rest."""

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
    DeltaRule,
    Experts,
    KeyValues,
    Layer,
    Linear,
    Model,
    Norm,
    Part,
)
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, own: Tensors) -> Layer:
        kind = config.layer_types[index]
        if kind not in ("linear_attention", "full_attention"):
            raise UnsupportedError(f"layers of type {kind}")
        mixer = (
            _attention(config, own / "self_attn") if kind == "full_attention" else _delta(config, own / "linear_attn")
        )
        sparse, second_norm = "moe" in config.model_type, _norm(config, own, "post_attention_layernorm")
        feed_forward = _experts(config, own / "mlp") if sparse else (parts.gated(config, own / "mlp"),)
        first = Block((Branch(_norm(config, own, "input_layernorm"), mixer),))
        return Layer((first, Block(tuple(Branch(second_norm, part) for part in feed_forward))))

    return parts.decoder(config, tensors, layer, _norm(config, tensors, "model.norm"))


def _norm(config: Config, own: Tensors, module: str, size: int | None = None) -> Norm:
    return parts.norm(config, own, module, size, plus=1.0)


def _attention(config: Config, own: Tensors) -> Attention:
    heads, hidden, size, biased = config.num_attention_heads, config.hidden_size, config.head_dim, config.attention_bias
    kv, both = KeyValues(config.num_key_value_heads, size), own.linear("q_proj", 2 * heads * size, hidden, biased)
    # Each head's rows of the query are followed by its rows of the gate.
    biases = (None, None) if both.bias is None else both.bias.view(heads, 2, size).transpose(0, 1).flatten(1)
    query, gate = map(Linear, both.matrix.split(size, size), biases)
    return Attention(
        heads=heads,
        kv=kv,
        scale=size**-0.5,
        query=query,
        key=own.linear("k_proj", kv.heads * size, hidden, biased),
        value=own.linear("v_proj", kv.heads * size, hidden, biased),
        output=own.linear("o_proj", hidden, heads * size, biased),
        rope=parts.rope(config, partial=True),
        query_norm=_norm(config, own, "q_norm", size),
        key_norm=_norm(config, own, "k_norm", size),
        gate=gate,
    )


def _delta(config: Config, own: Tensors) -> DeltaRule:
    if parts.activation(config.hidden_act) != SILU:
        raise UnsupportedError(f"the {config.hidden_act} activation in a recurrent layer")
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    return DeltaRule(
        key_heads=config.linear_num_key_heads,
        value_heads=heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        qkv=own.linear("in_proj_qkv", channels, hidden),
        gate=own.linear("in_proj_z", values, hidden),
        rate=own.linear("in_proj_b", heads, hidden),
        decay=own.linear("in_proj_a", heads, hidden),
        convolution=Convolution(own.floats("conv1d.weight", channels, 1, config.linear_conv_kernel_dim)[:, 0]),
        decay_scale=-own.floats("A_log", heads).exp(),
        decay_bias=own.floats("dt_bias", heads),
        norm=parts.norm(config, own, "norm", config.linear_value_head_dim),
        output=own.linear("out_proj", hidden, values),
    )


def _experts(config: Config, own: Tensors) -> tuple[Part, ...]:
    """The routed experts, and the shared one."""
    count, hidden, function = config.num_experts, config.hidden_size, parts.activation(config.hidden_act)
    each = parts.stacked_experts(own / "experts", count, config.moe_intermediate_size, hidden, function)
    shared = parts.gated(config, own / "shared_expert", config.shared_expert_intermediate_size)
    return (
        Experts(count, config.num_experts_per_tok, own.linear("gate", count, hidden), each),
        dataclasses.replace(shared, share=own.linear("shared_expert_gate", 1, hidden)),
    )
