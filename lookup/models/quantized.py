"""The one form that every quantized format is read into, losslessly:

    weight = row_scale * (scale * scale_step * level(code) + offset * offset_step)

A scale and an offset serve `span` columns of a row. Formats with two levels of scales also have integer steps, each
for a `group` of columns within the span. A term that a format lacks is left out.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

BLOCK_COLUMNS = 32  # a quantized matrix has a multiple of this many columns


@dataclass(frozen=True)
class Quantization:
    """A code's level is `code - zero`, or its entry in `table`, or its value as an e4m3 float."""

    name: str = field(compare=False)  # as users know it
    bits: int  # 4, 5, 6 or 8
    span: int  # 16, or a multiple of 32 that divides the columns
    scale_dtype: torch.dtype  # of the scales and the offsets: float16, bfloat16 or float32
    zero: int = 0
    table: tuple[int, ...] | None = None  # 16 levels within -127 to 127
    fp8: bool = False
    group: int | None = None  # 16, or a multiple of 32 that divides the span. None: no steps
    offsets: bool = False  # never with a span or a group of 16, nor with `fp8`
    row_scales: bool = False

    def levels(self) -> torch.Tensor:
        """Each code's level, in fp32."""
        codes = torch.arange(2**self.bits, dtype=torch.int32)
        if self.fp8:
            return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        return (codes - self.zero if self.table is None else torch.tensor(self.table)).float()

    @property
    def bits_per_weight(self) -> float:
        """With the scales, the offsets and their steps."""
        beside = 8 * self.scale_dtype.itemsize / self.span + (8 / self.group if self.group else 0)
        return self.bits + beside * (1 + self.offsets)


# The 4-bit floats, doubled to make them integers. Their scales are halved.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = Quantization("MXFP4", 4, 32, torch.bfloat16, table=FP4_LEVELS)
NVFP4 = Quantization("NVFP4", 4, 16, torch.float16, table=FP4_LEVELS, row_scales=True)


def mxfp4_scales(exponents: torch.Tensor) -> torch.Tensor:
    return torch.exp2(exponents.double() - 128).to(MXFP4.scale_dtype)


def nvfp4_scales(e4m3: torch.Tensor) -> torch.Tensor:
    return e4m3.to(NVFP4.scale_dtype) / 2


@dataclass(frozen=True, eq=False)
class Quantized:
    """Rows of a matrix, with a byte for each code. A runner packs them more tightly."""

    format: Quantization
    codes: torch.Tensor  # uint8 [row, column]
    scales: torch.Tensor  # [row, span]
    scale_steps: torch.Tensor | None = None  # int8 [row, group]
    offsets: torch.Tensor | None = None  # [row, span]
    offset_steps: torch.Tensor | None = None  # int8 [row, group]; there if both offsets and steps are
    row_scales: torch.Tensor | None = None  # float32 [row]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, rows: torch.Tensor) -> "Quantized":
        return self._rebuilt(lambda name: getattr(self, name)[rows])

    def take_spans(self, spans: torch.Tensor) -> "Quantized":
        def taken(name: str) -> torch.Tensor:
            part: torch.Tensor = getattr(self, name)
            return part if part.ndim == 1 else part.unflatten(1, (self.scales.shape[1], -1))[:, spans].flatten(1)

        return self._rebuilt(taken)

    @staticmethod
    def join(pieces: Sequence["Quantized"]) -> "Quantized":
        return pieces[0]._rebuilt(lambda name: torch.cat([getattr(piece, name) for piece in pieces]))

    def float(self) -> torch.Tensor:
        """Dequantize to fp32 [row, column]."""

        def by_column(values: torch.Tensor, steps: torch.Tensor | None = None) -> torch.Tensor:
            spread = values.float().repeat_interleave(self.shape[1] // values.shape[1], dim=1)
            return spread if steps is None else spread * by_column(steps)

        weights = (
            by_column(self.scales, self.scale_steps) * self.format.levels().to(self.codes.device)[self.codes.int()]
        )
        if self.offsets is not None:
            weights += by_column(self.offsets, self.offset_steps)
        return weights if self.row_scales is None else weights * self.row_scales[:, None]

    def _rebuilt(self, make: Callable[[str], torch.Tensor]) -> "Quantized":
        names = (each.name for each in dataclasses.fields(self) if isinstance(getattr(self, each.name), torch.Tensor))
        return Quantized(self.format, **{name: make(name) for name in names})
