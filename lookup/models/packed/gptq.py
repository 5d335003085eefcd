"""GPTQ: codes packed along the inputs, with the outputs innermost."""

import numpy as np
import torch

from lookup.errors import UnsupportedError
from lookup.models.bits import unpacked
from lookup.models.matrix import Matrix
from lookup.models.packed.group import TensorGroup, integer_matrix


def read(group: TensorGroup) -> Matrix:
    words, scales, packed_zeros = group.codes, group.part("scales"), group.part("qzeros")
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
        (rows, columns),
        bits,
        group.sharing(scales, columns, count),
        scales,
        lambda wanted: unpacked(words.read().T[wanted], bits),
        lambda wanted: scales.read().T[wanted],
        None if symmetric else zeros,
    )


def _zeros(words: torch.Tensor, bits: int, layout: str) -> torch.Tensor:
    """The first layout stores each less one. That is taken from whole words, so a 0 has borrowed from its neighbour."""
    if layout == "gptq_v2":
        return unpacked(words, bits)
    if bits == 3:
        return (unpacked(words, bits) + 1) & 7
    return unpacked(words + (2**32 - 1) // (2**bits - 1), bits)
