"""Granite and Granite-MoE: Llama's layers, with four multipliers."""

import dataclasses

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, expert_settings, paired_rows
from lookup.models.spec import (
    Layer,
    Model,
    MoE,
    Part,
)
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, own: Tensors) -> Layer:
        attention = parts.attention(config, own / "self_attn", parts.rope(config), biased=config.attention_bias)
        attention = dataclasses.replace(attention, scale=float(config.attention_multiplier))
        if config.model_type == "granitemoe":
            feed_forward: Part = _experts(config, own / "block_sparse_moe")
        else:
            feed_forward = parts.gated(config, own / "mlp", biased=config.mlp_bias)
        return parts.plain_layer(config, own, attention, feed_forward, float(config.residual_multiplier))

    model, scale = parts.decoder(config, tensors, layer), float(config.embedding_multiplier)
    return dataclasses.replace(model, embedding_scale=scale, logit_scale=1 / config.logits_scaling)


def _experts(config: Config, own: Tensors) -> MoE:
    count, hidden = config.num_local_experts, config.hidden_size
    shape = count, config.intermediate_size, hidden, parts.activation(config.hidden_act)
    if own.has("router.weight"):  # the names that transformers uses in memory
        router, each = own.linear("router", count, hidden), parts.stacked_experts(own / "experts", *shape)
    else:
        router = own.linear("router.layer", count, hidden)
        each = parts.fused_experts(own, "input_linear.weight", "output_linear.weight", *shape)
    return MoE(count, config.num_experts_per_tok, router, each)


def from_gguf(header: Header) -> Translation:
    settings, sparse = decoder_settings(header), header.get("expert_count", 0)
    settings |= {
        "attention_multiplier": header.get("attention.scale", settings["head_dim"] ** -0.5),
        "embedding_multiplier": header.get("embedding_scale", 1.0),
        "residual_multiplier": header.get("residual_scale", 1.0),
        "logits_scaling": header.get("logit_scale", 1.0),
        **(expert_settings(header) if sparse else {}),
    }
    if not header.get("rope.scaling.finetuned", True):
        raise UnsupportedError("Granite without RoPE")
    names = {
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    }
    return Translation("granitemoe" if sparse else "granite", settings, names, paired_rows(settings))
