"""Adds matmuls and row operations to a program. Each method returns the buffer that will hold its result."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from lookup.models import spec
from lookup.models.matrix import Matrix
from lookup.models.quantized import BLOCK_COLUMNS
from lookup.models.transforms.fuse import FusedLinear, fuse_linears
from lookup.runners.cpu import lora, operands, products, rows
from lookup.runners.cpu.buffers import Buffer, Count, padded, zeros
from lookup.runners.cpu.integer_panels import IntegerLayout
from lookup.runners.cpu.lora_packing import pack_low_ranks
from lookup.runners.cpu.operations import Kernel
from lookup.runners.cpu.packing import BLOCK, Packed, layout_of, pack
from lookup.runners.cpu.program import Program
from lookup.runners.cpu.streaming import new_streaming
from lookup.runners.cpu.tiles import PANEL

if TYPE_CHECKING:
    from lookup.runners.parallel.group import RankGroup


@dataclass(frozen=True)
class Groups:
    """The groups of a grouped matmul: which of `matrices` each row is multiplied by."""

    table: Buffer  # of products.GROUP
    count: Count
    matrices: int = 1


class _InputQuantization(NamedTuple):
    """How activations are quantized for some integer weights. See `operands.QuantizeRow`."""

    zero: int
    halves: bool
    pairs: bool


def constant(values: torch.Tensor) -> np.ndarray:
    array = zeros(tuple(values.shape))
    array[...] = values.numpy()
    return array


class Builder:
    """Layers share a buffer that has the same name and shape. So two results in use at once need different names."""

    def __init__(
        self,
        dtype: torch.dtype | None,
        beside: "Builder | None" = None,
        adapters: int = 0,
        ranks: "RankGroup | None" = None,
    ) -> None:
        """It shares the embeddings and heads that `beside` has packed. `adapters` is how many the model has."""
        self.program = Program()
        self.ranks = ranks
        self.streaming: np.ndarray = beside.streaming if beside else new_streaming()
        self._dtype = dtype
        self.space = self.program.space
        self._buffers: dict[tuple[Any, ...], Buffer] = {}
        self._tables: dict[Matrix, Packed] = dict(beside._tables) if beside else {}
        self._weights: dict[tuple[spec.Linear, ...], list[Packed]] = {}
        self._whole: dict[Count, Groups] = {}
        self._adapters = adapters
        self.adapter_tiles = self.space.buffer(self.space.count(), dtype=lora.TILE)  # the step's nodes, by adapter

    def set_rows(self, count: Count, size: int) -> None:
        """For a step: set a count of rows that are all multiplied by the same matrices."""
        self.space.set(count, size)
        self.space.fill(self._all_of(count).table, [(0, 0, size)] if size else [])

    def exact(self, name: object, count: Count, *shape: int, dtype: npt.DTypeLike = np.float32) -> Buffer:
        """A buffer of exactly this shape, where `buffer` pads its rows."""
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

    def all_reduce(self, x: Buffer) -> Buffer:
        """Sum x over the ranks, in place. That takes in its padding, so it must have the same shape on every rank."""
        ranks = self.ranks
        space = self.space
        assert ranks and not x.start
        self.program.add_collective(lambda: ranks.all_reduce(torch.from_numpy(space.read(x))))
        return x

    def table(self, matrix: Matrix, bias: torch.Tensor | None = None) -> Packed:
        """Pack a matrix with a row for each token. Later lookups and matmuls all use this one copy."""
        if matrix not in self._tables:
            self._tables[matrix] = pack(matrix, layout_of(matrix.format, self._dtype), bias)
        return self._tables[matrix]

    def table_view(self, matrix: Matrix, first: int, last: int) -> Matrix:
        """The rows `first` to `last` of a table, which matmuls read where they lie. `first` is a multiple of BLOCK."""
        whole = self.table(matrix)
        stop = padded(last, BLOCK)
        view = matrix.take(np.arange(first, last))
        self._tables[view] = whole._replace(
            panels=whole.panels[:, first // PANEL : stop // PANEL],
            scales=whole.scales[:, first:stop],
            bias=whole.bias[:, first:stop],
        )
        return view

    def embed(self, name: str, tokens: Buffer, table: Matrix, scale: float) -> Buffer:
        assert table.order is None
        out = self.buffer(name, tokens.rows, table.columns)
        return self.by_row(products.embed, products.Embed(out, tokens, self.table(table), float(scale)))

    def linear(self, name: str, x: Buffer, linear: spec.Linear, groups: Groups | None = None) -> Buffer:
        return self.linears(name, x, [linear], groups)[0]

    def linears(self, name: str, x: Buffer, linears: list[spec.Linear], groups: Groups | None = None) -> list[Buffer]:
        """A result for each linear. Neighbours of one format are fused into a single matmul."""
        groups = groups or self._all_of(x.rows)
        fused = fuse_linears(linears, experts=groups.matrices)
        if (key := tuple(linears)) not in self._weights:
            self._weights[key] = [self._pack(each, groups.matrices) for each in fused]
        weights = self._weights[key]
        # Prepare all inputs before the first matmul, so that their row operations share one phase.
        prepared: dict[object, Buffer] = {}
        inputs = [
            self._input(x, each.matrix, packed, groups, prepared) for each, packed in zip(fused, weights, strict=True)
        ]
        results: list[Buffer] = []
        for number, each in enumerate(fused):
            out = self.buffer((name, number), x.rows, weights[number].bias.shape[1])
            expand = self._shrink(out, x, each, weights[number])
            self._multiply(out, inputs[number], weights[number], groups, adds=False, expand=expand)
            results += map(out.from_column, itertools.accumulate(each.sizes[:-1], initial=0))
        return results

    def add_linear(self, out: Buffer, x: Buffer, linear: spec.Linear) -> Buffer:
        """`out += linear(x)`."""
        [fused] = fuse_linears([linear])
        weights = self._pack(fused, count=1)
        groups = self._all_of(x.rows)
        operand = self._input(x, linear.matrix, weights, groups, prepared={})
        self._multiply(out, operand, weights, groups, adds=True, expand=self._shrink(out, x, fused, weights))
        return out

    def norm(self, name: str, x: Buffer, norm: spec.Norm | None, parts: int = 1, apart: int | None = None) -> Buffer:
        if norm is None:
            return x
        size = len(norm.weight)
        out = self.buffer(name, x.rows, parts * size)
        weight = constant(norm.weight)
        return self.by_row(rows.normalize, rows.Normalize(out, x, weight, float(norm.epsilon), parts, apart or size))

    def add(self, out: Buffer, a: Buffer, b: Buffer, size: int, scales: tuple[float, float] = (1, 1)) -> Buffer:
        a_scale, b_scale = scales
        return self.by_row(rows.add, rows.Add(out, a, float(a_scale), b, float(b_scale), size))

    def scale(self, x: Buffer, size: int, factor: float) -> Buffer:
        return x if factor == 1 else self.add(x, x, x, size, scales=(factor, 0))

    def pair(self, name: str, run: Kernel, a: Buffer, b: Buffer, size: int) -> Buffer:
        return self.by_row(run, rows.Pair(self.buffer(name, a.rows, size), a, b, size))

    def activate(self, gate: Buffer, up: Buffer, size: int, f: spec.Activation) -> Buffer:
        operation = rows.Activate(
            out=self.buffer("activated", gate.rows, size),
            gate=gate,
            up=up,
            size=size,
            slope=float(f.slope),
            cubic=float(f.cubic),
            limit=float(f.limit),
            shift=float(f.shift),
        )
        return self.by_row(rows.activate, operation)

    def squared_relu(self, x: Buffer, size: int) -> Buffer:
        return self.by_row(rows.squared_relu, rows.Single(self.buffer("activated", x.rows, size), x, size))

    def gather(self, x: Buffer | np.ndarray, sources: Buffer, size: int) -> Buffer:
        return self.by_row(rows.gather_rows, rows.Gather(self.buffer("gathered", sources.rows, size), x, sources, size))

    def logits(self, x: Buffer, model: spec.Model, head: Matrix) -> Buffer:
        """`head` is the model's head, or some of its rows."""
        self.table(head)
        logits = self.scale(self.linear("logits", x, spec.Linear(head)), head.rows, model.logit_scale)
        if model.logit_cap:
            self.by_row(rows.cap, rows.Cap(logits, float(model.logit_cap), head.rows))
        return logits

    def _all_of(self, count: Count) -> Groups:
        if count not in self._whole:
            table = self.space.buffer(self.space.count(), dtype=products.GROUP)
            self._whole[count] = Groups(table, table.rows)
        return self._whole[count]

    def _pack(self, fused: FusedLinear, count: int) -> Packed:
        if fused.matrix in self._tables:
            return self._tables[fused.matrix]
        return pack(fused.matrix, layout_of(fused.matrix.format, self._dtype), fused.bias, count)

    def _input(
        self, x: Buffer, matrix: Matrix, weights: Packed, groups: Groups, prepared: dict[object, Buffer]
    ) -> Buffer:
        """x in the layout that these weights need. `prepared` caches the layouts of x that were made already."""
        layout = weights.layout.value
        quantization = None
        if isinstance(layout, IntegerLayout):
            quantization = _InputQuantization(zero=layout.zero, halves=layout.unit < BLOCK_COLUMNS, pairs=layout.wraps)
        key = (quantization, matrix.orders.tobytes())
        if key not in prepared:
            if matrix.order is not None:
                out = self.buffer(("reordered", len(prepared)), x.rows, matrix.columns)
                orders = np.broadcast_to(matrix.orders, (groups.matrices, matrix.columns)).copy()
                x = self.by_row(rows.gather_columns, rows.Reorder(out, x, orders, groups.table))
            prepared[key] = self._operand(("operand", len(prepared)), x, matrix.columns, quantization)
        return prepared[key]

    def _operand(self, name: object, x: Buffer, depth: int, quantization: _InputQuantization | None) -> Buffer:
        if quantization:
            out = self.exact(name, x.rows, depth // BLOCK_COLUMNS, operands.QUANTIZED.itemsize, dtype=np.uint8)
            operation = operands.QuantizeRow(out, x, **quantization._asdict())
            return self.by_row(operands.quantize_row, operation)
        out = self.exact(name, x.rows, -(-depth // operands.RUN), operands.RUN_STRIDE)
        return self.by_row(operands.cut_row, operands.Cut(out, x, depth))

    def _shrink(self, out: Buffer, x: Buffer, fused: FusedLinear, base: Packed) -> lora.Expand | None:
        """Add the first half of any adapters' terms. Returns the second half, which goes with the base's matmul."""
        if not any(linear.low_ranks for linear in fused.linears):
            return None
        integers = isinstance(base.layout.value, IntegerLayout)
        # Beside integer weights, fp32's extra bits would be worth nothing, and reading them would slow every step.
        dtype = self._dtype or (torch.bfloat16 if integers else None)
        packed = pack_low_ranks(fused.linears, self._adapters, dtype)
        strips = packed.downs.shape[1]
        tiles = self.adapter_tiles
        shrunk = self.buffer("shrunk", x.rows, strips * lora.STRIP)
        shrink = lora.Shrink(shrunk, x, fused.matrix.columns, tiles, packed.downs, packed.weights)
        self.program.add(lora.shrink, shrink, tiles.rows, strips)
        return lora.Expand(out, shrunk, tiles, packed.ups, packed.weights, integers, self.streaming)

    def _multiply(
        self, out: Buffer, x: Buffer, weights: Packed, groups: Groups, adds: bool, expand: lora.Expand | None
    ) -> None:
        integers = isinstance(weights.layout.value, IntegerLayout)
        run = products.multiply_integers if integers else products.multiply_floats
        self.program.add(
            run,
            products.Matmul(out, x, weights, groups.table, adds, self.streaming),
            groups.count,
            weights.panels.shape[1] // 2,
        )
        if expand:
            self.program.extend(lora.expand, expand)
