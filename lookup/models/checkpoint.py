"""A model's files: finding them, and reading the config and the tensors."""

import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from lookup.errors import LoadError, first_line

logger = logging.getLogger(__name__)

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_UNSTATED_CONTEXT = 8192


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class Checkpoint:
    """A local folder in transformers' format. `name` is what the user called it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        if not (folder / "config.json").is_file():
            raise LoadError(f"{name} has no config.json. Name a model in transformers' format (GGUF is not read).")
        try:
            self.config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers raises many types for a config that it doesn't accept
            raise LoadError(
                f"transformers can't read the config.json of {name}: {first_line(error)} "
                "Models that need their own code are not run; a newer transformers may know this one."
            ) from error
        try:
            self.generation_config = self._json("generation_config.json")
            self.tensors = self._list_tensors()
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise LoadError(
                f"A file of {name} is damaged or missing: {first_line(error)} Download it again."
            ) from error

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest type that holds every matrix exactly."""
        kinds = {tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) > 1}
        return _DTYPES.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32

    @property
    def eos_ids(self) -> list[int]:
        config = self.config.get_text_config(decoder=True)
        ids = self.generation_config.get("eos_token_id", getattr(config, "eos_token_id", None))
        return [ids] if isinstance(ids, int) else list(ids or ())

    def weight_bytes(self, dtype: torch.dtype) -> int:
        if not self.tensors or getattr(self.config, "quantization_config", None):
            files = {tensor.file for tensor in self.tensors.values()} or self.folder.glob("pytorch_model*.bin")
            return sum(file.stat().st_size for file in files)
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values()) * dtype.itemsize

    def read(self, name: str) -> torch.Tensor:
        # A mapping of its own for each tensor: its pages leave the process as soon as the tensor is dropped.
        with safe_open(self.tensors[name].file, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def fit_context(self, wanted: int | None) -> int:
        """The context to serve. This pins LongRoPE, whose angles would otherwise depend on what a batch holds."""
        config = self.config.get_text_config(decoder=True)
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

    def _list_tensors(self) -> dict[str, StoredTensor]:
        if (self.folder / "model.safetensors").is_file():
            files = {"model.safetensors"}
        else:
            files = set(self._json("model.safetensors.index.json").get("weight_map", {}).values())
        tensors = {}
        for path in (self.folder / file for file in sorted(files)):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    view = file.get_slice(name)
                    tensors[name] = StoredTensor(path, tuple(view.get_shape()), view.get_dtype())
        return tensors
