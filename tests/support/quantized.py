"""The quantized formats that the readers produce, and random matrices in them."""

import torch

from lookup.models.quantized import Quantization, Quantized

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# Safetensors formats come with a span of 32, 64 or 128, and any of three types of scale. Each of those is here once.
FORMATS = {
    each.name: each
    for each in [
        Quantization("Q8_0", 8, 32, HALF, zero=128),
        Quantization("Q4_0", 4, 32, HALF, zero=8),
        Quantization("Q4_1", 4, 32, HALF, offsets=True),
        Quantization("Q5_0", 5, 32, HALF, zero=16),
        Quantization("Q5_1", 5, 32, HALF, offsets=True),
        Quantization("Q3_K", 4, 256, HALF, zero=4, group=16),
        Quantization("Q4_K", 4, 256, HALF, group=32, offsets=True),
        Quantization("Q5_K", 5, 256, HALF, group=32, offsets=True),
        Quantization("Q6_K", 6, 256, HALF, zero=32, group=16),
        Quantization("IQ4_NL", 4, 32, HALF, table=_IQ4),
        Quantization("IQ4_XS", 4, 256, HALF, table=_IQ4, group=32),
        Quantization("MXFP4", 4, 32, BRAIN, table=_FP4),
        Quantization("NVFP4", 4, 16, HALF, table=_FP4, row_scales=True),
        Quantization("FP8", 8, 128, SINGLE, fp8=True),
        Quantization("FP8-32", 8, 32, SINGLE, fp8=True),
        Quantization("AWQ", 4, 128, HALF, group=128, offsets=True),
        Quantization("AWQ-32", 4, 32, BRAIN, group=32, offsets=True),
        Quantization("GPTQ", 4, 128, HALF, zero=8),
        Quantization("GPTQ-64", 4, 64, BRAIN, zero=8),
        Quantization("INT8", 8, 128, SINGLE, zero=128),
        Quantization("INT8-zeros", 8, 64, HALF, zero=128, group=64, offsets=True),
    ]
}


def random_quantized(format, rows, columns, seed=0):
    """Every code and step that a reader can give, with scales of both signs. The weights' deviation is about 0.1.

    `columns` is a multiple of the span and of 32; a multiple of 256 suits every format.
    """
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, width):
        return torch.randint(low, high, (rows, columns // width), generator=generator)

    def factors(size):
        magnitudes = size * (0.5 + torch.rand(rows, columns // format.span, generator=generator))
        return (magnitudes * (2 * integers(0, 2, format.span) - 1)).to(format.scale_dtype)

    def size_of(values):
        return float(values.float().square().mean().sqrt().clamp(min=1))

    codes = integers(0, 2**format.bits, 1).to(torch.uint8)
    if format.fp8:
        codes[codes & 127 == 127] = 0  # NaN
    parts, scale, offset = {}, 0.1 / size_of(format.levels()[codes.int()]), 0.05
    if format.group:  # Beside offsets, the steps of scales are at most 6 bits, with no sign.
        parts["scale_steps"] = integers(*((0, 64) if format.offsets else (-128, 128)), format.group).to(torch.int8)
        scale /= size_of(parts["scale_steps"])
    if format.group and format.offsets:
        parts["offset_steps"] = integers(*((-128, 128) if format.bits == 8 else (0, 64)), format.group).to(torch.int8)
        offset /= size_of(parts["offset_steps"])
    if format.offsets:
        parts["offsets"] = factors(offset)
    if format.row_scales:
        parts["row_scales"], scale = (0.5 + torch.rand(rows, generator=generator)) / 1000, scale * 1000
    return Quantized(format, codes, factors(scale), **parts)
