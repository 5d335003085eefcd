"""Reads matrices into panels, a few million weights at a time."""

from typing import NamedTuple

import numpy as np
import torch

from lookup.models.matrix import Format, Matrix
from lookup.models.quantized import Quantization, Quantized
from lookup.runners.cpu.buffers import padded, zeros
from lookup.runners.cpu.dots import USABLE_DOTS
from lookup.runners.cpu.float_panels import FloatLayout
from lookup.runners.cpu.integer_panels import IntegerLayout
from lookup.runners.cpu.simd import Static
from lookup.runners.cpu.tiles import PANEL

BLOCK = 2 * PANEL  # the outputs of one task

Layout = FloatLayout | IntegerLayout


class Packed(NamedTuple):
    """One matrix, or one for each expert. Each is padded to whole blocks of outputs, which nothing reads."""

    layout: Static
    panels: np.ndarray  # uint8 [matrix, panel, byte]
    scales: np.ndarray  # [matrix, output]
    bias: np.ndarray  # [matrix, output]
    depth: int


def layout_of(stored: Format, dtype: torch.dtype | None) -> Layout:
    """`dtype` is what the user asked unquantized weights to be."""
    if not isinstance(stored, Quantization):
        return FloatLayout(dtype or stored)
    return FloatLayout(torch.float8_e4m3fn, stored.span) if stored.fp8 else IntegerLayout(stored, USABLE_DOTS[0])


def pack(matrix: Matrix, layout: Layout, bias: torch.Tensor | None = None, count: int = 1) -> Packed:
    """The rows are those of `count` matrices, one after the other."""
    outputs = matrix.rows // count
    width = padded(matrix.rows // count, BLOCK)
    panels = zeros((count * width // PANEL, layout.panel_bytes(matrix.columns)), np.uint8)
    scales = np.ones(count * width, np.float32)
    shifts = np.zeros((count, width), np.float32)
    rows = np.arange(count)[:, None] * outputs + np.minimum(np.arange(width), outputs - 1)
    for first, weights in matrix.take(rows.ravel()).chunks(PANEL):
        last = first + weights.shape[0]
        panels[first // PANEL : last // PANEL] = layout.pack(weights).numpy()
        if isinstance(weights, Quantized) and weights.row_scales is not None:
            scales[first:last] = weights.row_scales.numpy()
    if bias is not None:
        shifts[:, :outputs] = bias.view(count, outputs).numpy()
    panels = panels.reshape(count, width // PANEL, -1)
    return Packed(Static(layout), panels, scales.reshape(count, width), shifts, matrix.columns)
