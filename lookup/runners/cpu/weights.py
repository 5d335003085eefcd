"""Packs a checkpoint for the kernels, keeping each weight's published bits.

A matrix is cut into panels of PANEL output columns, and a panel is stored k by k, so a product reads it front to
back. The array's type tells the kernels the format of one k:

    uint32    bf16: LANES words. Word j holds column j in its low half, and column LANES + j in its high half
    uint16    fp16: the columns in order
    float32   fp32: the columns in order

The gate and up projections alternate every LANES columns, so that one tile holds both halves of its activation.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from lookup.models.checkpoint import Checkpoint
from lookup.progress import Progress
from lookup.runners.cpu.layout import Matrix, Model, Shape
from lookup.runners.cpu.matmul import BLOCK
from lookup.runners.cpu.simd import LANES
from lookup.runners.cpu.tiles import PANEL
from lookup.runners.families import Architecture, Linear, Weights

_STORAGE = {torch.bfloat16: (np.uint32, LANES), torch.float16: (np.uint16, PANEL), torch.float32: (np.float32, PANEL)}
_CACHE_LINE = 64


def padded(size: int, unit: int = BLOCK) -> int:
    return -(-size // unit) * unit


def aligned_zeros(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def load_model(
    checkpoint: Checkpoint, architecture: Architecture, dtype: torch.dtype, progress: Progress
) -> tuple[Model, Matrix]:
    """The model, and its embedding table, which is the output head itself where the two are tied."""
    a, source = architecture, Weights(checkpoint, architecture)

    def table(weight: torch.Tensor) -> Matrix:
        matrix = _allocate(1, a.vocab_size, a.hidden, dtype)
        _pack(matrix, 0, Linear(weight, None), dtype)
        return matrix

    def stack(read: Callable[[int], Linear], columns: int, depth: int, done: Iterator[int]) -> Matrix:
        matrix = _allocate(a.layers, columns, depth, dtype)
        for layer in range(a.layers):
            _pack(matrix, layer, read(layer), dtype)
            progress("Loading weights", next(done), 4 * a.layers)
        return matrix

    embedding = table(source.embedding())
    done = iter(range(1, 4 * a.layers + 1))
    norms = [norm for layer in range(a.layers) for norm in source.norms(layer)] + [source.final_norm()]
    qk_norms = [norm.float().numpy() for layer in range(a.layers) for norm in source.qk_norms(layer)]
    model = Model(
        shape=Shape(a.hidden, a.heads, a.kv_heads, a.head_dim, a.epsilon),
        head=embedding if (head := source.head()) is None else table(head),
        qkv=stack(source.qkv, (a.heads + 2 * a.kv_heads) * a.head_dim, a.hidden, done),
        attention_out=stack(source.attention_out, a.hidden, a.heads * a.head_dim, done),
        gate_up=stack(
            lambda layer: _alternate(source.gate_up(layer)), 2 * padded(a.intermediate, LANES), a.hidden, done
        ),
        down=stack(source.down, a.hidden, a.intermediate, done),
        norms=np.array([norm.float().numpy() for norm in norms]),
        qk_norms=np.array(qk_norms, np.float32).reshape(a.layers, len(qk_norms) // a.layers, a.head_dim),
        windows=np.array([window or np.iinfo(np.int32).max for window in a.windows], np.int64),
        rotates=np.array(a.rotates),
    )
    return model, embedding


def embed(table: Matrix, tokens: np.ndarray) -> np.ndarray:
    """The tokens' rows of a packed table, in fp32."""
    panels = table.panels[0]
    panel, column = np.divmod(tokens, PANEL)
    if panels.dtype == np.uint32:
        pairs = panels[panel, :, column % LANES]
        bits: np.ndarray = np.where(column[:, None] < LANES, pairs << 16, pairs & 0xFFFF0000)
        return bits.view(np.float32)
    rows: np.ndarray = panels[panel, :, column]
    return rows.view(np.float16).astype(np.float32) if panels.dtype == np.uint16 else rows


def _allocate(layers: int, columns: int, depth: int, dtype: torch.dtype) -> Matrix:
    storage, per_k = _STORAGE[dtype]
    panels = aligned_zeros((layers, padded(columns) // PANEL, depth, per_k), storage)
    return Matrix(panels, aligned_zeros((layers, padded(columns))))


def _pack(matrix: Matrix, layer: int, linear: Linear, dtype: torch.dtype) -> None:
    columns, depth = linear.weight.shape
    weight = _pad_rows(linear.weight, BLOCK).view(-1, 2, LANES, depth)
    target = torch.from_numpy(matrix.panels[layer].view(np.int16)).view(dtype)
    source = weight.permute(0, 3, 2, 1) if dtype == torch.bfloat16 else weight.permute(0, 3, 1, 2)
    target.view(source.shape).copy_(source)
    if linear.bias is not None:
        matrix.bias[layer, :columns] = linear.bias.float().numpy()


def _alternate(gate_up: Linear) -> Linear:
    def weave(rows: torch.Tensor) -> torch.Tensor:
        halves = [_pad_rows(half, LANES).unflatten(0, (-1, LANES)) for half in rows.chunk(2)]
        return torch.stack(halves, dim=1).flatten(0, 2)

    return Linear(weave(gate_up.weight), None if gate_up.bias is None else weave(gate_up.bias))


def _pad_rows(rows: torch.Tensor, unit: int) -> torch.Tensor:
    missing = -len(rows) % unit
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows
