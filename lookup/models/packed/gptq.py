"""GPTQ: codes packed along the inputs, with the outputs innermost."""

import numpy as np
import torch

from lookup.errors import UnsupportedError
from lookup.models.bits import unpacked
from lookup.models.matrix import Matrix
from lookup.models.packed.group import TensorGroup, integer_matrix


def read(group: TensorGroup) -> Matrix:
    words = group.codes
    scales = group.part("scales")
    packed_zeros = group.part("qzeros")
    group.checked(words, len(words.shape) == 2)
    group.checked(scales, scales.shape[1:] == words.shape[1:])
    count, rows = scales.shape
    bits = 32 * packed_zeros.shape[-1] // rows  # Layers may differ in this.
    group.checked(packed_zeros, 2 <= bits <= 8 and packed_zeros.shape[:-1] == (count,))
    if bits not in (2, 3, 4, 8):
        raise UnsupportedError(f"GPTQ in {bits} bits")
    columns = 32 * words.shape[0] // bits

    def zeros(wanted: np.ndarray) -> torch.Tensor:
        return _zeros(packed_zeros.read(), bits, group.scheme.layout)[:, wanted].T

    symmetric = bool((zeros(np.arange(rows)) == 2 ** (bits - 1)).all())
    return integer_matrix(
        group,
        shape=(rows, columns),
        bits=bits,
        size=group.sharing(scales, columns, count),
        scale_tensor=scales,
        codes=lambda wanted: unpacked(words.read().T[wanted], bits),
        scales=lambda wanted: scales.read().T[wanted],
        zeros=None if symmetric else zeros,
    )


def _zeros(words: torch.Tensor, bits: int, layout: str) -> torch.Tensor:
    """GPTQ v1 stores each zero point minus one. It subtracts on whole words, so a 0 borrows from its neighbour."""
    if layout == "gptq_v2":
        return unpacked(words, bits)
    if bits == 3:
        return (unpacked(words, bits) + 1) & 7
    return unpacked(words + (2**32 - 1) // (2**bits - 1), bits)
