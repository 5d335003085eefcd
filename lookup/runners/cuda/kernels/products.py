"""Matrix products with quantized weights, and grouped products with a step's active experts.

With few rows, a product is bound by reading its weights, so each tile of them is dequantized in registers. A prefill
has enough rows to pay for dequantizing the whole matrix once, for cuBLAS.

A matrix with few outputs would leave most of the GPU idle, so its columns are split among several programs (split-K).
Each leaves its sums in fp32, and `_add_splits` adds them in a fixed order, so every run gives the same result.
"""

import math
import struct
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch.nn import functional

from lookup.models.quantized import Quantization
from lookup.runners.cuda.kernels.routing import Routes, reorder_by_expert
from lookup.runners.cuda.packing import DeviceMatrix

UNPACK_ABOVE = 256  # rows
_UNPACK_TILE = 32, 256
_LEAST_TILES = 4  # in a split. With fewer, a program would spend its time filling its pipeline.
_ADDED = 512  # results for one program of `_add_splits`


@dataclass(frozen=True)
class _Format:
    """What a kernel must know of a `Quantization`, for tiles of some number of columns."""

    bits: int
    zero: int
    fp8: bool
    table: bool
    words: tuple[int, ...]  # the table's levels + 128, a byte each, in four signed 32-bit words
    span: int
    group: int
    run: int  # columns of a tile that share their scale and their offset

    @staticmethod
    def of(q: Quantization | None, columns: int) -> "_Format | None":
        if q is None:
            return None
        words = struct.unpack("<4i", bytes(level + 128 for level in q.table or [0] * 16))
        group = q.group or q.span
        return _Format(
            bits=q.bits,
            zero=q.zero,
            fp8=q.fp8,
            table=q.table is not None,
            words=words,
            span=q.span,
            group=group,
            run=math.gcd(group, columns),
        )


