"""Cuts a linear by its outputs or by its inputs, for tensor parallelism. No weights are read until a runner asks."""

import dataclasses
import math

import numpy as np
import torch

from lookup.models.matrix import Matrix
from lookup.models.quantized import BLOCK_COLUMNS, Quantization, Quantized
from lookup.models.spec import Linear

_IMBALANCE = 1.125  # How far the largest share may exceed an even one, before spans are cut to even them out.


def even_share(count: int, rank: int, size: int) -> np.ndarray:
    """A run of `range(count)`. Rank 0 has the most other work, so it never has a longer one than another rank."""
    return np.arange(rank * count // size, (rank + 1) * count // size)


def expand(units: np.ndarray, width: int) -> np.ndarray:
    """The channels of these heads, or of any other units that have `width` of them each."""
    return np.asarray(units[:, None] * width + np.arange(width)).ravel()


def share_of_inputs(matrix: Matrix, rank: int, size: int) -> np.ndarray | None:
    """[expert, input], as in `Matrix.orders`, where any inputs will do. None if there are too few to go round.

    They are those of a run of the stored columns. So even in activation order, a rank gets whole groups.
    """
    columns = matrix.columns
    unit = math.lcm(matrix.format.span, BLOCK_COLUMNS) if isinstance(matrix.format, Quantization) else 1
    while unit % (2 * BLOCK_COLUMNS) == 0 and (
        columns // unit < size or math.ceil(columns / unit / size) * unit > _IMBALANCE * columns / size
    ):
        unit //= 2
    if columns // unit < size:
        return None
    return matrix.orders[:, expand(even_share(columns // unit, rank, size), unit)].astype(np.int64)


def take_outputs(linear: Linear, rows: np.ndarray) -> Linear:
    """Column parallelism, in Megatron's terms. An adapter's `down` stays the same object, since linears share it."""
    return Linear(
        matrix=linear.matrix.take(rows),
        bias=None if linear.bias is None else linear.bias[rows],
        low_ranks=tuple(dataclasses.replace(term, up=term.up[rows]) for term in linear.low_ranks),
    )


def take_inputs(linear: Linear, inputs: np.ndarray, rank: int) -> Linear:
    """Row parallelism: the ranks' results add up to the whole one. `inputs` is [input], or from `share_of_inputs`."""
    inputs = np.atleast_2d(inputs)
    cut = Linear(
        matrix=take_columns(linear.matrix, inputs),
        bias=linear.bias,
        low_ranks=tuple(dataclasses.replace(term, down=term.down[:, inputs[0]]) for term in linear.low_ranks),
    )
    return with_bias_once(cut, rank)


def with_bias_once(linear: Linear, rank: int) -> Linear:
    return dataclasses.replace(linear, bias=None) if rank else linear


def take_columns(matrix: Matrix, inputs: np.ndarray) -> Matrix:
    """Column j of the result meets input `inputs[expert, j]`. Every expert must store those in the same columns.

    Quantized weights keep their codes and scales if the columns are whole blocks. Otherwise they become float16,
    which happens where attention's output is in activation order, or is cut between heads in the middle of a block.
    """
    stored = np.argsort(matrix.orders[0])[inputs[0]]
    format = matrix.format
    if isinstance(format, Quantization) and (run := _run_length(stored, math.lcm(format.span, BLOCK_COLUMNS))):
        return _take_runs(matrix, format, stored, run)
    dtype = torch.float16 if isinstance(format, Quantization) else format
    # A slice of a mapped file touches only its own pages.
    columns = slice(stored[0], stored[-1] + 1) if (np.diff(stored) == 1).all() else torch.from_numpy(stored)

    def read(rows: np.ndarray) -> torch.Tensor:
        weights = matrix.read(rows)
        floats = weights.float() if isinstance(weights, Quantized) else weights
        return floats[:, columns].to(dtype).contiguous()

    return Matrix(matrix.rows, len(stored), dtype, read)


def _run_length(columns: np.ndarray, longest: int) -> int | None:
    """The most blocks' worth of columns that divides `longest`, and of whose aligned runs `columns` is made."""
    for run in range(longest, 0, -BLOCK_COLUMNS):
        if longest % run == 0 and np.array_equal(columns, expand(columns[::run] // run, run)):
            return run
    return None


def _take_runs(matrix: Matrix, format: Quantization, columns: np.ndarray, run: int) -> Matrix:
    """Where a run is a part of a span or of a group, each part gets a copy of the scale. That rounds nothing."""
    span = math.gcd(format.span, run)
    group = format.group and math.gcd(format.group, run)
    narrowed = dataclasses.replace(format, span=span, group=group)
    spans = columns[::span] // format.span
    groups = columns[::group] // (format.group or 1)

    def read(rows: np.ndarray) -> Quantized:
        whole = matrix.read(rows)
        assert isinstance(whole, Quantized)
        return Quantized(
            narrowed,
            codes=whole.codes.unflatten(1, (-1, run))[:, columns[::run] // run].flatten(1),
            scales=whole.scales[:, spans],
            scale_steps=None if whole.scale_steps is None else whole.scale_steps[:, groups],
            offsets=None if whole.offsets is None else whole.offsets[:, spans],
            offset_steps=None if whole.offset_steps is None else whole.offset_steps[:, groups],
            row_scales=whole.row_scales,
        )

    return Matrix(matrix.rows, len(columns), narrowed, read)
