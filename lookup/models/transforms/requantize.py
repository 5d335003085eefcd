"""Gives a drafter's layers fewer bits. It only guesses, so that costs a little acceptance and changes no answer."""

import dataclasses
from typing import Any

from lookup.models.drafters.spec import Drafter
from lookup.models.matrix import Matrix
from lookup.models.quantize import Q4_0, Q6_0, quantize
from lookup.models.quantized import Quantization
from lookup.models.spec import KeyValues, MoE

_LEAST_WEIGHTS = 2**16  # A smaller matrix takes no time worth saving.


def guessing_format(drafter: Drafter) -> Quantization:
    """The fastest that has been measured. A head with no attention has only a few matrices for errors to add up in."""
    return Q6_0 if drafter.model.find(KeyValues) else Q4_0


def requantize_layers(drafter: Drafter, format: Quantization) -> Drafter:
    """Matrices that are as small already stay, and so do routers, the embedding and the head."""

    def convert(value: Any) -> Any:
        if isinstance(value, Matrix):
            bits = value.format.bits if isinstance(value.format, Quantization) else 16
            worth_it = bits > format.bits and value.rows * value.columns >= _LEAST_WEIGHTS and value.order is None
            return quantize(value, format) if worth_it else value
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        if isinstance(value, MoE):
            return dataclasses.replace(value, experts=convert(value.experts), latent=convert(value.latent))
        if isinstance(value, KeyValues) or not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value  # Layers that share their keys and values must go on holding the same object.
        fields = {field.name: convert(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)

    model = dataclasses.replace(drafter.model, layers=convert(drafter.model.layers))
    # Taps that are not normed have outliers, which the activations' 8 bits would not bear.
    taps = convert(drafter.taps) if drafter.taps and drafter.taps.input_norm else drafter.taps
    return dataclasses.replace(drafter, model=model, taps=taps, fusion=convert(drafter.fusion))
