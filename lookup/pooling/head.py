"""From a text's hidden states to its embedding or score: pooling, dense layers and normalizing."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn import functional

from lookup.errors import LoadError, first_line
from lookup.pooling.recipe import Module, Recipe, module_settings

Step = Callable[[torch.Tensor], torch.Tensor]

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


def pool(hidden: torch.Tensor, modes: Sequence[str], skipped: int) -> torch.Tensor:
    """`hidden` is [token, hidden], of one text. The modes' vectors are concatenated."""
    return torch.cat([_pool(hidden[skipped:].float(), mode, skipped) for mode in modes])


def _pool(hidden: torch.Tensor, mode: str, skipped: int) -> torch.Tensor:
    match mode:
        case "cls":
            return hidden[0]
        case "lasttoken":
            return hidden[-1]
        case "max":
            return hidden.amax(0)
        case "mean_sqrt_len_tokens":
            return hidden.sum(0) / math.sqrt(len(hidden))
        case "weightedmean":
            weights = torch.arange(skipped + 1.0, skipped + 1 + len(hidden), device=hidden.device)
            return weights @ hidden / weights.sum()
        case _:
            return hidden.mean(0)


class Head:
    """What follows the pooling, on the CPU and in fp32."""

    def __init__(self, name: str, recipe: Recipe, width: int, score: torch.Tensor | None = None) -> None:
        """`width` is a pooled vector's. `score` is the [1, width] matrix of a language model that reranks."""
        self._steps: list[Step] = [] if score is None else [functools.partial(functional.linear, weight=score)]
        self._steps += [_load_module(name, module) for module in recipe.modules]
        self._normalizes = bool(recipe.modules) and recipe.modules[-1].kind == "Normalize"
        if recipe.sigmoid:
            self._steps.append(torch.sigmoid)
        try:
            self.dimensions = self(torch.ones(1, width)).shape[1]
        except RuntimeError as error:
            raise LoadError(f"The modules of {name} don't fit each other: {first_line(error)}") from error
        if recipe.task == "rerank" and self.dimensions != 1:
            raise LoadError(f"{name} is a classifier with {self.dimensions} labels, and a reranker must have one.")

    def __call__(self, vectors: torch.Tensor, dimensions: int | None = None) -> torch.Tensor:
        for step in self._steps:
            vectors = step(vectors)
        if dimensions is None:
            return vectors
        vectors = vectors[:, :dimensions].contiguous()
        return functional.normalize(vectors) if self._normalizes else vectors


def _load_module(name: str, module: Module) -> Step:
    if module.kind == "Normalize":
        return functional.normalize
    if module.kind not in ("Dense", "LayerNorm"):
        raise LoadError(f"{name} has the module {module.kind!r:.60}, which is not implemented.")
    settings = module_settings(name, module)
    try:
        tensors = {key: tensor.float() for key, tensor in _read_tensors(module.folder).items()}
        if module.kind == "Dense":
            return _dense(name, tensors, settings)
        weight = tensors["norm.weight"]
        bias = tensors["norm.bias"]
    except (OSError, KeyError, RuntimeError, SafetensorError) as error:
        raise LoadError(f"Can't read the weights of {module.folder.name} in {name}: {first_line(error)}") from error
    return lambda vectors: functional.layer_norm(vectors, weight.shape, weight, bias)


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    if (folder / "model.safetensors").is_file() or not (folder / "pytorch_model.bin").is_file():
        return load_file(folder / "model.safetensors")
    return dict(torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True))


def _dense(name: str, tensors: dict[str, torch.Tensor], settings: dict[str, object]) -> Step:
    kind = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    if kind not in _ACTIVATIONS:
        raise LoadError(f"{name} has a Dense module with the activation {kind!r:.60}, which is not implemented.")
    activation: Step = getattr(torch.nn, kind)()
    weight = tensors["linear.weight"]
    shortcut = tensors.get("residual.weight")

    def dense(vectors: torch.Tensor) -> torch.Tensor:
        result = activation(functional.linear(vectors, weight, tensors.get("linear.bias")))
        if not settings.get("use_residual"):
            return result
        return result + (vectors if shortcut is None else functional.linear(vectors, shortcut))

    return dense
