"""A model's files: finding them, and reading the config and the tensors."""

import json
import logging
import math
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
from lookup.models.tensors import Tensors

logger = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 8192


class Checkpoint:
    """A local folder in transformers' format. `name` is what the user called it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        has_weights = any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)
        if (folder / "adapter_config.json").is_file() and not has_weights:
            raise LoadError(
                f"{name} is a LoRA adapter, not a whole model, and adapters are not served. Merge it into its base "
                "model with peft's merge_and_unload(), save that with save_pretrained(), and name the new folder."
            )
        if not (folder / "config.json").is_file():
            raise LoadError(f"{name} has no config.json. Name a model in transformers' format (GGUF is not read).")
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

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest type that holds every matrix exactly."""
        kinds = {tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) > 1}
        return FLOAT_TYPES.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32

    @property
    def quantized(self) -> bool:
        return any(getattr(config, "quantization_config", None) for config in (self.config, self.text_config))

    @property
    def eos_ids(self) -> list[int]:
        stated = (getattr(config, "eos_token_id", None) for config in (self.config, self.text_config))
        ids = self.generation_config.get("eos_token_id", next((each for each in stated if each is not None), None))
        return [ids] if isinstance(ids, int) else list(ids or ())

    def weight_bytes(self, dtype: torch.dtype) -> int:
        if not self.tensors or self.quantized:
            files = {tensor.file for tensor in self.tensors.values()} or self.folder.glob("pytorch_model*.bin")
            return sum(file.stat().st_size for file in files)
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values()) * dtype.itemsize

    def describe(self) -> Model:
        """The model as the native runners know it. Raises UnsupportedError, or LoadError for a wrong tensor."""
        if self.quantized:
            raise UnsupportedError("quantized weights")
        if not self.tensors:
            raise UnsupportedError("weights that are not in safetensors files")
        return describe(self.text_config, Tensors(SafetensorSource(self.name, self.tensors)))

    def fit_context(self, wanted: int | None) -> int:
        """The context to serve. This pins LongRoPE, whose angles would otherwise depend on what a batch holds."""
        config = self.text_config
        stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        limit: int = stated if stated and stated > 0 else wanted or _UNSTATED_CONTEXT
        if wanted and wanted > limit:
            raise LoadError(f"{self.name} has a context of {limit} tokens. Lower --max-model-len from {wanted}.")
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            short: int = rope["original_max_position_embeddings"]
            if wanted is None and short < limit:
                logger.warning(
                    "Serving a context of %d tokens. --max-model-len, up to %d, turns on LongRoPE.", short, limit
                )
                return short
            if wanted and wanted > short:
                rope["short_factor"] = rope["long_factor"]
        return wanted or limit

    def _json(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
