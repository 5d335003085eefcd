"""The text model's tensors in a folder's safetensors files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Multimodal checkpoints keep their text model under one of these, by the version of transformers that wrote them.
_WRAPPED = re.compile(
    r"(?:model\.language_model|language_model\.model)\.(?P<body>.*)|language_model\.(?P<head>lm_head.*)"
)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    name: str  # in that file
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it

    def read(self) -> torch.Tensor:
        # A mapping of its own for each read: its pages leave the process as soon as the tensor is dropped.
        with safe_open(self.file, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        return tensor


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    files, index = set[str](), folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        files = {"model.safetensors"}
    elif index.is_file():
        files = set(dict(json.loads(index.read_bytes())).get("weight_map", {}).values())
    tensors = {}
    for path in (folder / file for file in sorted(files)):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                tensors[name] = StoredTensor(path, name, tuple(view.get_shape()), view.get_dtype())
    return tensors


def text_tensors(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """By the names that they have in a text-only checkpoint. A multimodal model's other towers are left out."""
    wrapped = {
        found["head"] or f"model.{found['body']}": tensor
        for name, tensor in tensors.items()
        if (found := _WRAPPED.fullmatch(name))
    }
    heads = {name: tensor for name, tensor in tensors.items() if name.startswith("lm_head.")}
    return wrapped | heads if wrapped else tensors
