"""A matrix of weights: its shape and its format, known at once, and its rows, read when a runner asks."""

import array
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
    # Experts can each have their own. Then these follow one another, and the rows must stay in the experts' order.
    order: Sequence[int] | None = None

    @property
    def orders(self) -> np.ndarray:
        """int32 [expert, column]. A matrix with a single order, or with none, has one row here."""
        order = np.arange(self.columns) if self.order is None else self.order
        return np.asarray(order, np.int32).reshape(-1, self.columns)

    def take(self, rows: np.ndarray) -> "Matrix":
        return dataclasses.replace(self, rows=len(rows), read=lambda wanted: self.read(rows[wanted]))

    def with_columns(self, places: np.ndarray) -> "Matrix":
        """Input i meets column `places[i]`. The columns move, unless that would part them from their scales."""
        span = self.format.span if isinstance(self.format, Quantization) else 1
        runs = places.reshape(-1, span)
        if (runs != runs[:, :1] // span * span + np.arange(span)).any():
            return dataclasses.replace(self, order=compact_order(np.argsort(places)))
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
        """Cut into runs of these sizes. If the pattern repeats, as it does for experts, each part gets all its runs."""
        repeats = np.arange(self.rows).reshape(-1, sum(sizes))
        return [self.take(part.ravel()) for part in np.split(repeats, np.cumsum(sizes)[:-1], axis=1)]

    def stacks_with(self, other: "Matrix") -> bool:
        return (self.columns, self.format, self.order) == (other.columns, other.format, other.order)

    def chunks(self, multiple: int = 1, weights: int = 2**22) -> Iterator[tuple[int, Weights]]:
        """The first row and the contents of each run of about `weights` weights and a `multiple` of rows."""
        step = max(1, weights // self.columns // multiple) * multiple
        for first in range(0, self.rows, step):
            yield first, self.read(np.arange(first, min(first + step, self.rows)))

    def floats(self, rows: np.ndarray | None = None) -> torch.Tensor:
        """These rows, or all of them, dequantized: fp32, with the columns in the order of the inputs."""
        rows = np.arange(self.rows) if rows is None else rows
        weights = self.read(rows).float()
        if self.order is None:
            return weights
        orders = self.orders
        inputs = orders[rows // (self.rows // len(orders))]  # [row, column]
        return torch.empty_like(weights).scatter_(1, torch.from_numpy(inputs).long(), weights)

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
            by_owner = np.argsort(owners, kind="stable")
            distinct, firsts = np.unique(owners[by_owner], return_index=True)
            runs = np.split(rows[by_owner], firsts[1:])
            pieces: list[Weights] = [
                parts[owner].read(run - starts[owner]) for owner, run in zip(distinct, runs, strict=True)
            ]
            if len(pieces) == 1:
                return pieces[0]
            whole = _join(pieces)
            return whole if (np.diff(owners) >= 0).all() else whole[torch.from_numpy(np.argsort(by_owner))]

        return parts[0] if len(parts) == 1 else dataclasses.replace(parts[0], rows=int(starts[-1]), read=read)

    @staticmethod
    def stack_experts(experts: Sequence["Matrix"]) -> "Matrix":
        """Matrices of one shape and format. Each keeps its own order of columns."""
        stacked = Matrix.stack([dataclasses.replace(expert, order=None) for expert in experts])
        if all(expert.order is None for expert in experts):
            return stacked
        return dataclasses.replace(stacked, order=compact_order(np.concatenate([each.orders for each in experts])))


def compact_order(columns: np.ndarray) -> Sequence[int]:
    """Compares by value, like a tuple, in a tenth of the memory. A model with experts has tens of millions of these."""
    return array.array("i", columns.astype(np.int32).tobytes())


def _join(pieces: list[Weights]) -> Weights:
    quantized = [piece for piece in pieces if isinstance(piece, Quantized)]
    return Quantized.join(quantized) if quantized else torch.cat([p for p in pieces if isinstance(p, torch.Tensor)])
