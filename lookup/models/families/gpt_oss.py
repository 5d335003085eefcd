"""gpt-oss: attention with sinks, and clamped experts whose gate and up rows alternate."""

import dataclasses

from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, expert_settings, layer_types
from lookup.models.spec import (
    MLP,
    Activation,
    Layer,
    Linear,
    Model,
    MoE,
)
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        mixer = weights / "self_attn"
        window = parts.window_of(config, index)
        attention = parts.attention(config, mixer, parts.rope(config), window, config.attention_bias)
        attention = dataclasses.replace(attention, sinks=mixer.floats("sinks", attention.heads))
        return parts.pre_norm_layer(config, weights, attention, _moe(config, weights / "mlp"))

    return parts.decoder(config, tensors, layer)


def _moe(config: Config, weights: Tensors) -> MoE:
    count = config.num_local_experts
    size = config.intermediate_size
    hidden = config.hidden_size
    matrices = weights.matrix("experts.gate_up_proj", count, 2 * size, hidden, transposed=True).split(1, 1)
    biases = weights.floats("experts.gate_up_proj_bias", count, 2 * size).view(-1, 2).T.contiguous()
    gate, up = map(Linear, matrices, biases)
    down = Linear(
        weights.matrix("experts.down_proj", count, hidden, size, transposed=True),
        weights.floats("experts.down_proj_bias", count, hidden).flatten(),
    )
    function = Activation(slope=getattr(config, "swiglu_alpha", 1.702), limit=float(config.swiglu_limit), shift=1.0)
    router = weights.linear("router", count, hidden, biased=True)
    return MoE(count, config.num_experts_per_tok, router, MLP(gate, up, down, function))


def from_gguf(header: Header) -> Translation:
    settings = decoder_settings(header) | expert_settings(header)
    settings |= {"sliding_window": header.get("attention.sliding_window"), "layer_types": layer_types(header, 2)}
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"].setdefault("truncate", False)  # Older files leave this out.
    names = {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }
    return Translation("gpt_oss", settings, names, alternating=True)
