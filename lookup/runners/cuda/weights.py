"""Moves a model's weights to the device."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from lookup.errors import UnsupportedError
from lookup.models.matrix import Matrix
from lookup.models.spec import Linear, Rope
from lookup.models.transforms.fuse import FusedLinear, fuse_linears
from lookup.runners.cuda.adapters import AdapterTiles, LowRanks
from lookup.runners.cuda.kernels.lora import add_low_ranks
from lookup.runners.cuda.kernels.products import multiply
from lookup.runners.cuda.kernels.routing import Routes
from lookup.runners.cuda.packing import DeviceMatrix

Description = TypeVar("Description")


@dataclass(frozen=True)
class Product:
    """Linears that are computed as one. In the rows of experts, each expert has its part of every one of them."""

    matrix: DeviceMatrix
    bias: torch.Tensor | None
    sizes: list[int]  # of the linears' results
    experts: int
    programs: int  # as many as the device runs at once
    low_ranks: LowRanks | None = None
    adapter_tiles: AdapterTiles | None = None

    def __call__(self, x: torch.Tensor, routes: Routes | None = None, wide: bool = False) -> torch.Tensor:
        y = multiply(x, self.matrix, self.bias, routes, wide, self.programs)
        if self.low_ranks and self.adapter_tiles:
            add_low_ranks(y, x, self.low_ranks, self.adapter_tiles)
        return y


@dataclass(frozen=True)
class Projection:
    """Linears that read the same input."""

    products: list[Product]

    def __call__(self, x: torch.Tensor, routes: Routes | None = None) -> list[torch.Tensor]:
        """A result for each linear, which may be some columns of a wider tensor."""
        return [y for each in self.products for y in each(x, routes).split(each.sizes, 1)]

    def without_first(self) -> "Projection":
        """The other linears, in the same memory. Not for experts or adapters."""
        first, *others = self.products
        skipped, *sizes = first.sizes
        if not sizes:
            return Projection(others)
        bias = None if first.bias is None else first.bias[skipped:]
        rest = dataclasses.replace(first, matrix=first.matrix.rows_from(skipped, sum(sizes)), bias=bias, sizes=sizes)
        return Projection([rest, *others])


class Loader:
    """Keeps a list of the products that it has loaded. Each `Matrix` is loaded once, so tied weights stay tied."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, programs: int = 1, adapter_tiles: AdapterTiles | None = None
    ) -> None:
        self.dtype, self.device = dtype, device
        self._adapter_tiles = adapter_tiles
        self._programs = programs
        self.products: list[Product] = []
        self._matrices: dict[Matrix, DeviceMatrix] = {}

    def sibling(self) -> "Loader":
        """For another model, which shares matrices with this one, and has its own products and no adapters."""
        loader = Loader(self.dtype, self.device, self._programs)
        loader._matrices = self._matrices
        return loader

    def matrix(self, matrix: Matrix) -> DeviceMatrix:
        if matrix not in self._matrices:
            self._matrices[matrix] = DeviceMatrix.load(matrix, self.dtype, self.device)
        return self._matrices[matrix]

    def place_within(self, matrix: Matrix, whole: Matrix, first: int) -> None:
        """`matrix` is the rows of `whole` from `first` on, and so needs no memory of its own."""
        self._matrices[matrix] = self.matrix(whole).rows_from(first, matrix.rows)

    def projection(self, *linears: Linear | None, experts: int = 1) -> Projection:
        """Neighbours in the same format are fused. A None is left out, and has no result."""
        present = [linear for linear in linears if linear]
        remaining = iter(present)
        products = [
            self._product(fused, list(itertools.islice(remaining, len(fused.sizes))), experts)
            for fused in fuse_linears(present, experts)
        ]
        self.products += products
        return Projection(products)

    def _product(self, fused: FusedLinear, linears: Sequence[Linear], experts: int) -> Product:
        bias = None if fused.bias is None else fused.bias.to(self.device, self.dtype)
        matrix = self.matrix(fused.matrix)
        tiles = self._adapter_tiles
        low_ranks = None
        if tiles and any(linear.low_ranks for linear in linears):
            if experts > 1:
                raise UnsupportedError("LoRA adapters on experts")
            low_ranks = LowRanks.load(linears, tiles.adapter_count, self.dtype, self.device)
        return Product(matrix, bias, fused.sizes, experts, self._programs, low_ranks, tiles)


def with_tensors_on(description: Description, device: torch.device) -> Description:
    """The same model, or tuple of models, with its small tensors on the device. What was one object stays one."""
    moved: dict[int, Any] = {}

    def move(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(move, value))
        if isinstance(value, torch.Tensor):
            return value.to(device).contiguous()
        if isinstance(value, Linear | Matrix | Rope) or not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        if id(value) not in moved:
            fields = {each.name: move(getattr(value, each.name)) for each in dataclasses.fields(value)}
            moved[id(value)] = dataclasses.replace(value, **fields)
        return moved[id(value)]

    result: Description = move(description)
    return result
