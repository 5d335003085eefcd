"""Qwen3, Qwen3-MoE, and the text models of Qwen3-VL, whose three-part RoPE is the ordinary one on text."""

from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, expert_settings
from lookup.models.spec import (
    Layer,
    Model,
    MoE,
)
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        mixer = weights / "self_attn"
        attention = parts.attention(config, mixer, parts.rope(config), _window(config, index), config.attention_bias)
        attention = parts.with_head_norms(config, mixer, attention)
        feed_forward = (
            _moe(config, weights / "mlp") if _is_sparse(config, index) else parts.gated_mlp(config, weights / "mlp")
        )
        return parts.pre_norm_layer(config, weights, attention, feed_forward)

    return parts.decoder(config, tensors, layer)


def _window(config: Config, layer: int) -> int | None:
    if config.model_type == "qwen3":
        return parts.window_of(config, layer)
    return config.sliding_window if config.model_type == "qwen3_moe" else None


def _is_sparse(config: Config, layer: int) -> bool:
    if "moe" not in config.model_type or not config.num_experts:
        return False
    return layer not in config.mlp_only_layers and not (layer + 1) % config.decoder_sparse_step


def _moe(config: Config, weights: Tensors) -> MoE:
    count = config.num_experts
    hidden = config.hidden_size
    size = config.moe_intermediate_size
    function = parts.activation(config.hidden_act)
    text_only = config.model_type == "qwen3_moe"
    if not text_only and weights.has("experts.down_proj", count, size, hidden):
        each = parts.fused_experts(
            weights / "experts", "gate_up_proj", "down_proj", count, size, hidden, function, transposed=True
        )
    else:
        each = parts.stacked_experts(weights / "experts", count, size, hidden, function)
    router = weights.linear("gate", count, hidden)
    return MoE(count, config.num_experts_per_tok, router, each, normalized=not text_only or config.norm_topk_prob)


def from_gguf(header: Header) -> Translation:
    """A file doesn't say whether the chosen experts' weights are normalized. They are in every published model."""
    settings = decoder_settings(header)
    if not header.get("expert_count", 0):
        return Translation("qwen3", settings)
    dense = [n for n in range(settings["num_hidden_layers"]) if f"blk.{n}.ffn_up.weight" in header.tensors]
    settings |= expert_settings(header) | {"moe_intermediate_size": header.get("expert_feed_forward_length")}
    return Translation("qwen3_moe", settings | {"norm_topk_prob": True, "mlp_only_layers": dense})
