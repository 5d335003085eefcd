"""A head as PyTorch trains it. It is EAGLE-3's layer, with an attention that sees only the token itself.

That attention is a matrix on the token's embedding. So a head has no keys and values, and never reads a prompt.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from lookup.training.whitening import Whitening, rms_norm

_INPUT_NOISE = 0.3
_DROPOUT = 0.1
_OUTPUT_SCALE = 0.5  # at the start, over the model's own. A head that knows nothing should be unsure.


class Head(nn.Module):
    """The scales of the norms that are not named here are 1."""

    def __init__(self, taps: Whitening, embedding: Whitening, output_size: torch.Tensor, width: int) -> None:
        """`output_size` is the RMS of each channel that the model's output head reads."""
        super().__init__()
        hidden = len(output_size)
        self.tap_whitening = taps
        self.embedding_whitening = embedding
        self.from_taps = _matrix(hidden, len(taps.scales))
        self.from_embedding = _matrix(hidden, hidden)
        self.gate_up = _matrix(2 * width, hidden)
        self.down = _matrix(hidden, width)
        self.state_scales = nn.Parameter(torch.ones(hidden))
        self.output_scales = nn.Parameter(torch.ones(hidden))
        self.output_size = _OUTPUT_SCALE * output_size.clamp(min=1e-6)
        self.to(output_size.device)

    def read_taps(self, taps: torch.Tensor) -> torch.Tensor:
        x = self.tap_whitening(taps)
        if self.training:  # Uniform noise is much quicker to draw than normal noise.
            x += torch.empty_like(x).uniform_(-_INPUT_NOISE * math.sqrt(3), _INPUT_NOISE * math.sqrt(3))
        return functional.linear(x, self.from_taps)

    def read_embeddings(self, embeddings: torch.Tensor) -> torch.Tensor:
        return functional.linear(self.embedding_whitening(embeddings), self.from_embedding)

    def forward(self, states: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """From the states before some tokens to those after them."""
        residual = rms_norm(states) * self.state_scales + embedded
        gate, up = functional.linear(rms_norm(residual), self.gate_up).chunk(2, 1)
        inner = functional.dropout(functional.silu(gate) * up, _DROPOUT, self.training)
        return residual + functional.linear(inner, self.down)

    def outputs(self, states: torch.Tensor) -> torch.Tensor:
        return rms_norm(states) * (self.output_scales * self.output_size)


def _matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) / math.sqrt(columns))
