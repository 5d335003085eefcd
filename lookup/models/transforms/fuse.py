"""Fuses linears that read the same input into one matmul, as in a merged QKV or gate-up projection."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lookup.models.matrix import Matrix
from lookup.models.spec import Linear


@dataclass(frozen=True, eq=False)
class FusedLinear:
    """With experts, the rows are ordered [expert, linear, output], so that each expert's rows stay together."""

    matrix: Matrix
    bias: torch.Tensor | None  # [row]. None if none of the linears has a bias.
    sizes: list[int]  # the outputs of each linear, for one expert
    linears: tuple[Linear, ...]  # that it is made of


def fuse_linears(linears: Sequence[Linear], experts: int = 1) -> list[FusedLinear]:
    """Fuse each run of neighbours that have the same format. The outputs keep their order, and no weights are read."""
    runs: list[list[Linear]] = []
    for linear in linears:
        if not runs or not runs[-1][0].matrix.stacks_with(linear.matrix):
            runs.append([])
        runs[-1].append(linear)
    return [_fuse(run, experts) for run in runs]


def _fuse(linears: list[Linear], experts: int) -> FusedLinear:
    heights = [linear.matrix.rows for linear in linears]
    rows_by_linear = np.split(np.arange(sum(heights)), np.cumsum(heights)[:-1])
    order = np.hstack([rows.reshape(experts, -1) for rows in rows_by_linear]).ravel()

    matrix = linears[0].matrix  # A lone matrix stays the same object, which is how a tied head is recognised.
    if len(linears) > 1:
        matrix = Matrix.stack([linear.matrix for linear in linears]).take(order)

    bias = None
    if present := [linear.bias for linear in linears if linear.bias is not None]:
        biases = [present[0].new_zeros(each.matrix.rows) if each.bias is None else each.bias for each in linears]
        bias = torch.cat(biases)[torch.from_numpy(order)]
    return FusedLinear(matrix, bias, sizes=[height // experts for height in heights], linears=tuple(linears))