def multiply(
    x: torch.Tensor,
    matrix: DeviceMatrix,
    bias: torch.Tensor | None = None,
    routes: Routes | None = None,
    wide: bool = False,
    programs: int = 1,
) -> torch.Tensor:
    """`x @ matrix.T + bias`. A `wide` result is fp32, never rounded to the type of `x`, and takes no bias.

    With `routes`, the result has a row for each choice of each node, made with that expert's rows of the matrix and
    the bias. `x` has a row either for each node, or for each choice. `programs` is how many the device runs at once.
    """
    if matrix.order is not None:
        x = reorder_by_expert(x, matrix.order, routes) if routes else x.index_select(1, matrix.order[0])
    quantization = matrix.quantization
    columns = matrix.source.columns
    if routes is None and (quantization is None or len(x) > UNPACK_ABOVE):
        weights = _unpacked(matrix, None, x.dtype) if quantization else matrix.planes.codes
        if wide and x.device.type == "cpu":  # where torch has no such product
            return x.float() @ weights.float().T
        return torch.mm(x, weights.T, out_dtype=torch.float32) if wide else functional.linear(x, weights, bias)

    nodes, top = routes.weights.shape if routes else (len(x), 1)
    experts = len(routes.members) if routes else 1
    rows, outputs, depth = (16, 32, 256) if nodes <= 16 else (64, 64, 128 if quantization else 64)
    out = x.new_empty(nodes * top, matrix.source.rows // experts, dtype=torch.float32 if wide else None)
    # Programs that share weights are launched together, so that all but the first find them in the cache.
    grid = triton.cdiv(nodes * top, rows * experts), triton.cdiv(out.shape[1], outputs), min(experts, nodes * top)
    room = 2 * programs if nodes <= 16 else programs  # The small tile needs about half of a program's shared memory.
    tiles = triton.cdiv(columns, depth)
    share = triton.cdiv(tiles, max(1, min(room // math.prod(grid), tiles // _LEAST_TILES)))
    splits = triton.cdiv(tiles, share)
    partials = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    groups = (routes.active, routes.counts, routes.members) if routes else None
    _multiply[grid[0], grid[1] * splits, grid[2]](
        x=x,
        planes=matrix.planes,
        bias=bias,
        out=partials,
        groups=groups,
        nodes=nodes,
        uses=len(out) // len(x),
        height=out.shape[1],
        split_stride=out.numel(),
        COLUMNS=columns,
        F=_Format.of(quantization, depth),
        ROWS=rows,
        OUTPUTS=outputs,
        DEPTH=depth,
        SPLITS=splits,
        SHARE=share * depth,
        num_stages=3,
    )
    if splits > 1:
        _add_splits[(triton.cdiv(out.numel(), _ADDED),)](
            partials=partials, out=out, count=out.numel(), SPLITS=splits, BLOCK=_ADDED
        )
    return out


def take_rows(matrix: DeviceMatrix, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An embedding's rows, with the columns in the order of the inputs."""
    if matrix.quantization is None:
        return functional.embedding(rows, matrix.planes.codes)
    taken = _unpacked(matrix, rows, dtype)
    return taken if matrix.order is None else torch.empty_like(taken).index_copy_(1, matrix.order[0].long(), taken)


def _unpacked(matrix: DeviceMatrix, rows: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    count = matrix.source.rows if rows is None else len(rows)
    columns = matrix.source.columns
    out = matrix.planes.codes.new_empty((count, columns), dtype=dtype)
    height, width = _UNPACK_TILE
    _unpack[(triton.cdiv(count, height), triton.cdiv(columns, width))](
        planes=matrix.planes,
        rows=rows,
        out=out,
        count=count,
        COLUMNS=columns,
        F=_Format.of(matrix.quantization, width),
        HEIGHT=height,
        WIDTH=width,
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["nodes", "uses"])  # type: ignore[untyped-decorator]
def _multiply(
    x: tl.tensor,
    planes: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    groups: tl.tuple,
    nodes: tl.tensor,
    uses: tl.tensor,  # how many neighbouring rows of `out` read one row of `x`
    height: tl.tensor,  # of the matrix, or of one expert's part of it
    split_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,  # the columns of a split
) -> None:
    expert = 0
    count = nodes
    if groups is not None:
        active, counts, members = groups
        if tl.program_id(2) >= tl.load(counts):
            return
        expert = tl.load(active + tl.program_id(2))
        count = tl.load(counts + 1 + expert)
    split = tl.program_id(1) % SPLITS
    out += split * split_stride
    output = tl.program_id(1) // SPLITS * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_row = (expert * height + tl.minimum(output, height - 1)).to(tl.int64)
    first = tl.program_id(0) * ROWS
    while first < count:
        row = first + tl.arange(0, ROWS)
        real = row < count
        if groups is not None:
            row = tl.load(members + expert * nodes + row, real, 0)
        inputs = x + (row // uses)[:, None] * COLUMNS
        total = tl.full((ROWS, OUTPUTS), 0.0, tl.float32)
        for done in range(0, SHARE, DEPTH):
            start = split * SHARE + done
            column = start + tl.arange(0, DEPTH)[None, :]
            factors = tl.load(inputs + column, real[:, None] & (column < COLUMNS), 0.0)
            weights = _weights(planes, weight_row[:, None], start, COLUMNS, F, OUTPUTS, DEPTH)
            total = tl.dot(factors, tl.trans(weights.to(factors.dtype)), total)
        if bias is not None:
            total += tl.load(bias + weight_row, split == 0, 0.0)[None, :].to(tl.float32)
        inside = real[:, None] & (output < height)[None, :]
        tl.store(out + row[:, None] * height + output[None, :], total.to(out.dtype.element_ty), inside)
        first += tl.num_programs(0) * ROWS


@triton.jit  # type: ignore[untyped-decorator]
def _add_splits(
    partials: tl.tensor, out: tl.tensor, count: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * count + place, place < count, 0.0)
    tl.store(out + place, total.to(out.dtype.element_ty), place < count)


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _unpack(
    planes: tl.tuple,
    rows: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    F: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
    start = tl.program_id(1) * WIDTH
    weight_row = tl.minimum(row, count - 1)
    column = start + tl.arange(0, WIDTH)[None, :]
    if rows is not None:
        weight_row = tl.load(rows + weight_row).to(tl.int64)
    weights = _weights(planes, weight_row, start, COLUMNS, F, HEIGHT, WIDTH)
    tl.store(out + row * COLUMNS + column, weights.to(out.dtype.element_ty), (row < count) & (column < COLUMNS))


@triton.jit  # type: ignore[untyped-decorator]
def _weights(
    planes: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    F: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[HEIGHT, WIDTH] of the matrix, from column `start`. Past its last column there are zeros."""
    if F is None:
        weights = _entries(planes.codes, row, start + tl.arange(0, WIDTH)[None, :], COLUMNS, 1)
    else:
        codes = _fields(planes.codes, row, start, COLUMNS, WIDTH, 8 if F.bits == 8 else 4)
        if planes.high_bits is not None:
            codes |= _fields(planes.high_bits, row, start, COLUMNS, WIDTH, F.bits - 4) << 4
        run = start + tl.arange(0, WIDTH // F.run)[None, :] * F.run
        scale = _factors(planes.scales, planes.scale_steps, planes.row_scales, row, run, COLUMNS, F)
        weights = tl.reshape(_levels(codes, F), (HEIGHT, WIDTH // F.run, F.run)) * scale
        if planes.offsets is not None:
            weights += _factors(planes.offsets, planes.offset_steps, planes.row_scales, row, run, COLUMNS, F)
        weights = tl.reshape(weights, (HEIGHT, WIDTH))
    return weights


@triton.jit  # type: ignore[untyped-decorator]
def _entries(
    plane: tl.tensor, row: tl.tensor, index: tl.tensor, COLUMNS: tl.constexpr, EACH: tl.constexpr
) -> tl.tensor:
    """From a plane in which an entry serves `EACH` columns."""
    return tl.load(plane + row * (COLUMNS // EACH) + index, index < COLUMNS // EACH, 0.0)


@triton.jit  # type: ignore[untyped-decorator]
def _small_entries(
    plane: tl.tensor, row: tl.tensor, index: tl.tensor, COLUMNS: tl.constexpr, EACH: tl.constexpr
) -> tl.tensor:
    """As `_entries`, in fp32, where a thread takes a single one.

    Only loads of 4 bytes or more can be pipelined, so it loads the aligned word in which the entry lies.
    """
    if plane.dtype.element_ty == tl.float32:
        entries = _entries(plane, row, index, COLUMNS, EACH)
    else:
        address = (plane + row * (COLUMNS // EACH) + index).to(tl.int64)
        words = tl.load((address & -4).to(tl.pointer_type(tl.int32)), index < COLUMNS // EACH, 0)
        bits = words >> (address & 3).to(tl.int32) * 8
        bits = bits.to(tl.int8 if plane.dtype.element_ty == tl.int8 else tl.int16)
        entries = bits.to(plane.dtype.element_ty, bitcast=True).to(tl.float32)
    return entries


@triton.jit  # type: ignore[untyped-decorator]
def _fields(
    plane: tl.tensor, row: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    EACH: tl.constexpr = 8 // BITS
    fields = _entries(plane, row, start // EACH + tl.arange(0, WIDTH // EACH)[None, :], COLUMNS, EACH).to(tl.int32)
    if BITS <= 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    if BITS <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if BITS == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@triton.jit  # type: ignore[untyped-decorator]
def _factors(
    plane: tl.tensor,
    steps: tl.tensor,
    row_scales: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """The whole scale or offset of the runs that start at these columns."""
    factors = _small_entries(plane, row, column // F.span, COLUMNS, F.span)
    if steps is not None:
        factors *= _small_entries(steps, row, column // F.group, COLUMNS, F.group)
    if row_scales is not None:
        factors *= tl.load(row_scales + row)
    return factors[:, :, None]


@triton.jit  # type: ignore[untyped-decorator]
def _levels(codes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.fp8:  # sm_80 has no such type. Its bits, moved into an fp16, give the value over 256, subnormals included.
        levels = ((codes + (codes & 128)) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        if F.table:
            odd = (codes & 4) != 0
            words = tl.where(codes < 8, tl.where(odd, F.words[1], F.words[0]), tl.where(odd, F.words[3], F.words[2]))
            codes = words >> (codes & 3) * 8 & 255
        # A code in the low bits of the float 2**23 adds itself to it, which is faster than a conversion.
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + (128 if F.table else F.zero))
    return levels
