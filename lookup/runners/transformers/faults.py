"""Finds a missing or misshapen tensor from the files' headers, before transformers has read a whole model."""

import math
import re
from collections.abc import Mapping
from typing import Any

from transformers.core_model_loading import revert_weight_conversion

from lookup.models.safetensor_files import StoredTensor


def certain_faults(skeleton: Any, stored: Mapping[str, StoredTensor]) -> list[str]:
    """`skeleton` is the model on the meta device, and `stored` has the names of the files.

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
    patterns, explained = set(map(_in_any_layer, stored)), stored.keys() <= everything.keys()
    missing = (name for name in needed if name not in stored and (explained or _in_any_layer(name) in patterns))
    return [*faults, *(f"{name} is missing" for name in missing)]


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", name)
