"""AWQ in its usual layout, GEMM: a word holds eight outputs' codes for one input, the even outputs first."""

import functools

import numpy as np
import torch

from lookup.models.bits import unpacked
from lookup.models.matrix import Matrix
from lookup.models.packed.group import TensorGroup, integer_matrix
from lookup.models.safetensor_files import StoredTensor


def read(group: TensorGroup) -> Matrix:
    words = group.checked(group.codes, len(group.codes.shape) == 2)
    scales = group.part("scales")
    columns = words.shape[0]
    rows = 8 * words.shape[1]
    count = group.checked(scales, scales.shape[1:] == (rows,)).shape[0]
    return integer_matrix(
        group,
        shape=(rows, columns),
        bits=4,
        size=group.sharing(scales, columns, count),
        scale_tensor=scales,
        codes=functools.partial(_rows, words),
        scales=lambda wanted: scales.read().T[wanted],
        zeros=functools.partial(_rows, group.part("qzeros", shape=(count, rows // 8))),
    )


def _rows(stored: StoredTensor, rows: np.ndarray) -> torch.Tensor:
    words, places = np.unique(rows // 8, return_inverse=True)
    return unpacked(stored.read()[:, words], 4).T[8 * places + rows % 8 // 2 + rows % 2 * 4].contiguous()
