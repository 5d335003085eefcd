"""FP8 and INT8: a byte for each weight, and a scale for the tensor, for each row, or for each block."""

import math

import numpy as np
import torch

from lookup.models.matrix import Matrix
from lookup.models.packed.group import TensorGroup, integer_matrix, spans
from lookup.models.quantized import Quantization, Quantized
from lookup.models.safetensor_files import StoredTensor


def read(group: TensorGroup) -> Matrix:
    stored = group.checked(group.codes, len(group.codes.shape) > 1)
    scale_tensor = group.part("_scale", "_scale_inv")
    experts = math.prod(stored.shape[:-2])
    grid = _grid(group, scale_tensor)
    step = -1 if group.transposed else 1
    rows, columns = stored.shape[-2:][::step]
    down, across = grid[1:][::step]
    height = group.sharing(scale_tensor, rows, down)
    size = group.sharing(scale_tensor, columns, across)

    def take(tensor: torch.Tensor, shape: tuple[int, ...], wanted: np.ndarray, height: int) -> torch.Tensor:
        expert, row = np.divmod(wanted, rows)
        whole = tensor.view(shape).expand(experts, -1, -1)
        return (whole.mT if group.transposed else whole)[expert, row // height].contiguous()

    def codes(wanted: np.ndarray) -> torch.Tensor:
        return take(stored.read().view(torch.uint8), (experts, *stored.shape[-2:]), wanted, 1)

    def scales(wanted: np.ndarray) -> torch.Tensor:
        if scale_tensor.dtype in ("U8", "F8_E8M0"):  # powers of two
            return torch.exp2(take(scale_tensor.read().view(torch.uint8), grid, wanted, height).float() - 127)
        return take(scale_tensor.read(), grid, wanted, height).float()

    if stored.dtype == "I8":
        if points := group.find("_zero_point"):
            group.checked(points, points.shape == scale_tensor.shape)

        def zeros(wanted: np.ndarray) -> torch.Tensor:
            return take(group.part("_zero_point").read(), grid, wanted, height).short() + 128

        return integer_matrix(
            group,
            shape=(experts * rows, columns),
            bits=8,
            size=size,
            scale_tensor=scale_tensor,
            codes=lambda wanted: codes(wanted) ^ 128,
            scales=scales,
            zeros=zeros if points else None,
        )
    span, owners = spans(columns, size)
    format = Quantization("FP8", 8, span, torch.float32, fp8=True)
    return Matrix(experts * rows, columns, format, lambda r: Quantized(format, codes(r), scales(r)[:, owners]))


def _grid(group: TensorGroup, scales: StoredTensor) -> tuple[int, ...]:
    """The number of scales along the experts, and along each of the other two dimensions."""
    rank = len(group.codes.shape)
    shape = scales.shape
    shape = shape[::2] if len(shape) == 2 * rank else shape  # ModelOpt puts a dimension of 1 after each.
    grid = (1,) * (3 - rank) + shape + (1,) * (rank - len(shape))
    group.checked(scales, len(grid) == 3 and grid[0] in (1, math.prod(group.codes.shape[:-2])))
    group.checked(scales, math.prod(grid) == math.prod(scales.shape))
    return grid
