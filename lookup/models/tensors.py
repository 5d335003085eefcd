"""How a family asks for its tensors: by their names in a text-only checkpoint of transformers', and their shapes."""

from dataclasses import dataclass
from typing import Protocol

import torch

from lookup.models.matrix import Matrix
from lookup.models.spec import Linear


class TensorSource(Protocol):
    """A kind of file. A tensor that is missing, or has another shape, raises a LoadError that names it."""

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        """With a `shape`: whether the tensor lies in the file in exactly that shape."""

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """A small tensor, read at once, in fp32."""

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        """`shape` is (rows, columns), or (experts, rows, columns), which gives one expert's rows after another's.

        `transposed` says that an unquantized checkpoint has the last two dimensions the other way round.
        """


@dataclass(frozen=True)
class Tensors:
    """The tensors under one module. `tensors / "mlp"` are those under its child."""

    source: TensorSource
    prefix: str = ""

    def __truediv__(self, child: str | int) -> "Tensors":
        return Tensors(self.source, f"{self.prefix}{child}.")

    def has(self, name: str, *shape: int) -> bool:
        return self.source.has(self.prefix + name, shape or None)

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        return self.source.floats(self.prefix + name, shape)

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> Matrix:
        return self.source.matrix(self.prefix + name, shape, transposed)

    def linear(self, module: str, rows: int, columns: int, biased: bool = False) -> Linear:
        matrix = self.matrix(f"{module}.weight", rows, columns)
        return Linear(matrix, self.floats(f"{module}.bias", rows) if biased else None)
