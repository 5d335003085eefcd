"""The experts' gate and up matrices, which a family asks for as one, and which most files hold as two."""

from dataclasses import dataclass

import numpy as np
import torch

from lookup.models.matrix import Matrix


@dataclass(frozen=True, eq=False, kw_only=True)
class _UnlikeHalves(Matrix):
    """No quantized format holds both halves, so the whole reads as fp32. Split again, each half has its own format."""

    halves: tuple[Matrix, Matrix]
    run: int  # rows of one half that lie together

    def split(self, *sizes: int) -> list[Matrix]:
        return list(self.halves) if sizes == (self.run, self.run) else super().split(*sizes)

    def take(self, rows: np.ndarray) -> Matrix:
        return Matrix(self.rows, self.columns, self.format, self.read).take(rows)


def join_halves(gate: Matrix, up: Matrix, run: int) -> Matrix:
    """`run` rows of each in turn."""
    places = np.arange(2 * gate.rows, dtype=np.int32).reshape(2, -1, run).transpose(1, 0, 2).ravel()
    if gate.stacks_with(up):
        return Matrix.stack([gate, up]).take(places)
    whole = Matrix.stack([Matrix(half.rows, half.columns, torch.float32, half.floats) for half in (gate, up)])
    return _UnlikeHalves(whole.rows, whole.columns, whole.format, whole.take(places).read, halves=(gate, up), run=run)
