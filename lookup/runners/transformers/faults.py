"""Refuses checkpoints that transformers would load, and that would then give wrong tokens."""

import math
import re
from collections.abc import Mapping
from typing import Any

from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lookup.errors import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.models.mismatch import mismatch, refuse_surplus
from lookup.models.safetensor_files import StoredTensor


def refuse_encoder(checkpoint: Checkpoint) -> None:
    """transformers has a causal class for BERT and BART too, whatever their weights were trained for."""
    config = checkpoint.text_config
    if getattr(checkpoint.config, "is_encoder_decoder", False):
        raise LoadError(
            f"{checkpoint.name} is an encoder-decoder model, and only decoders are served. Name a language model."
        )
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if (
        (config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder)
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or not getattr(config, "is_causal", True)
    ):
        raise LoadError(
            f"{checkpoint.name} is an encoder, which embeds or classifies text, and can't generate any. "
            "Name a language model."
        )


def check_report(checkpoint: Checkpoint, module: Any, report: Mapping[str, Any]) -> None:
    """transformers fills what is missing or misshapen with random numbers, and drops what is left over."""
    names = module.state_dict().keys()
    missing = report["missing_keys"]
    unused = report["unexpected_keys"]
    if unused and 2 * len(missing) > len(names):
        raise LoadError(
            f"The tensors of {checkpoint.name} have names such as {min(unused):.80}, where a "
            f"{checkpoint.config.model_type} model has {max(missing)}. Save it with transformers' save_pretrained(), "
            "or choose a version in transformers' format."
        )
    faults = [f"{name} is missing" for name in missing]
    faults += [f"{name} has the shape {tuple(its)}, not {tuple(ours)}" for name, its, ours in report["mismatched_keys"]]
    refuse_faults(checkpoint, faults)
    used = [*names, *module.base_model.state_dict()]  # What is left over keeps its name, which may have no prefix.
    refuse_surplus(checkpoint.name, checkpoint.text_config, used, unused, checkpoint.all_tensors | checkpoint.tensors)


def refuse_faults(checkpoint: Checkpoint, faults: list[str]) -> None:
    if faults:
        raise mismatch(checkpoint.name, min(faults))


def certain_faults(skeleton: Any, stored: Mapping[str, StoredTensor]) -> list[str]:
    """Missing or misshapen tensors, from the files' headers. `skeleton` is the model on the meta device.

    transformers renames tensors in more ways than this knows. So a tensor counts as missing only if nothing in the
    files could stand for it, or if another layer has it under that name.
    """
    in_memory = skeleton.state_dict()
    optional = [*(getattr(skeleton, "_keys_to_ignore_on_load_missing", None) or ())]
    tied = getattr(skeleton, "all_tied_weights_keys", None) or {}
    shared = {*tied, *tied.values()}
    needed = {k: v for k, v in in_memory.items() if k not in shared and not any(re.search(p, k) for p in optional)}
    everything, needed = max(
        [(in_memory, needed), tuple(revert_weight_conversion(skeleton, each) for each in (in_memory, needed))],
        key=lambda naming: len(naming[0].keys() & stored.keys()),
    )
    faults = [
        f"{name} has the shape {stored[name].shape}, not {tuple(tensor.shape)}"
        for name, tensor in everything.items()
        if name in stored and math.prod(stored[name].shape) != tensor.numel()
    ]
    patterns = set(map(_in_any_layer, stored))
    explained = stored.keys() <= everything.keys()
    missing = (name for name in needed if name not in stored and (explained or _in_any_layer(name) in patterns))
    return [*faults, *(f"{name} is missing" for name in missing)]


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", name)
