"""Lets transformers' config classes load without its modelling code.

Configs such as Llama's import their validators, which import the table of activation layers, and with that the weight
loader, torch.distributed and sympy. That takes a second and 45 MB, for a table that no native family's config reads.
"""

import importlib
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

_VALIDATORS = "transformers.utils.type_validators"
_ACTIVATIONS = "transformers.activations"


class _Activations(Mapping[str, Any]):
    """transformers' `ACT2FN`, imported when it is first read."""

    @property
    def _table(self) -> Any:
        return importlib.import_module(_ACTIVATIONS).ACT2FN

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def __iter__(self) -> Iterator[str]:
        yield from self._table

    def __len__(self) -> int:
        return len(self._table)


def defer_activations() -> None:
    """Call it before the first config is made. Modelling code that is imported later gets the real table."""
    if _VALIDATORS in sys.modules or _ACTIVATIONS in sys.modules:
        return
    stand_in = ModuleType(_ACTIVATIONS)
    vars(stand_in)["ACT2FN"] = _Activations()
    sys.modules[_ACTIVATIONS] = stand_in
    try:
        importlib.import_module(_VALIDATORS)
    except ImportError:
        pass  # This release of transformers is laid out otherwise, and a config will import what it needs.
    finally:
        del sys.modules[_ACTIVATIONS]
