"""Changes to a tower that make it quicker on a CPU in fp32, and move its results only by rounding."""

import math
from typing import Any

import torch
from transformers.activations import GELUTanh

_LINEAR_TERM = 2 * math.sqrt(2 / math.pi)
_CUBIC_TERM = 0.044715 * _LINEAR_TERM


def tune_for_cpu(model: Any) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, GELUTanh):
            model.set_submodule(name, _SigmoidGELU())
        elif name.endswith(".embeddings"):
            module.register_forward_hook(_make_contiguous)


class _SigmoidGELU(torch.nn.Module):
    """The tanh form of GELU, by (1 + tanh(u)) / 2 = sigmoid(2u). torch's sigmoid is much quicker than its tanh."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(x.new_tensor(_LINEAR_TERM), x, x, value=_CUBIC_TERM).mul_(x).sigmoid_().mul_(x)


def _make_contiguous(module: Any, inputs: Any, output: Any) -> Any:
    """Patches come transposed from their convolution. The residual would stay so, and every norm would copy it."""
    return output.contiguous() if isinstance(output, torch.Tensor) else output
