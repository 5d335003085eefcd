"""Puts a vision tower's features into the residual, at the nodes that are placeholders of images."""

import torch
import triton
import triton.language as tl

from lookup.runners.cuda.kernels.rows import TILE


def add_features(
    residual: torch.Tensor,
    features: torch.Tensor,
    feature_rows: torch.Tensor,
    multiplier: float = 1.0,
    replaced: torch.Tensor | None = None,
) -> None:
    """`residual += multiplier * features[feature_rows]`, except at the nodes whose row is -1. All are contiguous.

    The same nodes' rows of `replaced` become zeros.
    """
    count, width = residual.shape
    block = triton.next_power_of_2(width)
    rows = max(1, TILE // block)
    _add_features[(triton.cdiv(count, rows),)](
        residual=residual,
        features=features,
        feature_rows=feature_rows,
        replaced=replaced,
        multiplier=multiplier,
        count=count,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _add_features(
    residual: tl.tensor,
    features: tl.tensor,
    feature_rows: tl.tensor,
    replaced: tl.tensor,
    multiplier: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    node = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    row = tl.load(feature_rows + node, node < count, -1)
    at = node * WIDTH + column
    inside = (row >= 0) & (column < WIDTH)
    added = tl.load(features + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(residual + at, tl.load(residual + at, inside, 0.0) + multiplier * added, inside)
    if replaced is not None:
        tl.store(replaced + at, 0.0, inside)
