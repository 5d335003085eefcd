"""Tiny targets with a drafter of each kind, saved as they are published.

Every random weight follows from its tensor's name, so files that were made from these stay valid. Every row is a whole
number of blocks, so that they can be quantized.
"""

import json
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests.support import oracles
from tests.support.folders import change_json, change_tensors
from tests.support.models import VOCAB_SIZE, WINDOW, WRAPPED, save_tiny_model
from tests.support.oracles import BLOCK_SIZE, HIDDEN, MASK_TOKEN

KINDS = ("draft model", "MTP", "assistant", "DFlash", "DSpark", "EAGLE-3")  # as in `Drafter.kind`
HEADS = KINDS[1:]
# More pairs, by their kind, with the formats and the features that those above lack. They have no oracles.
VARIANTS = {
    "padded draft model": "draft model",  # a larger vocabulary than the target's, and a sliding layer
    "unpadded draft model": "draft model",  # a smaller one
    "MTP with experts": "MTP",  # not inside a vision model
    "GLM MTP": "MTP",  # a layer after the target's last, with copies of its embedding and its head
    "Nemotron-H MTP": "MTP",  # latent experts, and a target with Mamba-2
    "unified assistant": "assistant",  # The target's keys are its values.
    "sliding DFlash": "DFlash",  # a causal sliding layer, scales, a cap, and a tap after the final norm
    "speculators DFlash": "DFlash",  # a sliding layer that is not causal, and a smaller vocabulary
    "Muse Glimmer assistant": "DFlash",  # The target norms its embeddings, and the head doesn't.
    "LFM DSpark": "DSpark",  # interleaved RoPE, and a target with convolutions
    "gated DSpark": "DSpark",  # The first guess is the second node's.
    "original EAGLE-3": "EAGLE-3",  # the usual taps of 8 layers, and the target's embedding
    "normed EAGLE-3": "EAGLE-3",  # two of Qwen3's layers, a norm for each tap, and feedback from after the norm
}
DRAFT_VOCAB_SIZE = 160
MARKOV_RANK = 32

