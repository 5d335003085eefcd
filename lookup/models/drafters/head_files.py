"""A head's config and tensors, in the same terms whether they are in a folder or in a GGUF file."""

import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lookup.errors import LoadError, UnsupportedError, first_line
from lookup.models.config_files import CONFIG
from lookup.models.folder import read_scheme
from lookup.models.gguf.header import Header
from lookup.models.gguf.source import GgufSource
from lookup.models.gguf.translation import Translation
from lookup.models.json_files import read_object
from lookup.models.matrix import Matrix
from lookup.models.mismatch import mismatch
from lookup.models.quantize import QuantizingSource
from lookup.models.quantized import Quantization
from lookup.models.safetensor_files import FLOAT_TYPES, StoredTensor, list_tensors
from lookup.models.safetensor_source import SafetensorSource
from lookup.models.tensors import Tensors, TensorSource
from lookup.models.weight_files import weight_files

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_GGUF_INTEGERS = {"I32": np.int32, "I64": np.int64}


class HeadFiles(ABC):
    """Tensors go by the names that the kind is published with, less any leading `model.`."""

    name: str
    settings: dict[str, Any]  # as in a config.json
    tensors: Tensors

    @abstractmethod
    def unread(self) -> list[str]:
        """The tensors that nobody has asked for, by their names in the file."""

    @abstractmethod
    def token_ids(self) -> np.ndarray | None:
        """The target's token for each row of the output head, if that has a vocabulary of its own."""


class HeadFolder(HeadFiles):
    """`quantize_to` applies only if the weights are not quantized already."""

    def __init__(self, name: str, folder: Path, quantize_to: Quantization | None) -> None:
        self.name = name
        self.settings = read_object(name, folder / CONFIG)
        files = [folder / file for file in weight_files(name, folder, {file.name for file in folder.iterdir()})]
        stored = list_tensors(name, (file for file in files if file.suffix == ".safetensors"))
        if not stored and "draft_vocab_size" in self.settings:  # EAGLE-3's authors publish only pytorch_model.bin.
            stored = {key: tensor for file in files for key, tensor in _unpickle(name, file).items()}
        self._stored = {_PREFIX.sub("", key): tensor for key, tensor in stored.items()}
        configs = (each for each in (self.settings, self.settings.get("text_config")) if isinstance(each, dict))
        scheme = read_scheme(name, folder, (config.get("quantization_config") for config in configs))
        self._unread_format = scheme.unread if scheme else None
        self._source = SafetensorSource(name, self._stored, scheme)
        self.tensors = Tensors(self._source if scheme else _quantizing(self._source, quantize_to))

    @property
    def names(self) -> Collection[str]:
        return self._stored.keys()

    def has_module(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._stored)

    def require_readable(self) -> None:
        if self._unread_format:
            raise UnsupportedError(self._unread_format)

    def unread(self) -> list[str]:
        return [name for name in self._source.unread() if name.endswith(("weight", "bias", "sinks"))]

    def token_ids(self) -> np.ndarray | None:
        """Here d2t has each token's distance from its row's number."""
        if (stored := self._stored.get("d2t")) is None:
            return None
        if stored.dtype not in ("I32", "I64"):
            raise mismatch(self.name, f"d2t has the type {stored.dtype}, and must have integers")
        offsets = stored.read().numpy().ravel()
        return np.asarray(offsets + np.arange(len(offsets)))


@dataclass(frozen=True)
class HeadTranslation:
    translation: Translation
    prefixes: Mapping[str, str]  # how a name of the head starts, and how it starts for `translation`


class HeadGguf(HeadFiles):
    def __init__(self, name: str, header: Header, how: HeadTranslation, quantize_to: Quantization | None) -> None:
        self.name = name
        self.settings = how.translation.settings | {"model_type": how.translation.model_type}
        self._header = header
        self._source = GgufSource(header, how.translation)
        source = _RenamedSource(self._source, how.prefixes)
        is_quantized = any(each.type not in (*FLOAT_TYPES, *_GGUF_INTEGERS) for each in header.tensors.values())
        self.tensors = Tensors(source if is_quantized else _quantizing(source, quantize_to))

    def unread(self) -> list[str]:
        return [name for name in self._source.unread() if name != "d2t"]

    def token_ids(self) -> np.ndarray | None:
        """Here d2t has the tokens themselves."""
        if (stored := self._header.tensors.get("d2t")) is None:
            return None
        if stored.type not in _GGUF_INTEGERS:
            raise LoadError(f"The d2t of {self.name} has the type {stored.type}, not integers. Convert it again.")
        return stored.read(np.arange(stored.rows)).view(_GGUF_INTEGERS[stored.type]).ravel()


def renamed(tensors: Tensors, prefixes: Mapping[str, str]) -> Tensors:
    """`prefixes` has how a name starts for whoever asks, and how it starts in `tensors`."""
    return Tensors(_RenamedSource(tensors.source, prefixes))


@dataclass(frozen=True)
class _RenamedSource:
    source: TensorSource
    prefixes: Mapping[str, str]

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        return self.source.has(self._renamed(name), shape)

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self.source.floats(self._renamed(name), shape)

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        return self.source.matrix(self._renamed(name), shape, transposed)

    def _renamed(self, name: str) -> str:
        names = (new + name.removeprefix(old) for old, new in self.prefixes.items() if name.startswith(old))
        return next(names, name)


@dataclass(frozen=True, slots=True)
class _UnpickledTensor(StoredTensor):
    value: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.value


def _unpickle(model: str, file: Path) -> dict[str, StoredTensor]:
    """With `weights_only`, torch runs none of the file's code."""
    types = {dtype: name for name, dtype in (FLOAT_TYPES | {"I32": torch.int32, "I64": torch.int64}).items()}
    try:
        state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
        return {
            name: _UnpickledTensor(file, name, tuple(each.shape), types.get(each.dtype, "other"), 0, each.detach())
            for name, each in state.items()
        }
    except (AttributeError, EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise LoadError(f"Can't read the {file.name} of {model}: {first_line(error)} Download it again.") from error


def _quantizing(source: TensorSource, quantize_to: Quantization | None) -> TensorSource:
    return QuantizingSource(source, quantize_to) if quantize_to else source
