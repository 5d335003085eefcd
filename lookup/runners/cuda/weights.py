"""Streams a checkpoint to the device, one tensor at a time."""

from dataclasses import dataclass

import torch

from lookup.models.checkpoint import Checkpoint
from lookup.progress import Progress
from lookup.runners.families import Architecture, Linear, Weights


@dataclass(frozen=True)
class Layer:
    norms: list[torch.Tensor]  # before attention, and before the MLP
    qk_norms: torch.Tensor | None  # [2, head_dim]
    qkv: Linear
    attention_out: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Model:
    embedding: torch.Tensor
    layers: list[Layer]
    final_norm: torch.Tensor
    head: torch.Tensor


def load_model(
    checkpoint: Checkpoint, architecture: Architecture, dtype: torch.dtype, device: torch.device, progress: Progress
) -> Model:
    source, layers = Weights(checkpoint, architecture, lambda tensor: tensor.to(device).to(dtype)), []
    head, embedding = source.head(), source.embedding()
    for index in range(architecture.layers):
        qk_norms = torch.stack(source.qk_norms(index)) if architecture.qk_norm else None
        linears = (read(index) for read in (source.qkv, source.attention_out, source.gate_up, source.down))
        layers.append(Layer(source.norms(index), qk_norms, *linears))
        progress("Loading weights", index + 1, architecture.layers)
    return Model(embedding, layers, source.final_norm(), embedding if head is None else head)
