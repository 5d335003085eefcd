"""MXFP4 and NVFP4: two 4-bit floats in a byte. MXFP4's scales are powers of two. NVFP4's are FP8, times one factor."""

import math

import numpy as np
import torch

from lookup.models.bits import unpacked
from lookup.models.matrix import Matrix
from lookup.models.packed.group import TensorGroup
from lookup.models.quantized import MXFP4, NVFP4, Quantized, mxfp4_scales, nvfp4_scales
from lookup.models.safetensor_files import StoredTensor


def read(group: TensorGroup) -> Matrix:
    scales = group.part("_scales" if group.codes.name.endswith("_blocks") else "_scale")
    format = NVFP4 if scales.dtype == "F8_E4M3" else MXFP4
    group.checked(scales, len(scales.shape) > 1 and scales.shape[:-1] == group.codes.shape[: len(scales.shape) - 1])
    rows = math.prod(scales.shape[:-1])
    columns = scales.shape[-1] * format.span
    group.checked(scales, 2 * math.prod(group.codes.shape) == rows * columns)
    factor = group.part("_global_scale", "_scale_2") if format == NVFP4 else None
    if factor:
        group.checked(factor, math.prod(factor.shape) in (1, math.prod(scales.shape[:-2])))

    def take(stored: StoredTensor, wanted: np.ndarray) -> torch.Tensor:
        return stored.read().view(torch.uint8).view(rows, -1)[wanted]

    def read_rows(wanted: np.ndarray) -> Quantized:
        codes = unpacked(take(group.codes, wanted), 4)
        if factor is None:
            return Quantized(format, codes, mxfp4_scales(take(scales, wanted)))
        factors = factor.read().float().flatten()
        if factor.name.endswith("_global_scale"):  # compressed-tensors divides by it, and ModelOpt multiplies.
            factors = 1 / factors
        each = nvfp4_scales(take(scales, wanted).view(torch.float8_e4m3fn))
        return Quantized(format, codes, each, row_scales=factors[wanted // (rows // len(factors))])

    return Matrix(rows, columns, format, read_rows)
