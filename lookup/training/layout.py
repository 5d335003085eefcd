"""A head in EAGLE-3's published layout. It has no embedding and no output head, since it shares the model's."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from lookup.models.gguf.translation import SLIDING
from lookup.models.spec import Model
from lookup.training.head import Head
from lookup.training.whitening import EPSILON

Weights = dict[str, torch.Tensor]  # by EAGLE-3's names

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
_WIDTH = 2  # of the MLP, over the model's hidden size
_HEAD_DIM = 64
_SELF_SCORE = 64.0


def new_config(target: Model, max_model_len: int) -> dict[str, Any]:
    depth = len(target.layers)
    head_dim = math.gcd(target.hidden, _HEAD_DIM)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": target.vocab_size,
        "draft_vocab_size": target.vocab_size,
        "hidden_size": target.hidden,
        "intermediate_size": _WIDTH * target.hidden,
        "hidden_act": "silu",
        "num_hidden_layers": 1,
        "num_attention_heads": target.hidden // head_dim,
        "num_key_value_heads": target.hidden // head_dim,
        "head_dim": head_dim,
        "layer_types": [SLIDING],
        "sliding_window": 1,
        "max_position_embeddings": max_model_len,
        "rope_theta": 10000.0,
        "rms_norm_eps": EPSILON,
        "tie_word_embeddings": False,
        "norm_before_fc": True,
        "norm_before_residual": True,
        TAPS_KEY: sorted({depth // 2, depth - max(depth // 10, 1), depth}),
    }


@torch.no_grad()
def stored_weights(head: Head, config: Mapping[str, Any]) -> Weights:
    """The queries and keys are for engines that ignore the window. They make a token attend to itself all the same.

    Both are the whitened embedding, whose product with another token's is much smaller than with its own.
    """
    embedding = head.embedding_whitening
    [values] = embedding.matrices()
    [whitened] = embedding.matrices(power=0.5)
    queries = whitened * math.sqrt(_SELF_SCORE / math.sqrt(config["head_dim"]))
    reads_no_state = torch.zeros_like(values)
    gate, up = head.gate_up.chunk(2)
    weights = {
        "input_norm": head.tap_whitening.scales,
        "fc": head.tap_whitening.fold(head.from_taps),
        "midlayer.input_layernorm": embedding.scales,
        "midlayer.hidden_norm": head.state_scales,
        "midlayer.self_attn.q_proj": torch.cat([queries, reads_no_state], 1),
        "midlayer.self_attn.k_proj": torch.cat([queries, reads_no_state], 1),
        "midlayer.self_attn.v_proj": torch.cat([values, reads_no_state], 1),
        "midlayer.self_attn.o_proj": head.from_embedding,
        "midlayer.post_attention_layernorm": torch.ones_like(head.state_scales),
        "midlayer.mlp.gate_proj": gate,
        "midlayer.mlp.up_proj": up,
        "midlayer.mlp.down_proj": head.down,
        "norm": head.output_scales * head.output_size,
    }
    return {f"{name}.weight": each.to("cpu", torch.bfloat16).contiguous() for name, each in weights.items()}


@torch.no_grad()
def load_weights(head: Head, weights: Weights) -> None:
    """The head may have other whitenings than the one that was stored."""

    def stored(name: str) -> torch.Tensor:
        return weights[f"{name}.weight"].to(head.down)

    from_embedding = stored("midlayer.self_attn.o_proj") @ stored("midlayer.self_attn.v_proj").chunk(2, 1)[0]
    head.from_taps.copy_(head.tap_whitening.unfold(stored("fc"), stored("input_norm")))
    head.from_embedding.copy_(head.embedding_whitening.unfold(from_embedding, stored("midlayer.input_layernorm")))
    head.state_scales.copy_(stored("midlayer.hidden_norm"))
    head.gate_up.copy_(torch.cat([stored("midlayer.mlp.gate_proj"), stored("midlayer.mlp.up_proj")]))
    head.down.copy_(stored("midlayer.mlp.down_proj"))
    head.output_scales.copy_(stored("norm") / head.output_size)
