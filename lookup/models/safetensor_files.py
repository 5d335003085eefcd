"""The text model's tensors in a folder's safetensors files."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

from lookup.errors import LoadError, UnsupportedError
from lookup.models.matrix import Matrix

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
    """By the names that they have in a text-only checkpoint. A multimodal model's other towers are left out."""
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
    wrapped = {
        found["head"] or f"model.{found['body']}": tensor
        for name, tensor in tensors.items()
        if (found := _WRAPPED.fullmatch(name))
    }
    heads = {name: tensor for name, tensor in tensors.items() if name.startswith("lm_head.")}
    return wrapped | heads if wrapped else tensors


class SafetensorSource:
    def __init__(self, model: str, tensors: dict[str, StoredTensor]) -> None:
        self._model, self._tensors = model, tensors

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        return name in self._tensors and shape in (None, self._tensors[name].shape)

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._checked(name, shape).read().to(torch.float32, copy=True)

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        *experts, rows, columns = shape
        stored = self._checked(name, (*experts, columns, rows) if transposed else shape)
        if stored.dtype not in FLOAT_TYPES:
            raise UnsupportedError(f"weights of type {stored.dtype}")

        def read(wanted: np.ndarray) -> torch.Tensor:
            if transposed:
                expert, row = map(torch.from_numpy, np.divmod(wanted, rows))
                return stored.read().view(-1, columns, rows).mT[expert, row]
            return take_rows(stored.read().view(-1, columns), wanted)

        return Matrix(math.prod(experts) * rows, columns, FLOAT_TYPES[stored.dtype], read)

    def _checked(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._tensors.get(name)
        if stored is None or stored.shape != shape:
            fault = f"{stored.name} has the shape {stored.shape}, not {shape}" if stored else f"{name} is missing"
            raise LoadError(
                f"The weights of {self._model} don't match its config.json: {fault}. "
                "Download the model again, or try --runner transformers."
            )
        return stored


def take_rows(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """An unbroken run is not copied."""
    unbroken = len(rows) and (np.diff(rows) == 1).all()
    return tensor[rows[0] : rows[-1] + 1] if unbroken else tensor.index_select(0, torch.from_numpy(rows))
