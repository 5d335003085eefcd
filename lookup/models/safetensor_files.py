"""The tensors in safetensors files. Each file's header is read once, however many tensors it lists."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from lookup.errors import LoadError, UnsupportedError, first_line

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_TYPES = FLOAT_TYPES | {
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8  # before the header


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    name: str  # in that file
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    start: int  # in the file

    def read(self) -> torch.Tensor:
        """A mapping of its own for each read: its pages leave the process as soon as the tensor is dropped.

        safetensors would parse the whole header again to make one.
        """
        return self.within(_mapped(self.file))

    def within(self, mapping: np.ndarray) -> torch.Tensor:
        if (dtype := _TYPES.get(self.dtype)) is None:
            raise UnsupportedError(f"weights of type {self.dtype}")
        if not (count := math.prod(self.shape)):
            return torch.empty(self.shape, dtype=dtype)
        return torch.frombuffer(mapping, dtype=dtype, count=count, offset=self.start).view(self.shape)


def read_together(tensors: Mapping[str, StoredTensor]) -> dict[str, torch.Tensor]:
    """For tensors that are held at once. They share a mapping of each file, since a process can have only so many."""
    mappings = {file: _mapped(file) for file in {tensor.file for tensor in tensors.values()}}
    return {name: tensor.within(mappings[tensor.file]) for name, tensor in tensors.items()}


def list_tensors(model: str, files: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for file in files:
        try:
            tensors.update(_read_header(file))
        except OSError as error:
            raise LoadError(f"Can't read the {file.name} of {model}: {first_line(error)}") from error
        except SafetensorError as error:
            raise LoadError(
                f"The {file.name} of {model} is truncated or damaged: {first_line(error)} "
                "Download it again. In a git clone, run git lfs pull."
            ) from error
    return tensors


def _read_header(path: Path) -> dict[str, StoredTensor]:
    # safetensors checks the header against the file, but doesn't tell where a tensor starts.
    with path.open("rb") as file, safe_open(path, "pt"):
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    data = _LENGTH_BYTES + length
    return {
        name: StoredTensor(path, name, tuple(entry["shape"]), entry["dtype"], data + entry["data_offsets"][0])
        for name, entry in entries.items()
    }


def _mapped(file: Path) -> np.ndarray:
    """Python's own mappings each keep a file descriptor open."""
    return torch.from_file(str(file), shared=False, size=file.stat().st_size, dtype=torch.uint8, device="cpu").numpy()
