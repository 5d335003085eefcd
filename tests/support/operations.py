"""Runs the cpu runner's operations on arrays."""

import numpy as np
import torch

from lookup.runners.cpu.builder import Builder
from lookup.runners.cpu.program import Interpreter


def rounded_to_bytes(x, matrix):
    """Activations as the integer products see them: each block of 32 has its own scale, and 255 levels."""
    if isinstance(matrix.format, torch.dtype) or matrix.format.fp8:
        return x
    order = np.array(matrix.order or range(matrix.columns))
    blocks = x[..., order].unflatten(-1, (-1, 32))
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20)
    return ((blocks * (torch.tensor(127.0) / peaks)).round() * (peaks / 127)).flatten(-2)[..., np.argsort(order)]


class Bench:
    """A program over `rows` rows. Add operations through `builder`, and then ask for a `result`."""

    def __init__(self, rows):
        self.builder = Builder(None)
        self.space = self.builder.space
        self.rows = self.space.count(rows)

    def given(self, values):
        if not values.is_floating_point():
            buffer = self.space.buffer(self.rows, dtype=np.int32)
            self.space.fill(buffer, values.numpy())
            return buffer
        buffer = self.builder.buffer(object(), self.rows, values.shape[1])
        self.space.read(buffer)[:, : values.shape[1]] = values.numpy()
        return buffer

    def result(self, buffer, width):
        self.builder.set_rows(self.rows, self.space.counts[self.rows.index])
        interpreter = Interpreter(self.builder.program, threads=2)
        interpreter.run()
        interpreter.close()
        return torch.tensor(self.space.read(buffer)[:, buffer.start : buffer.start + width])
