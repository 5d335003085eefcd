"""A model's files, whatever their kind: its config, its description, and the size of its weights."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from lookup.errors import LoadError
from lookup.models.config_files import blaming_config
from lookup.models.context import fit_context
from lookup.models.dequantize import Recorder
from lookup.models.folder import FolderModel
from lookup.models.gguf.header import Header
from lookup.models.gguf.model import GgufModel
from lookup.models.lazy_activations import defer_activations
from lookup.models.matrix import Matrix
from lookup.models.quantize import QUANTIZERS, QuantizingSource
from lookup.models.safetensor_files import StoredTensor
from lookup.models.spec import Model
from lookup.models.tensors import TensorSource

logger = logging.getLogger(__name__)

# Families whose activations exceed float16's range, by the start of their model_type.
_OVERFLOW_FLOAT16 = ("gemma", "recurrent_gemma", "vaultgemma", "glm4")


class Checkpoint:
    """A local folder in transformers' format, or a GGUF file. `name` is what the user called it.

    `quantization` is a key of `QUANTIZERS`, and asks for unquantized weights to be quantized as they are read.
    """

    def __init__(self, name: str, path: Path, quantization: str | None = None) -> None:
        self.name = name
        self.path = path
        defer_activations()
        self._stored = stored = FolderModel(name, path) if path.is_dir() else GgufModel(name, path)
        self.config = stored.config
        self.text_config = stored.text_config
        self.generation_config = stored.generation_config
        self.files = stored.files
        self.weight_files = stored.weight_files
        self._described: Model | None = None
        self.eos_ids = stored.eos_ids  # every token that one of the model's files says ends an answer
        self.overflows_float16: bool = self.text_config.model_type.startswith(_OVERFLOW_FLOAT16)
        # The type to compute in, which is that of the matrices that are floats unless the model would overflow it.
        self.dtype = torch.bfloat16 if self.overflows_float16 and stored.dtype == torch.float16 else stored.dtype
        if quantization and stored.quantization:
            raise LoadError(f"{name} is already quantized, as {stored.quantization}. Leave out --quantization.")
        self.quantize_to = QUANTIZERS[quantization] if quantization else None
        self.quantization = self.quantize_to.name if self.quantize_to else stored.quantization  # of most weights

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """The text model's in safetensors files, by the names that a text-only checkpoint has."""
        return self._stored.tensors if isinstance(self._stored, FolderModel) else {}

    @property
    def all_tensors(self) -> dict[str, StoredTensor]:
        """With those of other towers, and by the names that the files have."""
        return self._stored.all_tensors if isinstance(self._stored, FolderModel) else {}

    @property
    def header(self) -> Header | None:
        return self._stored.header if isinstance(self._stored, GgufModel) else None

    @property
    def quantized(self) -> bool:
        return self.quantization is not None

    @property
    def is_dequantized(self) -> bool:
        """Whether transformers' model needs `state_dict`. Otherwise it takes the tensors as they are stored."""
        return isinstance(self._stored, GgufModel) or (self.quantized and not self._stored.unread)

    def allowed(self, dtype: torch.dtype | None) -> torch.dtype | None:
        """The type that was asked for, or None if computing in it would overflow."""
        if dtype == torch.float16 and self.overflows_float16:
            logger.warning("Using --dtype auto: the activations of %s overflow float16.", self.name)
            return None
        return dtype

    def weight_bytes(self, dtype: torch.dtype, dequantized: bool = False) -> int:
        """With floats as `dtype`. Quantized weights count as packed, unless they are `dequantized` too."""
        if dequantized or not self.is_dequantized:
            return self._stored.float_bytes(dtype)
        return sum(matrix.bytes(dtype) for matrix in (self._described or self.describe()).find(Matrix))

    def allow_no_head(self) -> None:
        """For a model that only gives its hidden states. Call it before the model is described or loaded."""
        self._stored.allow_no_head()

    def describe(self) -> Model:
        """The model as the native runners know it. Raises UnsupportedError, or LoadError for a wrong tensor."""
        self._described = self._stored.describe(self._quantizing)
        return self._described

    def describe_through(self, wrap: Callable[[TensorSource], TensorSource]) -> Model:
        """The text model, with every tensor asked of what `wrap` makes of the files' source."""
        return self._stored.describe(wrap)

    def state_dict(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Every weight dequantized, under transformers' names."""
        recorder = Recorder(dtype)
        if isinstance(self._stored, GgufModel) or self.quantize_to:
            self._stored.describe(lambda source: recorder.wrap(self._quantizing(source)))
        return (
            recorder.read() if isinstance(self._stored, GgufModel) else self._stored.state_dict(dtype, recorder.read())
        )

    def fit_context(self, wanted: int | None) -> int:
        """The context to serve. Call it before the model is described or loaded, since it pins RoPE's scaling."""
        with blaming_config(self.name):
            return fit_context(self.name, self.text_config, wanted)

    def _quantizing(self, source: TensorSource) -> TensorSource:
        return QuantizingSource(source, self.quantize_to) if self.quantize_to else source
