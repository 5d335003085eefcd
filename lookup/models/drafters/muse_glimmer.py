"""Muse Glimmer's assistant. Despite its name it is a DFlash head, whose layers are never causal."""

import copy
from typing import Any

from transformers import AutoConfig

from lookup.models.drafters import dflash
from lookup.models.drafters.head_files import HeadFiles, renamed
from lookup.models.drafters.parts import flat_settings
from lookup.models.drafters.spec import Drafter
from lookup.models.spec import Model

MODEL_TYPE = "muse_glimmer_assistant"
TARGET_TYPE = "muse_glimmer_text"
_PREFIXES = {"fc.": "encoder.fc.", "hidden_norm.": "encoder.output_norm_enc."}


def describe(files: HeadFiles, target: Model) -> Drafter:
    stated = AutoConfig.for_model(**copy.deepcopy(files.settings)).to_dict() | {"vocab_size": target.vocab_size}
    return dflash.describe_as(files, target, _settings(stated, target), renamed(files.tensors, _PREFIXES))


def describe_gguf(files: HeadFiles, target: Model) -> Drafter:
    """llama.cpp writes it as any other DFlash head, so only its target tells the two apart."""
    return dflash.describe_as(files, target, _settings(files.settings, target), files.tensors)


def _settings(stated: dict[str, Any], target: Model) -> dict[str, Any]:
    """It has no output head of its own, so its logits are scaled and capped as the target's are."""
    settings = {
        "is_causal": False,
        "input_embedding_scale": 1.0,
        "output_multiplier": target.logit_scale,
        "final_logit_softcapping": target.logit_cap or 0,
    } | flat_settings(stated)
    if "sliding_window" in settings:  # transformers doesn't count a node's own position in this window.
        settings["sliding_window"] += 1
    return settings
