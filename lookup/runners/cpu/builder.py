"""Adds products and row operations to a program. Each method returns the buffer that will hold its result."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from lookup.models import spec
from lookup.models.matrix import Matrix
from lookup.models.quantized import BLOCK_COLUMNS
from lookup.runners.cpu import operands, products, rows
from lookup.runners.cpu.buffers import Buffer, Count, padded, zeros
from lookup.runners.cpu.integer_panels import IntegerLayout
from lookup.runners.cpu.operations import Kernel
from lookup.runners.cpu.packing import BLOCK, Packed, layout_of, pack
from lookup.runners.cpu.program import Program


@dataclass(frozen=True)
class Groups:
    """Which of `matrices` each row is multiplied by."""

    table: Buffer  # of products.GROUP
    count: Count
    matrices: int = 1


def constant(values: torch.Tensor) -> np.ndarray:
    array = zeros(tuple(values.shape))
    array[...] = values.numpy()
    return array


class Builder:
    """Layers share a buffer that has the same name and shape. So two results in use at once need different names."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.program, self._dtype = Program(), dtype
        self.space = self.program.space
        self._buffers: dict[tuple[Any, ...], Buffer] = {}
        self._tables: dict[Matrix, Packed] = {}
        self._whole: dict[Count, Groups] = {}

    def set_rows(self, count: Count, size: int) -> None:
        """For a step: set a count of rows that are all multiplied by the same matrices."""
        self.space.set(count, size)
        self.space.fill(self._all_of(count).table, [(0, 0, size)] if size else [])

    def exact(self, name: object, count: Count, *shape: int, dtype: npt.DTypeLike = np.float32) -> Buffer:
        if (key := (name, count, shape, dtype)) not in self._buffers:
            self._buffers[key] = self.space.buffer(count, *shape, dtype=dtype)
        return self._buffers[key]

    def buffer(self, name: object, count: Count, width: int) -> Buffer:
        return self.exact(name, count, padded(width, BLOCK))

    def by_row(self, run: Kernel, operation: Any) -> Buffer:
        """The operation's first field is its result."""
        result: Buffer = operation[0]
        self.program.add_by_row(run, operation, result.rows)
        return result

    def embed(self, name: str, tokens: Buffer, table: Matrix, scale: float) -> Buffer:
        assert table.order is None
        self._tables[table] = pack(table, layout_of(table.format, self._dtype))
        out = self.buffer(name, tokens.rows, table.columns)
        return self.by_row(products.embed, products.Embed(out, tokens, self._tables[table], float(scale)))

    def linear(self, name: str, x: Buffer, linear: spec.Linear, groups: Groups | None = None) -> Buffer:
        return self.linears(name, x, [linear], groups)[0]

    def linears(self, name: str, x: Buffer, linears: list[spec.Linear], groups: Groups | None = None) -> list[Buffer]:
        """Neighbours of one format are a single product."""
        groups, results = groups or self._all_of(x.rows), list[Buffer]()
        runs = [
            list(run) for _, run in itertools.groupby(linears, lambda each: (each.matrix.format, each.matrix.order))
        ]
        weights = [self._pack(run, groups.matrices) for run in runs]
        rounded: dict[object, Buffer] = {}
        inputs = [self._input(x, run[0].matrix, each, groups, rounded) for run, each in zip(runs, weights, strict=True)]
        for number, run in enumerate(runs):
            out = self.buffer((name, number), x.rows, weights[number].bias.shape[1])
            self._multiply(out, inputs[number], weights[number], groups, adds=False)
            sizes = (each.matrix.rows // groups.matrices for each in run[:-1])
            results += map(out.from_column, itertools.accumulate(sizes, initial=0))
        return results

    def add_linear(self, out: Buffer, x: Buffer, linear: spec.Linear) -> Buffer:
        weights = self._pack([linear], 1)
        groups = self._all_of(x.rows)
        self._multiply(out, self._input(x, linear.matrix, weights, groups, {}), weights, groups, adds=True)
        return out

    def norm(self, name: str, x: Buffer, norm: spec.Norm | None, parts: int = 1, apart: int | None = None) -> Buffer:
        if norm is None:
            return x
        size = len(norm.weight)
        out, weight = self.buffer(name, x.rows, parts * size), constant(norm.weight)
        return self.by_row(rows.normalize, rows.Normalize(out, x, weight, float(norm.epsilon), parts, apart or size))

    def add(self, out: Buffer, a: Buffer, b: Buffer, size: int, scales: tuple[float, float] = (1, 1)) -> Buffer:
        return self.by_row(rows.add, rows.Add(out, a, float(scales[0]), b, float(scales[1]), size))

    def scale(self, x: Buffer, size: int, factor: float) -> Buffer:
        return x if factor == 1 else self.add(x, x, x, size, (factor, 0))

    def pair(self, name: str, run: Kernel, a: Buffer, b: Buffer, size: int) -> Buffer:
        return self.by_row(run, rows.Pair(self.buffer(name, a.rows, size), a, b, size))

    def activate(self, gate: Buffer, up: Buffer, size: int, f: spec.Activation) -> Buffer:
        out, numbers = self.buffer("activated", gate.rows, size), map(float, (f.slope, f.cubic, f.limit, f.shift))
        return self.by_row(rows.activate, rows.Activate(out, gate, up, size, *numbers))

    def gather(self, x: Buffer, sources: Buffer, size: int) -> Buffer:
        return self.by_row(rows.gather_rows, rows.Gather(self.buffer("gathered", sources.rows, size), x, sources, size))

    def _all_of(self, count: Count) -> Groups:
        if count not in self._whole:
            table = self.space.buffer(self.space.count(), dtype=products.GROUP)
            self._whole[count] = Groups(table, table.rows)
        return self._whole[count]

    def _pack(self, run: list[spec.Linear], count: int) -> Packed:
        if run[0].matrix in self._tables:  # a tied head
            return self._tables[run[0].matrix]
        sizes = [each.matrix.rows for each in run]
        # Each expert's rows of all the matrices go together.
        parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        order = np.hstack([part.reshape(count, -1) for part in parts]).ravel()
        matrix = Matrix.stack([each.matrix for each in run]).take(order)
        bias = torch.cat([torch.zeros(each.matrix.rows) if each.bias is None else each.bias for each in run])
        return pack(matrix, layout_of(matrix.format, self._dtype), bias[order], count)

    def _input(self, x: Buffer, matrix: Matrix, weights: Packed, groups: Groups, made: dict[object, Buffer]) -> Buffer:
        """x as these weights read it. `made` has the forms of x that exist."""
        layout = weights.layout.value
        form = (layout.zero, layout.unit < BLOCK_COLUMNS) if isinstance(layout, IntegerLayout) else None
        key = (form, matrix.orders.tobytes())
        if key not in made:
            if matrix.order is not None:
                out = self.buffer(("reordered", len(made)), x.rows, matrix.columns)
                orders = np.broadcast_to(matrix.orders, (groups.matrices, matrix.columns)).copy()
                x = self.by_row(rows.gather_columns, rows.Reorder(out, x, orders, groups.table))
            made[key] = self._operand(("operand", len(made)), x, matrix.columns, form)
        return made[key]

    def _operand(self, name: object, x: Buffer, depth: int, rounding: tuple[int, bool] | None) -> Buffer:
        if rounding:
            out = self.exact(name, x.rows, depth // BLOCK_COLUMNS, operands.QUANTIZED.itemsize, dtype=np.uint8)
            return self.by_row(operands.quantize_row, operands.QuantizeRow(out, x, *rounding))
        out = self.exact(name, x.rows, -(-depth // operands.RUN), operands.RUN_STRIDE)
        return self.by_row(operands.cut_row, operands.Cut(out, x, depth))

    def _multiply(self, out: Buffer, x: Buffer, weights: Packed, groups: Groups, adds: bool) -> None:
        integers = isinstance(weights.layout.value, IntegerLayout)
        run = products.multiply_integers if integers else products.multiply_floats
        self.program.add(
            run, products.Matmul(out, x, weights, groups.table, adds), groups.count, weights.panels.shape[1] // 2
        )
