"""Phi-3, which stores q, k and v in one tensor, and gate and up in another."""

from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.header import Header
from lookup.models.gguf.translation import Translation, decoder_settings
from lookup.models.spec import MLP, Attention, KeyValues, Layer, Linear, Model
from lookup.models.tensors import Tensors


def describe(config: Config, tensors: Tensors) -> Model:
    hidden = config.hidden_size
    inner = config.intermediate_size
    heads = config.num_attention_heads
    size = parts.head_dim(config)

    def layer(index: int, weights: Tensors) -> Layer:
        kv = KeyValues(config.num_key_value_heads, size, config.sliding_window)
        function = parts.activation(config.hidden_act)
        sizes = heads * size, kv.heads * size, kv.heads * size
        query, key, value = map(Linear, weights.matrix("self_attn.qkv_proj.weight", sum(sizes), hidden).split(*sizes))
        output = weights.linear("self_attn.o_proj", hidden, heads * size)
        attention = Attention(heads, kv, size**-0.5, query, key, value, output, parts.rope(config, partial=True))
        gate, up = map(Linear, weights.matrix("mlp.gate_up_proj.weight", 2 * inner, hidden).split(inner, inner))
        down = weights.linear("mlp.down_proj", hidden, inner)
        return parts.pre_norm_layer(config, weights, attention, MLP(gate, up, down, function))

    return parts.decoder(config, tensors, layer)


def from_gguf(header: Header) -> Translation:
    settings = decoder_settings(header)
    original = header.get("rope.scaling.original_context_length", settings["max_position_embeddings"])
    settings["sliding_window"] = header.get("attention.sliding_window", 0) or None
    names = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    return Translation("phi3", settings | {"original_max_position_embeddings": original}, names)
