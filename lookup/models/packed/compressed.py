"""compressed-tensors' pack-quantized integers: codes packed along the inputs, and zeros along the outputs."""

import numpy as np
import torch

from lookup.models.bits import unpacked
from lookup.models.matrix import Matrix
from lookup.models.packed.group import TensorGroup, integer_matrix


def read(group: TensorGroup) -> Matrix:
    rows, columns = group.part("_shape", shape=(2,)).read().tolist()
    words = group.codes
    scales = group.part("_scale")
    packed_zeros = group.find("_zero_point")
    bits = 32 * words.shape[-1] // max(columns, 1)
    group.checked(words, words.shape[:-1] == (rows,) and 1 <= bits <= 8)
    group.checked(scales, scales.shape[:-1] == (rows,) or scales.shape in ((), (1,)))
    count = scales.shape[-1] if scales.shape else 1  # of a row's scales
    if packed_zeros:
        group.checked(packed_zeros, packed_zeros.shape == (-(-rows * bits // 32), count))

    def zeros(wanted: np.ndarray) -> torch.Tensor:
        return unpacked(group.part("_zero_point").read().T, bits).T[wanted]

    return integer_matrix(
        group,
        shape=(rows, columns),
        bits=bits,
        size=group.sharing(scales, columns, count),
        scale_tensor=scales,
        codes=lambda wanted: unpacked(words.read()[wanted], bits)[:, :columns],
        scales=lambda wanted: scales.read().expand(rows, count)[wanted],
        zeros=zeros if packed_zeros else None,
    )
