"""Quantized weights as floats, for transformers' own models."""

import functools
from collections.abc import Callable

import torch

from lookup.models.matrix import Matrix
from lookup.models.tensors import TensorSource


def dequantized(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    whole = torch.empty(matrix.rows, matrix.columns, dtype=dtype)
    order = slice(None) if matrix.order is None else torch.from_numpy(matrix.orders).long().squeeze(0)
    for first, weights in matrix.chunks():
        whole[first : first + weights.shape[0], order] = weights.float().to(dtype)
    return whole


class Recorder:
    """Notes what a family asks of a source, which is the model's tensors under transformers' names."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}

    def wrap(self, source: TensorSource) -> TensorSource:
        self._source = source
        return self

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        return self._source.has(name, shape)

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self._readers[name] = functools.partial(self._source.floats, name, shape)
        return self._readers[name]()

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        matrix = self._source.matrix(name, shape, transposed)

        def read() -> torch.Tensor:
            whole = dequantized(matrix, self._dtype).view(shape)
            return whole.mT.contiguous() if transposed else whole

        self._readers[name] = read
        return matrix

    def read(self) -> dict[str, torch.Tensor]:
        return {name: read() for name, read in self._readers.items()}
