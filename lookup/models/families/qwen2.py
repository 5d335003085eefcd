"""Qwen2 and Qwen2.5."""

from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings
from lookup.models.spec import Layer, Model
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    def layer(index: int, weights: Tensors) -> Layer:
        rope = parts.rope(config)
        window = parts.window_of(config, index)
        attention = parts.attention(config, weights / "self_attn", rope, window, biased=True, output_biased=False)
        return parts.pre_norm_layer(config, weights, attention, parts.gated_mlp(config, weights / "mlp"))

    return parts.decoder(config, tensors, layer)


def from_gguf(header: Header) -> Translation:
    return Translation("qwen2", decoder_settings(header))
