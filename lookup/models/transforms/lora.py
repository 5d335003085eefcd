"""Puts LoRA adapters into a model, as the `low_ranks` of its linears."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lookup.models.adapters.spec import Factors
from lookup.models.matrix import Matrix
from lookup.models.spec import Linear, LowRank, Model, Rope

_STORED_TYPES = (torch.bfloat16, torch.float16)  # that stay as they are. Any other becomes fp32.


class Origin(NamedTuple):
    """Where a linear's rows lie in the checkpoint."""

    module: str
    rows: torch.Tensor


def add_adapters(
    model: Model, origins: Mapping[Linear, Origin], adapters: Mapping[str, Mapping[str, Factors]]
) -> Model:
    """`adapters` has each one's factors by module. Linears that are cut from one module share their `down`."""
    terms = [{module: _scaled(factors) for module, factors in each.items()} for each in adapters.values()]
    replacements: dict[int, Any] = {}
    for linear, (module, rows) in origins.items():
        found = [(number, *each[module]) for number, each in enumerate(terms) if module in each]
        if low_ranks := tuple(LowRank(number, down, up[rows]) for number, down, up in found):
            replacements[id(linear)] = dataclasses.replace(linear, low_ranks=low_ranks)
    adapted: Model = _replace(model, replacements)
    return dataclasses.replace(adapted, adapters=tuple(adapters))


def _scaled(factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
    """`up` takes the scale. It keeps 16 bits if that loses nothing, as with the usual power of two."""
    down = factors.down if factors.down.dtype in _STORED_TYPES else factors.down.float()
    up = factors.up.float() * factors.scale
    if factors.up.dtype in _STORED_TYPES and torch.equal(up.to(factors.up.dtype).float(), up):
        up = up.to(factors.up.dtype)
    return down.contiguous(), up


def _replace(value: Any, replacements: Mapping[int, Any]) -> Any:
    """What holds nothing to replace stays the same object, which is how shared keys and values are recognised."""
    if id(value) in replacements:
        return replacements[id(value)]
    if isinstance(value, tuple):
        items = tuple(_replace(item, replacements) for item in value)
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if isinstance(value, Matrix | Rope) or not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    fields = {field.name: _replace(getattr(value, field.name), replacements) for field in dataclasses.fields(value)}
    changed = {name: new for name, new in fields.items() if new is not getattr(value, name)}
    return dataclasses.replace(value, **changed) if changed else value
