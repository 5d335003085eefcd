"""Moves a model's weights to the device."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lookup.models.matrix import Matrix
from lookup.models.spec import Linear, Model, Rope
from lookup.runners.cuda.kernels.products import multiply
from lookup.runners.cuda.kernels.routing import Routes
from lookup.runners.cuda.packing import DeviceMatrix


@dataclass(frozen=True)
class Product:
    """Linears that are computed as one. In the rows of experts, each expert has its part of every one of them."""

    matrix: DeviceMatrix
    bias: torch.Tensor | None
    sizes: list[int]  # of the linears' results
    experts: int


@dataclass(frozen=True)
class Projection:
    """Linears that read the same input."""

    products: list[Product]

    def __call__(self, x: torch.Tensor, routes: Routes | None = None) -> list[torch.Tensor]:
        """A result for each linear, which may be some columns of a wider tensor."""
        return [y for each in self.products for y in multiply(x, each.matrix, each.bias, routes).split(each.sizes, 1)]


class Loader:
    """Keeps a list of the products that it has loaded."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.products: list[Product] = []

    def matrix(self, matrix: Matrix) -> DeviceMatrix:
        return DeviceMatrix.load(matrix, self.dtype, self.device)

    def projection(self, *linears: Linear | None, experts: int = 1) -> Projection:
        """Neighbours in the same format are fused. A None is left out, and has no result."""
        runs: list[list[Linear]] = []
        for linear in filter(None, linears):
            if not runs or not runs[-1][0].matrix.stacks_with(linear.matrix):
                runs.append([])
            runs[-1].append(linear)
        products = [self._product(run, experts) for run in runs]
        self.products += products
        return Projection(products)

    def _product(self, linears: Sequence[Linear], experts: int) -> Product:
        heights = [linear.matrix.rows for linear in linears]
        parts = np.split(np.arange(sum(heights)), np.cumsum(heights)[:-1])
        rows, bias = np.hstack([part.reshape(experts, -1) for part in parts]).ravel(), None
        if any(linear.bias is not None for linear in linears):
            biases = (torch.zeros(each.matrix.rows) if each.bias is None else each.bias for each in linears)
            bias = torch.cat([each.to(self.device, self.dtype) for each in biases])[torch.from_numpy(rows)]
        matrix = self.matrix(Matrix.stack([linear.matrix for linear in linears]).take(rows))
        return Product(matrix, bias, [height // experts for height in heights], experts)


def with_tensors_on(model: Model, device: torch.device) -> Model:
    """The same model with its small tensors on the device. What was one object stays one."""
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

    result: Model = move(model)
    return result
