"""GLM-4.5 and later: partial RoPE, and after a few dense layers, experts with a sigmoid router and a shared one."""

from lookup.models.families import parts, sigmoid_router
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings
from lookup.models.spec import Layer, Model, Part
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        return describe_layer(config, weights, sparse=index >= config.first_k_dense_replace)

    return parts.decoder(config, tensors, layer)


def describe_layer(config: Config, weights: Tensors, sparse: bool) -> Layer:
    mixer = weights / "self_attn"
    rope = parts.rope(config, partial=True)
    attention = parts.attention(config, mixer, rope, biased=config.attention_bias, output_biased=False)
    if config.use_qk_norm:
        attention = parts.with_head_norms(config, mixer, attention)
    feed_forward = _moe(config, weights / "mlp") if sparse else parts.gated_mlp(config, weights / "mlp")
    return parts.pre_norm_layer(config, weights, attention, feed_forward)


def _moe(config: Config, weights: Tensors) -> tuple[Part, ...]:
    """The routed experts, and the shared ones as one MLP."""
    size = config.moe_intermediate_size
    function = parts.activation(config.hidden_act)
    each = parts.stacked_experts(weights / "experts", config.n_routed_experts, size, config.hidden_size, function)
    routed = sigmoid_router.describe(config, weights, each)
    if not config.n_shared_experts:
        return (routed,)
    return routed, parts.gated_mlp(config, weights / "shared_experts", size * config.n_shared_experts)


def from_gguf(header: Header) -> Translation:
    settings = decoder_settings(header) | sigmoid_router.gguf_settings(header)
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    settings |= {
        "partial_rotary_factor": settings["rope_parameters"]["partial_rotary_factor"],
        "n_shared_experts": header.get("expert_shared_count"),
        "first_k_dense_replace": header.get("leading_dense_block_count", 0),
        "use_qk_norm": any(name.endswith(".attn_q_norm.weight") for name in header.tensors),
    }
    names = {"post_attention_layernorm": "post_attention_norm", **sigmoid_router.gguf_names("mlp")}
    return Translation("glm4_moe", settings, names)
