"""Reads adapters, and adds them to a model. None of the base's matrices is read."""

import dataclasses
import os
from collections.abc import Callable, Mapping

import numpy as np
import torch

from lookup.errors import LoadError, UnsupportedError
from lookup.models.adapters.download import fetch_adapter
from lookup.models.adapters.gguf import read_gguf
from lookup.models.adapters.peft import read_peft
from lookup.models.adapters.spec import AdapterError, Base, Factors, not_applied
from lookup.models.checkpoint import Checkpoint
from lookup.models.matrix import Matrix
from lookup.models.spec import Linear, Model, MoE
from lookup.models.tensors import TensorSource
from lookup.models.transforms.lora import Origin, add_adapters
from lookup.progress import Progress


def load_adapters(
    checkpoint: Checkpoint, model: Model, places: Mapping[str, str | os.PathLike[str]], progress: Progress
) -> Model:
    """`model` is the checkpoint's description. Raises a LoadError that names the first adapter at fault."""
    tracer = _Tracer()
    traced = checkpoint.describe_through(tracer.wrap)
    routed = {each for e in traced.find(MoE) for each in (e.router, e.experts.gate, e.experts.up, e.experts.down)}
    pairs = zip(model.find(Linear), traced.find(Linear), strict=True)
    origins = {linear: tracer.origin_of(twin.matrix) for linear, twin in pairs if twin not in routed}
    shapes = {origin.module: tracer.shapes[origin.module] for origin in origins.values()}
    base = Base(checkpoint.name, shapes, others=frozenset(tracer.shapes.keys() - shapes.keys()))
    adapters = {name: _read(name, os.fspath(place), base, checkpoint, progress) for name, place in places.items()}
    return add_adapters(model, origins, adapters)


def _read(name: str, place: str, base: Base, checkpoint: Checkpoint, progress: Progress) -> dict[str, Factors]:
    try:
        path = fetch_adapter(place, progress)
        modules = read_peft(path, base) if path.is_dir() else read_gguf(path, base, checkpoint.text_config)
    except AdapterError as error:
        raise error.for_user(name, place) from error
    except UnsupportedError as error:
        raise not_applied(str(error)).for_user(name, place) from error
    except LoadError as error:
        raise LoadError(f"The adapter {name} can't be loaded. {error}") from error
    if not modules:
        raise AdapterError("has no weights for the text model. Save it again.").for_user(name, place)
    return modules


class _Tracer:
    """A source whose matrices hold no weights: each row says which module it is from, and which row it is there.

    So a family that cuts a stored matrix up, as Phi-3's does, needs no code to say how an adapter is cut.
    """

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, int]] = {}
        self._modules: list[str] = []

    def wrap(self, source: TensorSource) -> TensorSource:
        self._source = source
        return self

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        return self._source.has(name, shape)

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._source.floats(name, shape)

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        matrix = self._source.matrix(name, shape, transposed)
        module = name.removesuffix(".weight")
        self.shapes[module] = matrix.rows, matrix.columns
        self._modules.append(module)
        return dataclasses.replace(matrix, read=_labelled_rows(len(self._modules) - 1))

    def origin_of(self, matrix: Matrix) -> Origin:
        labels = matrix.read(np.arange(matrix.rows))
        assert isinstance(labels, torch.Tensor) and (labels[:, 0] == labels[0, 0]).all()
        return Origin(self._modules[int(labels[0, 0])], labels[:, 1])


def _labelled_rows(module: int) -> Callable[[np.ndarray], torch.Tensor]:
    return lambda rows: torch.from_numpy(np.column_stack([np.full(len(rows), module), rows]))
