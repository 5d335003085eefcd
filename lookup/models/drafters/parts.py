"""What DFlash, DSpark and EAGLE-3 build alike: Llama's or Qwen3's layers, and a vocabulary that may be the target's."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers import AutoConfig

from lookup.models.drafters.fit import misfit
from lookup.models.drafters.head_files import HeadFiles
from lookup.models.families import parts
from lookup.models.families.parts import Config
from lookup.models.gguf.translation import SLIDING
from lookup.models.matrix import Matrix
from lookup.models.spec import Attention, Model
from lookup.models.tensors import Tensors

GGUF_PREFIXES = {"layers.": "model.layers.", "norm.": "model.norm.", "embed_tokens.": "model.embed_tokens."}
_REQUIRED = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIONAL: tuple[str, ...] = (
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
)
_OPTIONAL += ("attention_bias", "rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `speculators` format nests the layers' settings, and z-lab's format nests the head's. Nulls are left out."""
    levels = (settings, settings.get("transformer_layer_config") or {}, settings.get("dflash_config") or {})
    return {key: value for level in levels for key, value in level.items() if value is not None}


def layer_config(settings: Mapping[str, Any]) -> Config:
    """Qwen3's config, whatever `model_type` a head has copied from its target."""
    own = {key: settings[key] for key in _REQUIRED} | {key: settings[key] for key in _OPTIONAL if key in settings}
    own.setdefault("num_key_value_heads", own["num_attention_heads"])
    if settings.get("model_type") != "qwen3":
        own.setdefault("head_dim", own["hidden_size"] // own["num_attention_heads"])
    if SLIDING in own.get("rope_parameters", {}):
        own["rope_parameters"] = own["rope_parameters"][SLIDING]
    if own["num_hidden_layers"] < 1:
        raise ValueError("a drafter needs at least one layer")
    if own["num_attention_heads"] % own["num_key_value_heads"]:
        raise ValueError(f"{own['num_attention_heads']} heads can't share {own['num_key_value_heads']} heads of keys")
    return AutoConfig.for_model("qwen3", **copy.deepcopy(own))


def is_sliding(settings: Mapping[str, Any], layer: int) -> bool:
    return bool(settings.get("layer_types") and settings["layer_types"][layer] == SLIDING)


def window_of(settings: Mapping[str, Any], layer: int) -> int | None:
    window: int | None = settings.get("swa_window_size") or settings.get("sliding_window")
    uses_windows = settings.get("use_sliding_window", settings.get("model_type") != "qwen3")
    return window if settings.get("use_swa") or (uses_windows and is_sliding(settings, layer)) else None


def attention(config: Config, weights: Tensors, window: int | None, normed: bool, inputs: int) -> Attention:
    rope = parts.rope(config, partial=True)
    plain = parts.attention(config, weights, rope, window, config.attention_bias, inputs=inputs)
    if not normed:
        return plain
    return dataclasses.replace(
        plain,
        query_norm=parts.norm(config, weights, "q_norm", config.head_dim),
        key_norm=parts.norm(config, weights, "k_norm", config.head_dim),
    )


def own_or_shared(tensors: Tensors, name: str, shared: Matrix, width: int) -> Matrix:
    """Many heads are saved with a copy of their target's matrix, which need not be in memory twice."""
    if not tensors.has(name) and width == shared.columns:
        return shared
    own = tensors.matrix(name, shared.rows, width)
    return shared if parts.equal(own, shared) else own


def output_head(files: HeadFiles, target: Model, width: int) -> tuple[Matrix, np.ndarray | None]:
    """The matrix, and the token of each of its rows if those are not the whole vocabulary."""
    ids = files.token_ids()
    stated = files.settings.get("draft_vocab_size") or target.vocab_size
    if ids is None and stated != target.vocab_size:
        raise misfit(files.name, f"it drafts {stated} of the {target.vocab_size} tokens, and d2t is missing")
    if ids is None or np.array_equal(ids, np.arange(target.vocab_size)):
        return own_or_shared(files.tensors, "lm_head.weight", target.head, width), None
    if len(beyond := ids[(ids < 0) | (ids >= target.vocab_size)]):
        raise misfit(files.name, f"its d2t has the token {beyond[0]}, and the model has {target.vocab_size} tokens")
    if not len(ids) or len(np.unique(ids)) < len(ids):
        raise misfit(files.name, "its d2t doesn't give each row of its head a token of its own")
    if not files.tensors.has("lm_head.weight") and width == target.hidden:
        return target.head.take(ids), ids.astype(np.int32)
    return files.tensors.matrix("lm_head.weight", len(ids), width), ids.astype(np.int32)
