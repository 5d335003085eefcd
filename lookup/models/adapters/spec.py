"""A LoRA adapter as its reader gives it: in transformers' names and row order, whatever the kind of its file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from lookup.errors import LoadError


@dataclass(frozen=True, eq=False)
class Factors:
    """A module's output gains `scale * up @ (down @ x)`. The two keep their stored type."""

    down: torch.Tensor  # [rank, column]
    up: torch.Tensor  # [row, rank]
    scale: float


@dataclass(frozen=True)
class Base:
    """What a reader needs to know of the model that an adapter is for."""

    name: str
    shapes: Mapping[str, tuple[int, int]]  # (rows, columns) of each module that can be adapted, by its name
    others: frozenset[str]  # its other modules with a matrix: embeddings, the head, routers and experts


class AdapterError(Exception):
    """The message continues the sentence "The adapter NAME ...", and gives the remedy."""

    def for_user(self, name: str, place: object) -> LoadError:
        return LoadError(f"The adapter {name} ({place}) {self}")


def not_applied(feature: str) -> AdapterError:
    return AdapterError(f"has {feature}. That is not supported: merge the adapter into its base model, and serve that.")


def for_another_base(base: Base, fault: str) -> AdapterError:
    return AdapterError(f"is not for {base.name}: {fault}. Serve the model that it was trained on.")


def pair_up(tensors: Iterable[tuple[str, bool, torch.Tensor]]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """From (module, whether it is the up matrix, tensor) to each module's (down, up)."""
    halves: dict[str, dict[bool, torch.Tensor]] = {}
    for module, is_up, tensor in tensors:
        halves.setdefault(module, {})[is_up] = tensor
    for module, pair in halves.items():
        if len(pair) < 2:
            raise AdapterError(f"has only one of the two matrices for {module:.120}. Save it again.")
        if pair[False].ndim != 2 or pair[True].ndim != 2:
            raise not_applied(f"weights for {module:.120} that are not matrices, as for experts or a convolution")
        if not 0 < len(pair[False]) == pair[True].shape[1]:
            raise AdapterError(f"has matrices of different ranks for {module:.120}. Save it again.")
        if not all(each.is_floating_point() and each.float().isfinite().all() for each in pair.values()):
            raise AdapterError(f"has weights for {module:.120} that are not finite floats. Train or save it again.")
    return {module: (pair[False], pair[True]) for module, pair in halves.items()}


def check_fit(base: Base, module: str, factors: Factors) -> None:
    if module in base.others or ".experts" in module or module == "lm_head":
        raise not_applied(f"weights for {module:.120}, a part of the embeddings, the head or the experts")
    if module not in base.shapes:
        raise for_another_base(base, f"it adapts {module:.120}, and that model has no such projection")
    shape = len(factors.up), factors.down.shape[1]
    if shape != base.shapes[module]:
        raise for_another_base(base, f"its {module} has the shape {shape}, not {base.shapes[module]}")
