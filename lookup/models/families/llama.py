"""Llama 2 and 3, and SmolLM2 and 3. SmolLM3 leaves RoPE out of some layers, and may have a window."""

from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.spec import Layer, Model
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    smollm3 = config.model_type == "smollm3"

    def layer(index: int, own: Tensors) -> Layer:
        rope = None if smollm3 and not config.no_rope_layers[index] else parts.rope(config)
        window = parts.window_of(config, index) if smollm3 else None
        attention = parts.attention(config, own / "self_attn", rope, window, config.attention_bias)
        return parts.plain_layer(config, own, attention, parts.gated(config, own / "mlp", biased=config.mlp_bias))

    return parts.decoder(config, tensors, layer)
