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
from lookup.models.safetensor_files import FLOAT_TYPES, SafetensorSource, list_tensors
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
            self.tensors = list_tensors(folder)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise LoadError(
                f"A file of {name} is damaged or missing: {first_line(error)} Download it again."
            ) from error
        self.files = [file for file in sorted(folder.iterdir()) if file.is_file()]
        self.quantization: str | None = (
            "x"
            if any(getattr(config, "quantization_config", None) for config in (self.config, self.text_config))
            else None
        )
        kinds = {tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) > 1}
        self.dtype = FLOAT_TYPES.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32

    def describe(self, wrap: Callable[[TensorSource], TensorSource]) -> Model:
        if self.quantization:
            raise UnsupportedError("quantized weights")
        if not self.tensors:
            raise UnsupportedError("weights that are not in safetensors files")
        return describe(self.text_config, Tensors(wrap(SafetensorSource(self._name, self.tensors))))

    def _json(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