_SLIDING = ["sliding_attention", "full_attention"]
_WIDTHS = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_attention_heads": 4}
_NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
_QWEN3_5 = {"head_dim": 32, "linear_value_head_dim": 16, "mtp_num_hidden_layers": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LAYERS = {
    "model_type": "qwen3",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e3,
}
_ONE_LLAMA_LAYER = _LAYERS | {"model_type": "llama", "num_hidden_layers": 1}
_WINDOWED = {"layer_types": _SLIDING, "use_sliding_window": True, "sliding_window": WINDOW}


class Pair(NamedTuple):
    target: Path
    drafter: Path | None  # None where the head is in the target's checkpoint


def save_tiny_pair(folder, kind, oracle=None):
    """`kind` is one of `KINDS` or `VARIANTS`. The weights are random, unless `oracle` is "tokens" or "hidden".

    With an oracle, the target continues `oracles.oracle_text`, and the drafter is right about it. The first kind
    reads only tokens, and the second, which is for `HEADS`, only the target's hidden states.
    """
    if oracle and (oracle not in ("tokens", "hidden") or kind not in (HEADS if oracle == "hidden" else KINDS)):
        raise ValueError(f"There is no {oracle!r} oracle for {kind!r}.")
    savers = {
        "draft model": _save_draft_model,
        "MTP": _save_mtp,
        "assistant": _save_assistant,
        "DFlash": _save_block,
        "DSpark": _save_block,
        "EAGLE-3": _save_eagle3,
        "GLM MTP": _save_glm_mtp,
        "Nemotron-H MTP": _save_nemotron_mtp,
        "Muse Glimmer assistant": _save_muse_assistant,
        "LFM DSpark": _save_lfm_dspark,
    }
    general = VARIANTS.get(kind, kind)
    save = savers.get(kind, savers[general])
    pair = Pair(Path(folder) / "target", None if general == "MTP" else Path(folder) / "drafter")
    save(pair, kind, oracle)
    if oracle:
        oracles.set_weights(pair, kind, oracle)
    return pair


def describe_pair(pair, quantization=None):
    """The target's `Checkpoint` and `Model`, and the `Drafter`."""
    from lookup.models.checkpoint import Checkpoint
    from lookup.models.drafters.discovery import find_drafter
    from lookup.progress import silent

    target, drafter = pair
    checkpoint = Checkpoint(str(target), target, quantization)
    model = checkpoint.describe()
    return checkpoint, model, find_drafter(checkpoint, drafter and str(drafter), silent).describe(model)


def _random(name, shape, seed, norms=1.0):
    """`norms` is the weight with which a norm changes nothing."""
    noise = np.random.RandomState(zlib.crc32(f"{seed} {name}".encode())).standard_normal(shape)
    if name.endswith("A_log"):
        values = 0.5 * noise - 4
    elif len(shape) > 1:
        values = noise * 1.2 * shape[-1] ** -0.5
    elif name.endswith("bias"):
        values = 0.2 * noise
    else:
        values = 0.2 * noise + (1.0 if "linear_attn" in name else norms)
    return torch.tensor(values).to(torch.bfloat16)


def _randomize(folder, norms=1.0):
    def change(tensors):
        floats = {name: tuple(each.shape) for name, each in tensors.items() if each.is_floating_point() and each.ndim}
        return tensors | {name: _random(name, shape, folder.name, norms) for name, shape in floats.items()}

    change_tensors(folder, change)


def _save_model(folder, family, settings, oracle=None):
    settings = _WIDTHS | settings | (oracles.target_settings(family) if oracle else {})
    save_tiny_model(folder, family, settings=settings)
    if family in WRAPPED and oracle:
        change_json(folder / "config.json", tie_word_embeddings=False)
        head = torch.zeros(oracles.ORACLE_VOCAB_SIZE, HIDDEN, dtype=torch.bfloat16)
        change_tensors(folder, lambda old: old if any("lm_head" in n for n in old) else old | {"lm_head.weight": head})
    _randomize(folder, norms=0.0 if family.startswith(("qwen3.5", "muse-glimmer")) else 1.0)


def _save_draft_model(pair, kind, oracle):
    _save_model(pair.target, "llama", {"vocab_size": 272} if kind == "unpadded draft model" else {}, oracle)
    if kind == "padded draft model":
        _save_model(pair.drafter, "qwen3", _NARROW | {"vocab_size": 264, "tie_word_embeddings": True})
    else:
        _save_model(pair.drafter, "llama", {} if oracle else _NARROW, oracle)


def _save_mtp(pair, kind, oracle):
    if kind == "MTP":
        _save_model(pair.target, "qwen3.5", _QWEN3_5, oracle)
    else:
        _save_model(pair.target, "qwen3.5-moe", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32})
    shapes = {f"mtp.{norm}.weight": (HIDDEN,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["mtp.fc.weight"] = (HIDDEN, 2 * HIDDEN)
    shapes |= _layer_like(load_file(pair.target / "model.safetensors"), 1, "mtp.layers.0")  # with full attention
    head = {name: _random(name, shape, "drafter", norms=0.0) for name, shape in shapes.items()}
    change_tensors(pair.target, lambda tensors: tensors | head)


def _layer_like(tensors, layer, prefix):
    """The shapes of one of the target's layers, under another prefix."""
    found = ((re.search(rf"\.layers\.{layer}\.(.*)", name), tensor) for name, tensor in tensors.items())
    return {f"{prefix}.{name[1]}": tuple(tensor.shape) for name, tensor in found if name}


def _fusion_shapes(prefix):
    shapes = {f"{prefix}.{norm}.weight": (HIDDEN,) for norm in ("enorm", "hnorm")}
    return shapes | {f"{prefix}.eh_proj.weight": (HIDDEN, 2 * HIDDEN)}


def _save_glm_mtp(pair, kind, oracle):
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    _save_model(pair.target, "glm4-moe", experts | {"moe_intermediate_size": 32, "num_hidden_layers": 2})
    change_json(pair.target / "config.json", num_nextn_predict_layers=1)
    stored = load_file(pair.target / "model.safetensors")
    layer = "model.layers.2"
    shapes = _layer_like(stored, 1, layer) | _fusion_shapes(layer) | {f"{layer}.shared_head.norm.weight": (HIDDEN,)}
    head = {name: _random(name, shape, "drafter") for name, shape in shapes.items()}
    head[f"{layer}.embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
    head[f"{layer}.shared_head.head.weight"] = stored["lm_head.weight"].clone()
    change_tensors(pair.target, lambda tensors: tensors | head)


def _save_nemotron_mtp(pair, kind, oracle):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "moe_latent_size": 32}
    settings = {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 32, "vocab_size": 264}
    _save_model(pair.target, "nemotron-h-moe", experts | settings | {"num_nextn_predict_layers": 1})
    stored = load_file(pair.target / "model.safetensors")
    shapes = _layer_like(stored, 1, "mtp.layers.0") | _layer_like(stored, 2, "mtp.layers.1")
    shapes |= _fusion_shapes("mtp.layers.0") | {"mtp.layers.1.final_layernorm.weight": (HIDDEN,)}
    head = {name: _random(name, shape, "drafter") for name, shape in shapes.items()}
    change_tensors(pair.target, lambda tensors: tensors | head)


def _save_muse_assistant(pair, kind, oracle):
    _save_model(pair.target, "muse-glimmer", {"num_hidden_layers": 3})
    shape = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = AutoConfig.for_model(
        "muse_glimmer_assistant",
        **{key: _LAYERS[key] for key in (*shape, "head_dim")},
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        sliding_window=WINDOW,
        block_size=BLOCK_SIZE,
        mask_token_id=MASK_TOKEN,
        target_layer_ids=[0, 1],
    )
    AutoModel.from_config(config).to(torch.bfloat16).save_pretrained(pair.drafter)
    _randomize(pair.drafter)


def _save_lfm_dspark(pair, kind, oracle):
    _save_model(pair.target, "lfm2", {})
    shapes = {"fc.weight": (HIDDEN, 2 * HIDDEN), "hidden_norm.weight": (HIDDEN,), "norm.weight": (HIDDEN,)}
    shapes |= _layer_shapes("layers.0", _LAYERS, HIDDEN)
    shapes |= {f"markov_head.markov_w{index}.weight": (VOCAB_SIZE, MARKOV_RANK) for index in (1, 2)}
    settings = {
        "architectures": ["Lfm2DSparkDraftModel"],
        "num_hidden_layers": 1,
        "block_size": BLOCK_SIZE,
        "markov_rank": MARKOV_RANK,
        "markov_head_type": "vanilla",
        "rope_is_neox_style": False,
        "sample_from_anchor": True,
        "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 1]},
    }
    _save_head(pair.drafter, _LAYERS | settings, shapes)


def _save_assistant(pair, kind, oracle):
    unified = kind == "unified assistant"
    prefix = "gemma4_unified" if unified else "gemma4"
    entries = {} if unified else {"hidden_size_per_layer_input": 32}
    _save_model(pair.target, "gemma4-unified" if unified else "gemma4", entries, oracle)
    text = {
        "model_type": f"{prefix}_text",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", *_SLIDING],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": WINDOW,
        "max_position_embeddings": 512,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    if unified:
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    if oracle:
        text |= oracles.ASSISTANT_SETTINGS
    config = AutoConfig.for_model(
        f"{prefix}_assistant",
        text_config=text,
        backbone_hidden_size=HIDDEN,
        use_ordered_embeddings=not (unified or oracle),
        num_centroids=7,
        centroid_intermediate_top_k=2,
    )
    model = AutoModelForCausalLM.from_config(config)
    if config.use_ordered_embeddings:
        model.masked_embedding.token_ordering.copy_(torch.tensor(np.random.RandomState(0).permutation(VOCAB_SIZE)))
    model.to(torch.bfloat16).save_pretrained(pair.drafter)
    _randomize(pair.drafter)


def _save_block(pair, kind, oracle):
    _save_model(pair.target, "qwen3", {"num_hidden_layers": 4, "head_dim": 16, "use_sliding_window": False}, oracle)
    layers = _LAYERS | (_WINDOWED if kind in ("sliding DFlash", "speculators DFlash") else {})
    if oracle:
        layers |= oracles.HEAD_SETTINGS
    taps = [1, 4] if kind == "sliding DFlash" else oracles.TAPS
    shapes = {"fc.weight": (HIDDEN, len(taps) * HIDDEN), "hidden_norm.weight": (HIDDEN,), "norm.weight": (HIDDEN,)}
    for index in range(layers["num_hidden_layers"]):
        shapes |= _layer_shapes(f"layers.{index}", layers, HIDDEN)
    if kind in ("DFlash", "sliding DFlash"):
        own = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [tap - 1 for tap in taps]}
        if kind == "sliding DFlash":
            own |= {"input_embedding_scale": 3.0, "output_multiplier": 1.5, "final_logit_softcapping": 4.0}
        settings = {"architectures": ["DFlashDraftModel"], "block_size": BLOCK_SIZE, "num_target_layers": 4}
        _save_head(pair.drafter, layers | settings | {"dflash_config": own}, shapes)
        return
    rows = layers["vocab_size"] if oracle or kind == "gated DSpark" else DRAFT_VOCAB_SIZE
    settings = _speculators("dflash" if "DFlash" in kind else "dspark", layers, rows) | {
        "block_size": BLOCK_SIZE,
        "mask_token_id": MASK_TOKEN,
        "aux_hidden_state_layer_ids": taps,
        "sample_from_anchor": kind == "DSpark",
        "sliding_window_non_causal": kind == "speculators DFlash",
    }
    if rows < layers["vocab_size"]:
        shapes["lm_head.weight"] = (rows, HIDDEN)
    if "DSpark" in kind:
        rank = HIDDEN if oracle else MARKOV_RANK
        settings |= {"markov_rank": rank, "markov_head_type": "gated" if kind == "gated DSpark" else "vanilla"}
        shapes["markov_head.markov_w1.weight"] = (layers["vocab_size"], rank)
        shapes["markov_head.markov_w2.weight"] = (rows, rank)
        shapes |= {"confidence_head.proj.weight": (1, HIDDEN + rank), "confidence_head.proj.bias": (1,)}
        if kind == "gated DSpark":
            shapes |= {"markov_head.gate_proj.weight": (rank, HIDDEN + rank), "markov_head.gate_proj.bias": (rank,)}
    _save_head(pair.drafter, settings, shapes, layers["vocab_size"])


def _save_eagle3(pair, kind, oracle):
    original = kind == "original EAGLE-3"
    _save_model(pair.target, "llama", {"num_hidden_layers": 8 if original else 4}, oracle)
    layers = _LAYERS if kind == "normed EAGLE-3" else _ONE_LLAMA_LAYER
    if oracle:
        layers = layers | oracles.HEAD_SETTINGS
    rows = len(oracles.CYCLE) if oracle else DRAFT_VOCAB_SIZE
    first = "midlayer" if original else "layers.0"
    shapes = {"fc.weight": (HIDDEN, 3 * HIDDEN), "norm.weight": (HIDDEN,), "lm_head.weight": (rows, HIDDEN)}
    shapes |= _layer_shapes(first, layers, 2 * HIDDEN) | {f"{first}.hidden_norm.weight": (HIDDEN,)}
    settings = _speculators("eagle3", layers, rows) | {"eagle_aux_hidden_state_layer_ids": oracles.TAPS}
    if original:
        settings = layers | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": rows}
    elif kind == "normed EAGLE-3":
        settings |= {"fc_norm": True, "norm_output": True}
        shapes |= _layer_shapes("layers.1", layers, HIDDEN) | {f"fc_norm.{tap}.weight": (HIDDEN,) for tap in range(3)}
    elif oracle:
        settings["norm_before_residual"] = oracle == "tokens"
    else:
        settings |= {"norm_before_residual": True, "norm_before_fc": True}
        shapes |= {"input_norm.weight": (3 * HIDDEN,), "embed_tokens.weight": (VOCAB_SIZE, HIDDEN)}
    _save_head(pair.drafter, settings, shapes, layers["vocab_size"])


def _speculators(algorithm, layers, draft_vocab_size):
    architecture = {"dflash": "DFlashSpeculator", "dspark": "DSparkSpeculator", "eagle3": "Eagle3Speculator"}[algorithm]
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "transformer_layer_config": layers,
        "draft_vocab_size": draft_vocab_size,
    }


def _layer_shapes(prefix, layers, inputs):
    size = layers["head_dim"]
    queries = layers["num_attention_heads"] * size
    keys = layers["num_key_value_heads"] * size
    inner = layers["intermediate_size"]
    attention = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (HIDDEN, queries)}
    mlp = {"gate": (inner, HIDDEN), "up": (inner, HIDDEN), "down": (HIDDEN, inner)}
    shapes = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
    shapes |= {f"self_attn.{part}_proj.weight": shape for part, shape in attention.items()}
    shapes |= {f"mlp.{part}_proj.weight": shape for part, shape in mlp.items()}
    if layers.get("attention_bias"):
        shapes |= {f"self_attn.{part}_proj.bias": shape[:1] for part, shape in attention.items()}
    if layers["model_type"] == "qwen3":
        shapes |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _save_head(folder, settings, shapes, vocab_size=VOCAB_SIZE):
    tensors = {name: _random(name, shape, "drafter") for name, shape in shapes.items()}
    if (rows := settings.get("draft_vocab_size", vocab_size)) < vocab_size:
        tokens = torch.tensor(np.sort(np.random.RandomState(0).permutation(vocab_size)[:rows]))
        tensors["d2t"] = tokens - torch.arange(rows)
        tensors["t2d"] = torch.isin(torch.arange(vocab_size), tokens)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
