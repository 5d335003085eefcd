"""The tensors that together hold one quantized matrix, and what the formats do alike with them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lookup.errors import LoadError, UnsupportedError
from lookup.models.matrix import Matrix, compact_order
from lookup.models.mismatch import mismatch
from lookup.models.packed.scheme import Scheme
from lookup.models.quantized import Quantization, Quantized
from lookup.models.safetensor_files import FLOAT_TYPES, StoredTensor

RowReader = Callable[[np.ndarray], torch.Tensor]
_LONGEST_SPAN = 128


@dataclass(frozen=True)
class TensorGroup:
    model: str
    name: str  # that the matrix has unquantized
    codes: StoredTensor
    tensors: Mapping[str, StoredTensor]
    scheme: Scheme
    transposed: bool = False  # as in `TensorSource.matrix`

    def find(self, *ends: str) -> StoredTensor | None:
        return next((self.tensors[name] for end in ends if (name := part_name(self.name, end)) in self.tensors), None)

    def part(self, *ends: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        if (found := self.find(*ends)) is None:
            raise self.fault(f"{part_name(self.name, ends[0])} is missing")
        return self.checked(found, shape in (None, found.shape))

    def checked(self, tensor: StoredTensor, fits: bool) -> StoredTensor:
        if not fits:
            beside = "" if tensor is self.codes else f", beside {self.codes.name} of {self.codes.shape}"
            raise self.fault(f"{tensor.name} has the shape {tensor.shape}{beside}")
        return tensor

    def sharing(self, scales: StoredTensor, length: int, count: int) -> int:
        """How many of `length` rows or columns share each of `count` scales. The last may serve fewer."""
        even = [length // count] if count and length % count == 0 else []
        sizes = [length, 1, *(self.scheme.group_sizes or even)]
        fitting = [size for size in sizes if -(-length // size) == count]
        self.checked(scales, bool(fitting))
        return fitting[0]

    def fault(self, fault: str) -> LoadError:
        return mismatch(self.model, fault)


def part_name(matrix: str, end: str) -> str:
    """An end such as `_scale` is added to the matrix's name. One such as `qzeros` takes the place of `weight`."""
    return matrix + end if end[:1] in ("", "_") else matrix.removesuffix("weight") + end


def spans(columns: int, group: int) -> tuple[int, torch.Tensor]:
    """A span that the runners have, and each span's group. Longer groups repeat their scale."""
    span = math.gcd(columns, group, _LONGEST_SPAN)
    return span, torch.arange(0, columns, span) // group


def column_order(group: TensorGroup, columns: int, size: int) -> Sequence[int] | None:
    """With GPTQ's activation order (`desc_act`), a group's columns are scattered. This gathers them."""
    if (stored := group.find("g_idx", "_g_idx")) is None:
        return None
    groups = group.checked(stored, stored.shape == (columns,)).read().numpy()
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], np.arange(columns) // size):
        raise UnsupportedError("quantization groups of unequal sizes")
    return None if np.array_equal(order, np.arange(columns)) else compact_order(order)


def integer_matrix(
    group: TensorGroup,
    shape: tuple[int, int],
    bits: int,
    size: int,
    scale_tensor: StoredTensor,
    codes: RowReader,
    scales: RowReader,
    zeros: RowReader | None,
) -> Matrix:
    """`scale * (code - zero)`, with a scale and a zero for each `size` columns. No `zeros` means half the range."""
    height, columns = shape
    span, owners = spans(columns, size)
    order = column_order(group, columns, size)
    stored_bits = 4 if bits <= 4 else 8
    dtype = FLOAT_TYPES.get(scale_tensor.dtype, torch.float32)
    if zeros is None:
        format = Quantization(group.scheme.name, stored_bits, span, dtype, zero=2 ** (stored_bits - 1))
    else:
        format = Quantization(
            group.scheme.name, stored_bits, span, dtype, zero=128 * (stored_bits == 8), group=span, offsets=True
        )

    def read(rows: np.ndarray) -> Quantized:
        unsigned = codes(rows) if order is None else codes(rows)[:, np.asarray(order)]
        factors = scales(rows).to(dtype)[:, owners]
        if zeros is None:
            return Quantized(format, unsigned + (format.zero - 2 ** (bits - 1)), factors)
        steps = (zeros(rows).short() - format.zero).to(torch.int8)[:, owners]
        return Quantized(format, unsigned, factors, torch.ones_like(steps), -factors, steps)

    return Matrix(height, columns, format, read, order)
