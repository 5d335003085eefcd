"""A matrix of weights: its shape and its format, known at once, and its rows, read when a runner asks."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lookup.models.quantized import Quantization, Quantized

Format = torch.dtype | Quantization
Weights = torch.Tensor | Quantized  # some rows of a matrix, in its format


@dataclass(frozen=True, eq=False)
class Matrix:
    """A row is an output. `read` takes an array of row numbers, so that no reader needs a whole matrix in memory."""

    rows: int
    columns: int
    format: Format
    read: Callable[[np.ndarray], Weights]
    # Where the file keeps the columns in another order: column j multiplies input `order[j]`. Quantized formats only.
    order: tuple[int, ...] | None = None

    def take(self, rows: np.ndarray) -> "Matrix":
        return dataclasses.replace(self, rows=len(rows), read=lambda wanted: self.read(rows[wanted]))

    def with_columns(self, places: np.ndarray) -> "Matrix":
        """Input i meets column `places[i]`. The columns move, unless that would part them from their scales."""
        span = self.format.span if isinstance(self.format, Quantization) else 1
        runs = places.reshape(-1, span)
        if (runs != runs[:, :1] // span * span + np.arange(span)).any():
            return dataclasses.replace(self, order=tuple(np.argsort(places).tolist()))
        spans = torch.from_numpy(runs[:, 0] // span)

        def read(rows: np.ndarray) -> Weights:
            weights = self.read(rows)
            return weights.take_spans(spans) if isinstance(weights, Quantized) else weights[:, spans]

        return dataclasses.replace(self, read=read)

    def bytes(self, dtype: torch.dtype) -> int:
        """In a runner that keeps its floats as `dtype`."""
        bits = self.format.bits_per_weight if isinstance(self.format, Quantization) else 8 * dtype.itemsize
        return int(self.rows * self.columns * bits / 8)

    def split(self, *sizes: int) -> list["Matrix"]:
        """Cut into runs of these sizes. Where the rows hold several rounds of them, each part gets all its runs."""
        rounds = np.arange(self.rows).reshape(-1, sum(sizes))
        return [self.take(part.ravel()) for part in np.split(rounds, np.cumsum(sizes)[:-1], axis=1)]

    def stacks_with(self, other: "Matrix") -> bool:
        return (self.columns, self.format, self.order) == (other.columns, other.format, other.order)

    def chunks(self, multiple: int = 1, weights: int = 2**22) -> Iterator[tuple[int, Weights]]:
        """The first row and the contents of each run of about `weights` weights and a `multiple` of rows."""
        step = max(1, weights // self.columns // multiple) * multiple
        for first in range(0, self.rows, step):
            yield first, self.read(np.arange(first, min(first + step, self.rows)))

    def floats(self, rows: np.ndarray | None = None) -> torch.Tensor:
        """What these rows mean, or all of them: fp32, with the columns in the order of the inputs."""
        weights = self.read(np.arange(self.rows) if rows is None else rows).float()
        return weights if self.order is None else weights[:, np.argsort(self.order)]

    @staticmethod
    def of(weights: Weights) -> "Matrix":
        rows, columns = weights.shape
        stored = weights.format if isinstance(weights, Quantized) else weights.dtype
        return Matrix(rows, columns, stored, lambda wanted: weights[torch.from_numpy(wanted)])

    @staticmethod
    def stack(parts: Sequence["Matrix"]) -> "Matrix":
        """One matrix below the other. Each must be one that `stacks_with` the first."""
        assert all(parts[0].stacks_with(part) for part in parts)
        starts = np.cumsum([0, *(part.rows for part in parts)])

        def read(rows: np.ndarray) -> Weights:
            owners = np.searchsorted(starts, rows, side="right") - 1
            pieces: list[Weights] = [
                parts[owner].read(rows[owners == owner] - starts[owner]) for owner in np.unique(owners)
            ]
            if len(pieces) == 1:
                return pieces[0]
            whole, places = _join(pieces), np.argsort(np.argsort(owners, kind="stable"))
            return whole if (np.diff(owners) >= 0).all() else whole[torch.from_numpy(places)]

        return parts[0] if len(parts) == 1 else dataclasses.replace(parts[0], rows=int(starts[-1]), read=read)


def _join(pieces: list[Weights]) -> Weights:
    quantized = [piece for piece in pieces if isinstance(piece, Quantized)]
    return Quantized.join(quantized) if quantized else torch.cat([p for p in pieces if isinstance(p, torch.Tensor)])
