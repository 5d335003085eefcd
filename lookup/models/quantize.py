"""Quantizes floats as they are read, by the rule of llama.cpp's quantizer, except at exact ties."""

import dataclasses
import re

import numpy as np
import torch

from lookup.models.matrix import Matrix
from lookup.models.quantized import BLOCK_COLUMNS, Quantization, Quantized
from lookup.models.tensors import TensorSource

Q8_0 = Quantization("Q8_0", 8, BLOCK_COLUMNS, torch.float16, zero=128)
Q4_0 = Quantization("Q4_0", 4, BLOCK_COLUMNS, torch.float16, zero=8)
Q6_0 = Quantization("Q6_0", 6, BLOCK_COLUMNS, torch.float16, zero=32)
QUANTIZERS = {"q8_0": Q8_0, "q4_0": Q4_0}  # by the value of --quantization
_ROUTERS = re.compile(r"(\.gate|\.router(\.\w+)?|shared_expert_gate|in_proj_[ab])\.weight$")
_VOCABULARIES = re.compile(r"embed_tokens|model\.embeddings|lm_head|markov_w")


@dataclasses.dataclass(frozen=True)
class QuantizingSource:
    """Routers and other small gating matrices stay unquantized. The embedding and the head always get 8 bits."""

    source: TensorSource
    format: Quantization

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        return self.source.has(name, shape)

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self.source.floats(name, shape)

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        matrix = self.source.matrix(name, shape, transposed)
        return (
            matrix if _ROUTERS.search(name) else quantize(matrix, Q8_0 if _VOCABULARIES.search(name) else self.format)
        )


def quantize(matrix: Matrix, format: Quantization) -> Matrix:
    """`format` is one of those above. A matrix whose rows are no whole number of blocks stays as it is."""
    if matrix.columns % BLOCK_COLUMNS:
        return matrix

    def read(rows: np.ndarray) -> Quantized:
        blocks = matrix.read(rows).float().reshape(len(rows), -1, BLOCK_COLUMNS)
        lowest = blocks.amin(2, keepdim=True)
        highest = blocks.amax(2, keepdim=True)
        if format == Q8_0:
            scales = torch.maximum(highest, -lowest) / 127
        else:  # The largest weight gets the lowest level, whatever its sign.
            scales = torch.where(highest > -lowest, highest, lowest) / -format.zero
        levels = blocks * torch.where(scales == 0, 0, 1 / scales)
        codes = levels.add_(format.zero + 0.5).clamp_(0, 2**format.bits - 1).to(torch.uint8)
        return Quantized(format, codes.flatten(1), scales[..., 0].half())

    return dataclasses.replace(matrix, format=format, read=read)
