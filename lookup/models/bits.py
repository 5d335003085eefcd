"""Takes packed bytes apart."""

import numpy as np
import torch


def bit_fields(data: np.ndarray, width: int, run: int = 1) -> np.ndarray:
    """uint8 [row, byte] becomes [row, field], for fields of `width` bits.

    Each `run` of bytes gives the lowest field of all its bytes, then the next field of all of them, and so on.
    """
    if (width, run) == (1, 1):
        return np.unpackbits(data, axis=1, bitorder="little")
    piece = f"V{run}" if run > 1 else "u1"  # A run moves as one element, which is many times as fast as byte by byte.
    flat = np.ascontiguousarray(data.view(piece)).view(np.uint8).ravel()
    fields = np.empty((len(flat) // run, 8 // width), piece)
    for index in range(8 // width):
        fields[:, index] = ((flat >> index * width if index else flat) & 2**width - 1).view(piece)
    return fields.view(np.uint8).reshape(len(data), -1)


def unpacked(words: torch.Tensor, width: int) -> torch.Tensor:
    """uint8 [row, field], where each row of `words` is a stream of fields of `width` bits, from the lowest bit up."""
    data = np.ascontiguousarray(words.numpy()).view(np.uint8)
    if 8 % width == 0:
        return torch.from_numpy(bit_fields(data, width))
    count = 8 * data.shape[1] // width
    bits = bit_fields(data, 1)[:, : count * width].reshape(len(data), count, width)
    return torch.from_numpy(np.packbits(bits, axis=2, bitorder="little")[..., 0])
