"""A model's files, whatever their kind: its config, its description, and the size of its weights."""

import logging
import math
from pathlib import Path

import torch

from lookup.errors import LoadError
from lookup.models.folder import FolderModel
from lookup.models.gguf.model import GgufModel
from lookup.models.matrix import Matrix
from lookup.models.rounding import ROUNDINGS, RoundingSource
from lookup.models.safetensor_files import StoredTensor
from lookup.models.spec import Model

logger = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 8192


class Checkpoint:
    """A local folder in transformers' format, or a GGUF file. `name` is what the user called it.

    `quantization` is a key of `ROUNDINGS`, and asks for unquantized weights to be quantized as they are read.
    """

    def __init__(self, name: str, path: Path, quantization: str | None = None) -> None:
        self.name, self.path = name, path
        self._stored = stored = FolderModel(name, path) if path.is_dir() else GgufModel(name, path)
        self.config, self.text_config = stored.config, stored.text_config
        self.generation_config, self.files = stored.generation_config, stored.files
        self.dtype = stored.dtype  # of the matrices that are floats
        if quantization and stored.quantization:
            raise LoadError(f"{name} is already quantized, as {stored.quantization}. Leave out --quantization.")
        self._rounding = ROUNDINGS[quantization] if quantization else None
        self.quantization = self._rounding.name if self._rounding else stored.quantization  # of most weights

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """Those in safetensors files."""
        return self._stored.tensors if isinstance(self._stored, FolderModel) else {}

    @property
    def quantized(self) -> bool:
        return self.quantization is not None

    @property
    def eos_ids(self) -> list[int]:
        stated = (getattr(config, "eos_token_id", None) for config in (self.config, self.text_config))
        ids = self.generation_config.get("eos_token_id", next((each for each in stated if each is not None), None))
        return [ids] if isinstance(ids, int) else list(ids or ())

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """In a native runner, which keeps quantized weights packed, and the others as `dtype`."""
        if self.quantized or self.path.is_file():
            return sum(matrix.bytes(dtype) for matrix in self.describe().find(Matrix))
        if not self.tensors:
            return sum(file.stat().st_size for file in self.path.glob("pytorch_model*.bin"))
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values()) * dtype.itemsize

    def describe(self) -> Model:
        """The model as the native runners know it. Raises UnsupportedError, or LoadError for a wrong tensor."""
        rounding = self._rounding
        return self._stored.describe(lambda source: RoundingSource(source, rounding) if rounding else source)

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
