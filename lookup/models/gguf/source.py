"""A GGUF file's tensors, under transformers' names and in its order."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch

from lookup.errors import LoadError
from lookup.models.gguf.blocks import read_matrix
from lookup.models.gguf.halves import join_halves
from lookup.models.gguf.header import GgufTensor, Header
from lookup.models.gguf.translation import NAMES, Translation
from lookup.models.matrix import Matrix

Entry = TypeVar("Entry")

_IN_LAYER = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<rest>.*)")
# Tensors that most files hold as two, by the start of their names.
_HALVES = {"ffn_gate_up": ("ffn_gate", "ffn_up")}
# Those that some files merge with others: the whole, and how many times its own size a part starts before the end.
_MERGED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", 2),
    "attn_v": ("attn_qkv", 1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", 1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", 1),
}


class GgufSource:
    def __init__(self, header: Header, translation: Translation) -> None:
        self._header = header
        self._translation = translation
        self._names = {**NAMES, **translation.names}
        self._asked: set[str] = set()
        self._rows_left: dict[str, int] = {}  # of the merged tensors

    def unread(self) -> list[str]:
        """The tensors that nobody has asked for, though they belong to the model's computation."""
        layers = self._translation.settings["num_hidden_layers"]
        # The blocks for multi-token prediction are counted in the metadata, or known by a tensor that only they have.
        mtp_blocks = set(range(layers, self._header.get("block_count")))
        mtp_blocks |= {
            block_of(name) for name in self._header.tensors if ".nextn." in name and block_of(name) >= layers
        }

        def is_spare(name: str) -> bool:
            return block_of(name) in mtp_blocks or name.startswith("rope_f") or name.endswith(".input_scale")

        whole = self._asked - {name for name, rows in self._rows_left.items() if rows > 0}
        rest = self._header.tensors.keys() - whole - set(self._translation.spare)
        return sorted(name for name in rest if not is_spare(name))

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        """No tensor has a `shape` in transformers' sense, since a file has one layout whatever the original's was."""
        stored = self._stored_name(name)
        return shape is None and any(each in self._header.tensors for each in (stored, *_halves(stored)))

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if halves := self._halves_of(name):
            pair = [self._read(half, (*shape[:-1], shape[-1] // 2)).floats() for half in halves]
            return torch.stack(pair, dim=-1 if self._translation.alternating else -2).view(shape)
        values = self._whole(name, shape).floats().view(shape)
        if (places := _entry(self._translation.rows, name)) is not None:
            values = values[places]
        return self._translation.values(name, values)

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        if halves := self._halves_of(name):
            return self._joined(halves, shape)
        matrix = self._whole(name, shape)
        if (rows := _entry(self._translation.rows, name)) is not None:
            matrix = matrix.take(rows)
        if (columns := _entry(self._translation.columns, name)) is not None:
            matrix = matrix.with_columns(columns)
        return matrix

    def _whole(self, name: str, shape: tuple[int, ...]) -> Matrix:
        stored = self._stored_name(name)
        *block, kind, suffix = stored.split(".")
        if stored not in self._header.tensors and kind in _MERGED:
            merged, from_end = _MERGED[kind]
            tensor = self._header.tensors.get(".".join([*block, merged, suffix]))
            if tensor and (length := tensor.shape[0]) > max(from_end, 1) * shape[0]:
                whole = self._read(tensor.name, (length, *shape[1:]))
                places = np.arange(shape[0])
                self._rows_left[tensor.name] = self._rows_left.get(tensor.name, length) - shape[0]
                places += (length - from_end * shape[0]) % length
                return whole.take(places) if len(shape) > 1 else Matrix.of(whole.floats()[:, places])
        if kind == "ssm_norm" and math.prod(by_group := self._header.tensor(stored).shape) == math.prod(shape):
            shape = by_group  # Mamba-2's has a row for each group.
        return self._read(stored, shape)

    def _joined(self, halves: list[str], shape: tuple[int, ...]) -> Matrix:
        *experts, rows, columns = shape
        gate, up = (self._read(half, (*experts, rows // 2, columns)) for half in halves)
        return join_halves(gate, up, run=1 if self._translation.alternating else rows // 2)

    def _read(self, stored: str, shape: tuple[int, ...]) -> Matrix:
        tensor = self._header.tensor(stored)
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise LoadError(
                f"The weights of {self._header.files[0]} don't match its metadata: {stored} has the shape "
                f"{tensor.shape}, not {shape}. Convert the model again with llama.cpp, or choose another file of it."
            )
        self._asked.add(stored)
        return read_matrix(tensor, self._row_scales(tensor))

    def _row_scales(self, tensor: GgufTensor) -> torch.Tensor | None:
        """An NVFP4 tensor has a factor beside it, or one for each expert."""
        name = tensor.name.removesuffix("weight") + "scale"
        claimed = name.split(".", 2)[-1] in self._names.values()
        if tensor.type != "NVFP4" or name not in self._header.tensors or claimed:
            return None
        experts = math.prod(tensor.shape[:-2])
        return self._read(name, (experts,)).floats().flatten().repeat_interleave(tensor.rows // experts)

    def _halves_of(self, name: str) -> list[str]:
        stored = self._stored_name(name)
        return [] if stored in self._header.tensors else _halves(stored)

    def _stored_name(self, name: str) -> str:
        prefix = ""
        if found := _IN_LAYER.fullmatch(name):
            prefix = f"blk.{found['layer']}."
            name = found["rest"]
        module, _, suffix = name.rpartition(".")
        if name not in self._names and module in self._names:
            return f"{prefix}{self._names[module]}.{suffix}"
        return prefix + self._names.get(name, name)


def block_of(name: str) -> int:
    """-1 for a tensor outside the blocks."""
    return int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else -1


def _halves(stored: str) -> list[str]:
    return [stored.replace(whole, half) for whole, halves in _HALVES.items() if whole in stored for half in halves]


def _entry(table: Mapping[str, Entry], name: str) -> Entry | None:
    """That of a layer's tensor, or else of its module."""
    rest = found["rest"] if (found := _IN_LAYER.fullmatch(name)) else name
    return table.get(rest, table.get(rest.rpartition(".")[0]))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
