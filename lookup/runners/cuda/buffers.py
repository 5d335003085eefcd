"""Staging buffers: the fixed addresses at which CUDA graphs read their inputs and write their outputs."""

import math
from types import SimpleNamespace

import torch

Fields = dict[str, tuple[torch.dtype, tuple[int, ...]]]

_ALIGNMENT = 256  # Triton compiles a kernel anew for a pointer that is aligned differently


class StagingBuffer:
    """Named arrays that lie in one block on the host and one on the device, so that one copy moves them all."""

    def __init__(self, fields: Fields, device: torch.device) -> None:
        spans = {}
        size = 0
        for name, (dtype, shape) in fields.items():
            spans[name] = slice(size, size + math.prod(shape) * dtype.itemsize)
            size = -(-spans[name].stop // _ALIGNMENT) * _ALIGNMENT
        self._host = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = torch.zeros(size, dtype=torch.uint8, device=device)

        def views(block: torch.Tensor) -> dict[str, torch.Tensor]:
            return {name: block[spans[name]].view(dtype).view(shape) for name, (dtype, shape) in fields.items()}

        self.host = SimpleNamespace(**{name: view.numpy() for name, view in views(self._host).items()})
        self.device = SimpleNamespace(**views(self._device))

    def upload(self, size: int | None = None) -> None:
        """Copy everything, or the first `size` bytes. Asynchronous: wait before touching the host's arrays."""
        self._device[:size].copy_(self._host[:size], non_blocking=True)

    def download(self, size: int) -> None:
        self._host[:size].copy_(self._device[:size], non_blocking=True)
