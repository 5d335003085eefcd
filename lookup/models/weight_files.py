"""Which files of a folder or a hub repo hold the weights. Downloads, the cache and the readers all ask here."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from lookup.models.json_files import read_object, wrong_value

# In the order in which transformers looks for them.
USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# A LoRA adapter, and Mistral's own format, have other tensors than the model's config describes.
_OTHER_WEIGHTS = re.compile(r"(?!adapter_model|consolidated)[^/]*\.safetensors")


def weight_files(model: str, folder: Path, names: Collection[str]) -> list[str]:
    """`names` are all the files that there are. Only an index must be in `folder` already."""
    first = next((name for name in USUAL_NAMES if name in names), None)
    if first is None:
        return sorted(filter(_OTHER_WEIGHTS.fullmatch, names))
    return _shards(model, folder / first) if first.endswith(".json") else [first]


def _shards(model: str, index: Path) -> list[str]:
    weight_map = read_object(model, index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise wrong_value(model, index.name, "weight_map", weight_map, "an object that gives each tensor's file")
    for tensor, file in weight_map.items():
        if not isinstance(file, str):
            raise wrong_value(model, index.name, f"the weight_map's entry for {tensor:.80}", file, "a file's name")
    files = sorted(set(weight_map.values()))
    for file in files:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise wrong_value(model, index.name, "an entry of the weight_map", file, "a file in the model's folder")
    return files
