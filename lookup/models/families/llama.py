"""Llama 2 and 3, and SmolLM2 and 3. SmolLM3 leaves RoPE out of some layers, and may have a window."""

from lookup.models.families import mistral, parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings, paired_rows
from lookup.models.spec import Layer, Model
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    smollm3 = config.model_type == "smollm3"

    def layer(index: int, weights: Tensors) -> Layer:
        rope = None if smollm3 and not config.no_rope_layers[index] else parts.rope(config)
        window = parts.window_of(config, index) if smollm3 else None
        attention = parts.attention(config, weights / "self_attn", rope, window, config.attention_bias)
        return parts.pre_norm_layer(
            config, weights, attention, parts.gated_mlp(config, weights / "mlp", biased=config.mlp_bias)
        )

    return parts.decoder(config, tensors, layer)


def from_gguf(header: Header) -> Translation:
    """llama.cpp calls Mistral and Mixtral `llama` too, and keeps no window for them."""
    if header.get("expert_count", 0):
        return mistral.from_gguf(header)
    settings = decoder_settings(header)
    if header.architecture == "smollm3":
        rotates = [(layer + 1) % 4 != 0 for layer in range(settings["num_hidden_layers"])]
        settings["no_rope_layers"] = list(map(int, header.get("attention.rope_pattern", rotates)))
    return Translation(header.architecture, settings, rows=paired_rows(settings))
