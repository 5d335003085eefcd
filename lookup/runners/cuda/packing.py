"""A matrix on the device. Quantized weights stay packed, in planes that each have a row for every row of the matrix."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lookup.models.matrix import Matrix, Weights
from lookup.models.quantized import Quantization, Quantized


class Planes(NamedTuple):
    """`codes` holds 16-bit weights, 8-bit codes, or the low 4 bits of shorter codes, whose rest is in `high_bits`.

    A byte holds neighbouring columns, the first in its lowest bits. The other planes are those of `Quantized`.
    """

    codes: torch.Tensor
    high_bits: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    scale_steps: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    offset_steps: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    source: Matrix
    planes: Planes
    order: torch.Tensor | None  # int32 [expert, column], as `Matrix.orders`

    @property
    def quantization(self) -> Quantization | None:
        return self.source.format if isinstance(self.source.format, Quantization) else None

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes if plane is not None)

    def rows_from(self, first: int, count: int) -> "DeviceMatrix":
        """A view of the same memory."""
        planes = Planes._make(None if plane is None else plane[first : first + count] for plane in self.planes)
        return DeviceMatrix(self.source.take(np.arange(first, first + count)), planes, self.order)

    @staticmethod
    def load(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> "DeviceMatrix":
        """A few rows at a time, so that neither the host nor the device holds the matrix in another form."""
        like = _pack(matrix.read(np.arange(1)), dtype, device)
        planes = Planes._make(None if row is None else row.new_empty(matrix.rows, *row.shape[1:]) for row in like)
        for first, weights in matrix.chunks(weights=2**24):
            for plane, rows in zip(planes, _pack(weights, dtype, device), strict=True):
                if plane is not None and rows is not None:
                    plane[first : first + len(rows)] = rows
        return DeviceMatrix(matrix, planes, None if matrix.order is None else torch.tensor(matrix.orders).to(device))


def _pack(weights: Weights, dtype: torch.dtype, device: torch.device) -> Planes:
    if not isinstance(weights, Quantized):
        return Planes(weights.to(device).to(dtype))
    codes = weights.codes.to(device)
    bits = weights.format.bits

    def on_device(plane: torch.Tensor | None) -> torch.Tensor | None:
        return None if plane is None else plane.to(device)

    return Planes(
        codes=codes if bits == 8 else _into_bytes(codes & 15, 4),
        high_bits=_into_bytes(codes >> 4, bits - 4) if 4 < bits < 8 else None,
        scales=on_device(weights.scales),
        scale_steps=on_device(weights.scale_steps),
        offsets=on_device(weights.offsets),
        offset_steps=on_device(weights.offset_steps),
        row_scales=on_device(weights.row_scales),
    )


def _into_bytes(fields: torch.Tensor, bits: int) -> torch.Tensor:
    while bits < 8:
        fields = fields[:, ::2] | fields[:, 1::2] << bits
        bits = 2 * bits
    return fields
