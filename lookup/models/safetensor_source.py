"""A folder's tensors as matrices, quantized or not."""

import math
import re
from collections.abc import Iterator

import numpy as np
import torch

from lookup.errors import UnsupportedError
from lookup.models.dequantize import dequantized
from lookup.models.matrix import Matrix
from lookup.models.mismatch import mismatch
from lookup.models.packed import READERS
from lookup.models.packed.group import TensorGroup, part_name
from lookup.models.packed.scheme import Scheme
from lookup.models.quantized import BLOCK_COLUMNS, NVFP4, Quantization
from lookup.models.safetensor_files import FLOAT_TYPES, StoredTensor, read_together

_CODE_ENDS = ("_blocks", "_packed", "qweight")
_BESIDE_CODES = re.compile(r"(_scales?(_inv|_2)?|_zero_point|weight_shape|g_idx|\.qzeros|\.scales)$")


class SafetensorSource:
    def __init__(self, model: str, tensors: dict[str, StoredTensor], scheme: Scheme | None) -> None:
        self._model = model
        self._tensors = tensors
        self._scheme = scheme
        self.asked: set[str] = set()  # the names whose contents a family has asked for

    def unread(self) -> list[str]:
        """By the names that they have unquantized."""
        return [name for name, _ in self._unquantized_names() if name not in self.asked]

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        return (stored := self._find(name)[1]) is not None and shape in (None, stored.shape)

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self.asked.add(name)
        return self._checked(name, shape).read().to(torch.float32, copy=True)

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        self.asked.add(name)
        *experts, rows, columns = shape
        if packed := self._packed(name, transposed):
            if (found := (packed.rows, packed.columns)) != (wanted := (math.prod(experts) * rows, columns)):
                raise mismatch(self._model, f"{name} has the shape {found} once it is unpacked, not {wanted}")
            assert isinstance(packed.format, Quantization)
            if columns % BLOCK_COLUMNS or (packed.format.span % BLOCK_COLUMNS and packed.format != NVFP4):
                raise UnsupportedError(f"quantized rows or groups that are no multiple of {BLOCK_COLUMNS} long")
            return packed
        stored = self._checked(name, (*experts, columns, rows) if transposed else shape)

        def read(wanted: np.ndarray) -> torch.Tensor:
            if transposed:
                expert, row = map(torch.from_numpy, np.divmod(wanted, rows))
                return stored.read().view(-1, columns, rows).mT[expert, row]
            return _take_rows(stored.read().view(-1, columns), wanted)

        return Matrix(math.prod(experts) * rows, columns, FLOAT_TYPES[stored.dtype], read)

    def weight_count(self) -> int:
        """With quantized matrices unpacked."""
        each = ((self._packed(name), stored) for name, stored in self._unquantized_names())
        return sum(packed.rows * packed.columns if packed else math.prod(stored.shape) for packed, stored in each)

    def state_dict(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """What the files would hold unquantized, by the names that they would use."""
        tensors = {}
        unpacked = {}
        for name, stored in self._unquantized_names():
            if (packed := self._packed(name)) is None:
                unpacked[stored.name] = stored
            elif stored.name.endswith("_blocks"):  # gpt-oss, which has its experts transposed unless they are packed
                whole = dequantized(packed, dtype).unflatten(0, stored.shape[:2])
                tensors[_unquantized_name(stored.name)] = whole.mT.contiguous()
            else:
                whole = dequantized(packed, dtype).unflatten(0, (*stored.shape[:-2], -1))
                tensors[_unquantized_name(stored.name)] = whole
        return tensors | read_together(unpacked)

    def _unquantized_names(self) -> Iterator[tuple[str, StoredTensor]]:
        for name, stored in self._tensors.items():
            if not (self._scheme and _BESIDE_CODES.search(name)) or name.endswith("per_expert_scale"):
                yield _unquantized_name(name) if self._scheme else name, stored

    def _find(self, name: str) -> tuple[str, StoredTensor | None]:
        """The tensor that holds the weights or their codes, and the end of its name."""
        ends = ("", *_CODE_ENDS) if self._scheme else ("",)
        found = ((end, self._tensors.get(part_name(name, end))) for end in ends)
        return next(((end, stored) for end, stored in found if stored), ("", None))

    def _packed(self, name: str, transposed: bool = False) -> Matrix | None:
        end, stored = self._find(name)
        if self._scheme is None or stored is None or (read := READERS.get((end, stored.dtype))) is None:
            return None
        return read(TensorGroup(self._model, name, stored, self._tensors, self._scheme, transposed))

    def _checked(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (stored := self._find(name)[1]) is None:
            raise mismatch(self._model, f"{name} is missing")
        if stored.dtype not in FLOAT_TYPES:
            raise UnsupportedError(f"weights of type {stored.dtype}")
        if stored.shape != shape:
            raise mismatch(self._model, f"{stored.name} has the shape {stored.shape}, not {shape}")
        return stored


def _unquantized_name(name: str) -> str:
    return re.sub(r"_blocks$|_packed$|q(?=weight$)", "", name)


def _take_rows(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """An unbroken run is not copied."""
    unbroken = len(rows) and (np.diff(rows) == 1).all()
    return tensor[rows[0] : rows[-1] + 1] if unbroken else tensor.index_select(0, torch.from_numpy(rows))
