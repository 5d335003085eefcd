"""A folder in transformers' format as a model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig

from lookup.errors import LoadError, UnsupportedError, first_line
from lookup.models.download import WEIGHT_FILES
from lookup.models.families import describe
from lookup.models.packed.scheme import Scheme
from lookup.models.safetensor_files import FLOAT_TYPES, list_tensors, text_tensors
from lookup.models.safetensor_source import SafetensorSource
from lookup.models.spec import Model
from lookup.models.tensors import Tensors, TensorSource


class FolderModel:
    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        has_weights = any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)
        if (folder / "adapter_config.json").is_file() and not has_weights:
            raise LoadError(
                f"{name} is a LoRA adapter, not a whole model, and adapters are not served. Merge it into its base "
                "model with peft's merge_and_unload(), save that with save_pretrained(), and name the new folder."
            )
        if not (folder / "config.json").is_file():
            raise LoadError(f"{name} has no config.json. Name a model in transformers' format, or a GGUF file.")
        try:
            self.config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers raises many types for a config that it doesn't accept
            raise LoadError(
                f"transformers can't read the config.json of {name}: {first_line(error)} "
                "Models that need their own code are not run; a newer transformers may know this one."
            ) from error
        self.text_config: Any = self.config.get_text_config(decoder=True)
        if self.text_config is not self.config:  # The wrapper owns the head, and so says whether it is tied.
            tied = (getattr(each, "tie_word_embeddings", False) for each in (self.config, self.text_config))
            self.text_config.tie_word_embeddings = any(tied)
        try:
            self.generation_config = self._json("generation_config.json")
            self.all_tensors = list_tensors(folder)
            stated = (getattr(config, "quantization_config", None) for config in (self.config, self.text_config))
            settings = next(filter(None, stated), None) or self._json("hf_quant_config.json")
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise LoadError(
                f"A file of {name} is damaged or missing: {first_line(error)} Download it again."
            ) from error
        self.files = [file for file in sorted(folder.iterdir()) if file.is_file()]
        self.tensors = text_tensors(self.all_tensors)
        self._scheme = Scheme(dict(settings)) if settings else None
        self._source = SafetensorSource(name, self.tensors, self._scheme)
        self.quantization = self._scheme.name if self._scheme else None
        self.unread = self._scheme.unread if self._scheme else None  # why the weights are left to transformers
        if not self.tensors:
            self.unread = "weights that are not in safetensors files"
        self.dtype = self._dtype()

    def describe(self, wrap: Callable[[TensorSource], TensorSource]) -> Model:
        if self.unread:
            raise UnsupportedError(self.unread)
        return describe(self.text_config, Tensors(wrap(self._source)))

    def float_bytes(self, dtype: torch.dtype) -> int:
        if not self.unread:
            return self._source.weight_count() * dtype.itemsize
        files = {tensor.file for tensor in self.tensors.values()} or self._folder.glob("pytorch_model*.bin")
        return sum(file.stat().st_size for file in files)

    def state_dict(self, dtype: torch.dtype, changed: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        text = {tensor.name for tensor in self.tensors.values()}
        others = {name: each.read() for name, each in self.all_tensors.items() if name not in text}
        return others | self._source.state_dict(dtype) | {self.tensors[name].name: changed[name] for name in changed}

    def _dtype(self) -> torch.dtype:
        """The narrowest type that holds every unquantized matrix exactly."""
        matrices = {name: tensor.dtype for name, tensor in self.tensors.items() if len(tensor.shape) > 1}
        if self._scheme:
            matrices = {
                name: kind for name, kind in matrices.items() if name.endswith(".weight") and kind in FLOAT_TYPES
            }
        kinds = set(matrices.values())
        return FLOAT_TYPES.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32

    def _json(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
