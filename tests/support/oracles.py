"""Weights that are set by hand, so that a target writes a text that never repeats, and its drafter knows that text.

The text walks through `CYCLE`. A token's embedding is a set of angles, so a rotation moves any token along the cycle.
An attention head has constant queries and keys, which RoPE lines up at one distance only. It copies what it finds
there, and rotates it. The MLPs add nothing.

With the "tokens" oracle of a draft model, an MTP head or EAGLE-3, the next token follows from the one before the last,
so the drafter needs its keys and values. Otherwise it follows from the last, and each of the target's layers rotates
the residual further, so that only the right taps give the right token.
"""

import json
import re

import numpy as np
import torch
from tokenizers import Tokenizer

from tests.support.folders import change_tensors

HIDDEN = 64
BLOCK_SIZE = 4
MASK_TOKEN = 0
TAPS = [1, 2, 3]
CYCLE = 3 + np.random.RandomState(0).permutation(1024)  # every token but the three control tokens
ORACLE_VOCAB_SIZE = 3 + len(CYCLE)

_THETA = 1e4
_STRIDE = 37  # how far each of the target's layers moves along the cycle
_SHARPNESS = 12  # about the score by which the right distance beats its neighbours
_CONFIDENCE = 0.4  # The right token's logit is this times `HIDDEN`.
_TURNS = np.random.RandomState(1).permutation(np.arange(1, len(CYCLE) // 2))[: HIDDEN // 2]
_SIGNS = np.random.RandomState(2).choice([-1.0, 1.0], HIDDEN)  # the weight of the target's final norm
_SAME = np.eye(HIDDEN)

_ROPE = {"rope_type": "default", "rope_theta": _THETA}
_ATTENTION = {"vocab_size": ORACLE_VOCAB_SIZE, "num_key_value_heads": 1, "head_dim": HIDDEN, "attention_bias": True}
HEAD_SETTINGS = _ATTENTION | {"num_hidden_layers": 1, "num_attention_heads": BLOCK_SIZE, "rope_theta": _THETA}
ASSISTANT_SETTINGS = _ATTENTION | {"hidden_size": HIDDEN, "num_attention_heads": 2, "global_head_dim": HIDDEN}


def oracle_text(start, length):
    """Tokens from that place in the cycle. Any two or more of them are a prompt that the target continues."""
    return np.take(CYCLE, np.arange(start, start + length), mode="wrap").tolist()


def target_settings(family):
    settings = _ATTENTION | {"num_attention_heads": 2, "tie_word_embeddings": False, "rope_parameters": _ROPE}
    if family == "qwen3.5":
        settings["rope_parameters"] = _ROPE | {"partial_rotary_factor": 1.0, "mrope_section": [11, 11, 10]}
    if family == "gemma4":
        settings |= {
            "rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE},
            "global_head_dim": HIDDEN,
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": None,
        }
    return settings


def set_weights(pair, kind, oracle):
    looks_back = oracle == "tokens" and kind in ("draft model", "MTP", "EAGLE-3")
    moved = _set_target(pair.target, kind, looks_back)
    if kind == "draft model":
        _set_target(pair.drafter, kind, looks_back)
        return
    weights = _Weights(pair.drafter or pair.target, "mtp." if kind == "MTP" else "", kind)
    set_head = {"MTP": _set_mtp, "assistant": _set_assistant, "EAGLE-3": _set_eagle3}.get(kind, _set_block)
    set_head(weights, oracle, moved)
    weights.save()


def _rotation(steps):
    angles = 2 * np.pi * _TURNS * steps / len(CYCLE)
    cos = np.diag(np.cos(angles))
    sin = np.diag(np.sin(angles))
    return np.block([[cos, -sin], [sin, cos]])


def _codes(steps):
    """[token, HIDDEN]: the embedding of the token that is so many steps further on. Control tokens have zeros."""
    angles = 2 * np.pi * np.outer(np.arange(len(CYCLE)) + steps, _TURNS) / len(CYCLE)
    codes = np.zeros((ORACLE_VOCAB_SIZE, HIDDEN))
    codes[CYCLE] = 2**0.5 * np.hstack([np.cos(angles), np.sin(angles)])
    return codes


class _Weights:
    """Those of a folder whose names start with `prefix`. What is not set is zero, or a norm that changes nothing."""

    def __init__(self, folder, prefix, kind):
        self.kind = kind
        self._folder = folder
        self._prefix = prefix
        self._values = {}

    def __setitem__(self, name, values):
        self._values[name] = values

    def attend(self, layer, maps, reads=_SAME, has_norms=True):
        """The layer's attention gives the sum of `maps[distance] @ reads @ (its input at that distance)`."""
        heads = BLOCK_SIZE if self.kind in ("DFlash", "DSpark", "EAGLE-3") and not self._prefix else 2
        frequencies = _THETA ** -(np.arange(0, HIDDEN, 2) / HIDDEN)
        distances = [*maps, *[0] * (heads - len(maps))]
        angles = -np.outer(distances, frequencies)
        queries = 2**0.5 * np.hstack([np.cos(angles), np.sin(angles)])
        gain = _SHARPNESS / 2 * (1 if self.kind == "assistant" else HIDDEN**0.5)
        if self.kind == "MTP":  # Each head's query is followed by its gate.
            queries = np.hstack([queries, np.full_like(queries, 20)])
        outputs = [*maps.values(), *[0 * _SAME] * (heads - len(maps))]
        self[f"{layer}.self_attn.q_proj.bias"] = queries.ravel() * (1 if has_norms else gain)
        self[f"{layer}.self_attn.k_proj.bias"] = np.repeat([2**0.5, 0], HIDDEN // 2)
        self[f"{layer}.self_attn.v_proj.weight"] = reads
        self[f"{layer}.self_attn.o_proj.weight"] = np.hstack(outputs)
        if has_norms:
            self[f"{layer}.self_attn.q_norm.weight"] = np.full(HIDDEN, gain)

    def save(self):
        def value(name, old):
            short = re.sub(r"^(model\.|language_model\.|mtp\.)*", "", name)
            is_norm = old.ndim == 1 and ("norm" in short or short.endswith("layer_scalar"))
            values = torch.tensor(self._values.pop(short, np.full(old.shape, int(is_norm))))
            assert values.shape == old.shape, name
            return (values - 1 if is_norm and self.kind == "MTP" else values).to(old.dtype)

        def is_ours(name):
            return name.startswith("mtp.") == (self._prefix == "mtp.") and not re.search("vis|audio", name)

        change_tensors(self._folder, lambda old: old | {n: value(n, each) for n, each in old.items() if is_ours(n)})
        assert not self._values, list(self._values)


def _set_target(folder, kind, looks_back):
    """Returns how far its layers move the last token along the cycle."""
    weights = _Weights(folder, "model.", kind)
    has_norms = kind not in ("draft model", "EAGLE-3")
    layers = {"MTP": [1], "assistant": [0, 1], "draft model": [0, 1]}.get(kind, [0, 1, 2, 3])  # with attention
    if looks_back:
        moved = 0
        weights.attend(f"layers.{layers[0]}", {0: -_SAME, 1: _rotation(1)}, has_norms=has_norms)
    else:
        moved = _STRIDE * len(layers)
        change = _rotation(_STRIDE) - _SAME
        for layer in layers:
            weights.attend(f"layers.{layer}", {0: change}, has_norms=has_norms)
            if kind == "assistant":  # Gemma norms what attention adds.
                size = np.sqrt(np.mean((change @ _codes(0)[CYCLE[0]]) ** 2))
                weights[f"layers.{layer}.post_attention_layernorm.weight"] = np.full(HIDDEN, size)
    embedding = _codes(0)
    embedding[1:3] = embedding[3:5]  # So a prompt may end with a control token.
    weights["embed_tokens.weight"] = embedding / (HIDDEN**0.5 if kind == "assistant" else 1)
    weights["norm.weight"] = _SIGNS
    weights["lm_head.weight"] = _CONFIDENCE * _SIGNS * _codes(moved - 1)
    weights.save()
    _extend_tokenizer(folder / "tokenizer.json")
    return moved


def _extend_tokenizer(file):
    content = json.loads(file.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"Ġw{token}": token for token in range(len(vocabulary), ORACLE_VOCAB_SIZE)}
    Tokenizer.from_str(json.dumps(content)).save(str(file))


def _from_taps():
    """Gives the token's embedding. The taps' other terms cancel out only if each of them is the right one."""
    others = [2, -4, 2]
    shares = [_SAME / len(TAPS) + other * _rotation(500) for other in others]
    return np.hstack([share @ _rotation(-_STRIDE * tap) for share, tap in zip(shares, TAPS, strict=True)])


def _set_mtp(weights, oracle, moved):
    weights["norm.weight"] = _SIGNS
    if oracle == "tokens":
        weights["fc.weight"] = np.hstack([_SAME, 0 * _SAME])
        weights.attend("layers.0", {0: -_SAME, 1: _rotation(1)})
    else:
        weights["fc.weight"] = np.hstack([0 * _SAME, _rotation(1) * _SIGNS])


def _set_assistant(weights, oracle, moved):
    weights["embed_tokens.weight"] = _CONFIDENCE * _codes(-1)
    if oracle == "tokens":
        weights["pre_projection.weight"] = np.hstack([_SAME, 0 * _SAME])
    else:
        weights["pre_projection.weight"] = np.hstack([0 * _SAME, _rotation(1 - moved) * _SIGNS])
        weights["post_projection.weight"] = _SIGNS[:, None] * _rotation(moved)


def _set_eagle3(weights, oracle, moved):
    weights["lm_head.weight"] = _CONFIDENCE * _codes(-1)[3:]
    weights["d2t"] = np.full(len(CYCLE), 3)
    weights["t2d"] = np.arange(ORACLE_VOCAB_SIZE) >= 3
    if oracle == "tokens":
        # A guessed node's residual starts as its parent's, which the norm scales down to a tenth of what is added.
        weights.attend("layers.0", {1: 10 * _rotation(1)}, np.hstack([_SAME, 0 * _SAME]), has_norms=False)
    else:
        weights["fc.weight"] = _from_taps()
        weights.attend("layers.0", {0: _rotation(1) - _SAME}, np.hstack([0 * _SAME, _SAME]), has_norms=False)


def _set_block(weights, oracle, moved):
    """The mask token's embedding is zero, and so is the context's with the "tokens" oracle."""
    ahead = moved - (weights.kind == "DFlash")
    weights["norm.weight"] = _SIGNS
    if oracle == "hidden":
        weights["fc.weight"] = _from_taps()
        weights.attend("layers.0", {0: -_SAME, BLOCK_SIZE: _rotation(ahead + BLOCK_SIZE)})
        return
    maps = {distance: _rotation(ahead + distance) for distance in range(BLOCK_SIZE)}
    weights.attend("layers.0", maps | {0: maps[0] - _SAME})
    if weights.kind == "DSpark":
        weights["markov_head.markov_w1.weight"] = _codes(0)
        weights["markov_head.markov_w2.weight"] = _CONFIDENCE / 4 * _codes(-1)
