"""GGUF's types of tensor. A row is a run of blocks, and each function here turns blocks into the parts of `Quantized`.

Each takes uint8 [block, byte], and first cuts it into the fields of the block, by their sizes in bytes.
"""

from collections.abc import Callable

import numpy as np
import torch

from lookup.errors import LoadError
from lookup.models.bits import bit_fields
from lookup.models.gguf.header import GgufTensor
from lookup.models.matrix import Matrix
from lookup.models.quantize import Q4_0, Q8_0, quantize
from lookup.models.quantized import MXFP4, NVFP4, Quantization, Quantized, mxfp4_scales, nvfp4_scales

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF = torch.float16

Parts = dict[str, np.ndarray | torch.Tensor]


def _fields(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    return np.split(blocks, np.cumsum(sizes)[:-1], axis=1)


def _half(data: np.ndarray) -> np.ndarray:
    return data.view(np.float16).copy()


def _q8_0(blocks: np.ndarray) -> Parts:
    scale, codes = _fields(blocks, 2, 32)
    return {"codes": codes.view("V32").copy().view(np.uint8) ^ 128, "scales": _half(scale)}


def _q4_0(blocks: np.ndarray) -> Parts:
    scale, codes = _fields(blocks, 2, 16)
    return {"codes": bit_fields(codes, 4, 16), "scales": _half(scale)}


def _q4_1(blocks: np.ndarray) -> Parts:
    scale, offset, codes = _fields(blocks, 2, 2, 16)
    return {"codes": bit_fields(codes, 4, 16), "scales": _half(scale), "offsets": _half(offset)}


def _five_bits(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return np.asarray(bit_fields(low, 4, 16) | bit_fields(high, 1) * np.uint8(16))


def _q5_0(blocks: np.ndarray) -> Parts:
    scale, high, low = _fields(blocks, 2, 4, 16)
    return {"codes": _five_bits(high, low), "scales": _half(scale)}


def _q5_1(blocks: np.ndarray) -> Parts:
    scale, offset, high, low = _fields(blocks, 2, 2, 4, 16)
    return {"codes": _five_bits(high, low), "scales": _half(scale), "offsets": _half(offset)}


def _q3_k(blocks: np.ndarray) -> Parts:
    high, low, steps_low, steps_high, scale = _fields(blocks, 32, 64, 8, 4, 2)
    steps = bit_fields(steps_low, 4, 8) | bit_fields(steps_high, 2, 4) << 4
    codes = bit_fields(low, 2, 32) | bit_fields(high, 1, 32) * np.uint8(4)
    return {"codes": codes, "scales": _half(scale), "scale_steps": steps.view(np.int8) - 32}


def _two_levels(head: np.ndarray) -> Parts:
    """Eight 6-bit steps of each kind. The last four keep their top two bits above the first four."""
    scale, minimum, of_scales, of_offsets, shared = _fields(head, 2, 2, 4, 4, 4)
    return {
        "scales": _half(scale),
        "offsets": -_half(minimum),
        "scale_steps": np.hstack([of_scales & 63, shared & 15 | of_scales >> 6 << 4]).view(np.int8),
        "offset_steps": np.hstack([of_offsets & 63, shared >> 4 | of_offsets >> 6 << 4]).view(np.int8),
    }


def _q4_k(blocks: np.ndarray) -> Parts:
    head, codes = _fields(blocks, 16, 128)
    return {"codes": bit_fields(codes, 4, 32), **_two_levels(head)}


def _q5_k(blocks: np.ndarray) -> Parts:
    head, high, low = _fields(blocks, 16, 32, 128)
    return {"codes": bit_fields(low, 4, 32) | bit_fields(high, 1, 32) * np.uint8(16), **_two_levels(head)}


def _q6_k(blocks: np.ndarray) -> Parts:
    low, high, steps, scale = _fields(blocks, 128, 64, 16, 2)
    codes = bit_fields(low, 4, 64) | bit_fields(high, 2, 32) * np.uint8(16)
    return {"codes": codes, "scales": _half(scale), "scale_steps": steps.view(np.int8).copy()}


def _iq4_xs(blocks: np.ndarray) -> Parts:
    scale, steps_high, steps_low, codes = _fields(blocks, 2, 2, 4, 128)
    steps = bit_fields(steps_low, 4) | bit_fields(steps_high, 2) << 4
    return {"codes": bit_fields(codes, 4, 16), "scales": _half(scale), "scale_steps": steps.view(np.int8) - 32}


def _mxfp4(blocks: np.ndarray) -> Parts:
    exponent, codes = _fields(blocks, 1, 16)
    return {"codes": bit_fields(codes, 4, 16), "scales": mxfp4_scales(torch.from_numpy(exponent.copy()))}


def _nvfp4(blocks: np.ndarray) -> Parts:
    scales, codes = _fields(blocks, 4, 32)
    unsigned = torch.from_numpy(np.where(scales & 127 == 127, 0, scales & 127))  # llama.cpp reads NaN as zero.
    return {"codes": bit_fields(codes, 4, 8), "scales": nvfp4_scales(unsigned.view(torch.float8_e4m3fn))}


BLOCK_TYPES: dict[str, tuple[Quantization, Callable[[np.ndarray], Parts]]] = {
    format.name: (format, unpack)
    for format, unpack in [
        (Q8_0, _q8_0),
        (Q4_0, _q4_0),
        (Quantization("Q4_1", 4, 32, _HALF, offsets=True), _q4_1),
        (Quantization("Q5_0", 5, 32, _HALF, zero=16), _q5_0),
        (Quantization("Q5_1", 5, 32, _HALF, offsets=True), _q5_1),
        (Quantization("Q3_K", 4, 256, _HALF, zero=4, group=16), _q3_k),
        (Quantization("Q4_K", 4, 256, _HALF, group=32, offsets=True), _q4_k),
        (Quantization("Q5_K", 5, 256, _HALF, group=32, offsets=True), _q5_k),
        (Quantization("Q6_K", 6, 256, _HALF, zero=32, group=16), _q6_k),
        (Quantization("IQ4_NL", 4, 32, _HALF, table=_IQ4_LEVELS), _q4_0),
        (Quantization("IQ4_XS", 4, 256, _HALF, table=_IQ4_LEVELS, group=32), _iq4_xs),
        (MXFP4, _mxfp4),
        (NVFP4, _nvfp4),
    ]
}


def read_matrix(tensor: GgufTensor, row_scales: torch.Tensor | None = None) -> Matrix:
    """In the file's own format where the runners have it, or else requantized to Q8_0. `row_scales` are NVFP4's."""
    rows = tensor.rows
    columns = tensor.shape[-1]
    if dtype := FLOAT_TYPES.get(tensor.type):
        return Matrix(rows, columns, dtype, lambda wanted: torch.from_numpy(tensor.read(wanted)).view(dtype))
    if tensor.type not in BLOCK_TYPES:
        return quantize(_dequantized(tensor), Q8_0)
    format, unpack = BLOCK_TYPES[tensor.type]
    block_bytes = tensor.row_bytes // (columns // (64 if format == NVFP4 else format.span))

    def read(wanted: np.ndarray) -> Quantized:
        blocks = tensor.read(wanted).reshape(-1, block_bytes)
        parts = {name: torch.as_tensor(part).reshape(len(wanted), -1) for name, part in unpack(blocks).items()}
        if format.row_scales:
            parts["row_scales"] = torch.ones(len(wanted)) if row_scales is None else row_scales[wanted]
        return Quantized(format, **parts)

    return Matrix(rows, columns, format, read)


def _dequantized(tensor: GgufTensor) -> Matrix:
    from gguf import GGMLQuantizationType, dequantize

    def read(rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(dequantize(tensor.read(rows), GGMLQuantizationType[tensor.type]))

    try:
        read(np.arange(1))
    except NotImplementedError as error:
        raise LoadError(
            f"The tensor {tensor.name} of {tensor.file} has the type {tensor.type}, which is not read. "
            "Choose another quantization, such as Q4_K_M."
        ) from error
    return Matrix(tensor.rows, tensor.shape[-1], torch.float32, read)
