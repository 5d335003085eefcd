"""The Mamba-2 layer, whose tensors have the same names in every hybrid that uses it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lookup.errors import UnsupportedError
from lookup.models.families import parts
from lookup.models.gguf.header import Header
from lookup.models.spec import SILU, Convolution, Linear, Mamba2, Norm
from lookup.models.tensors import Tensors

# A config's `layer_types` may have the names of older versions of transformers.
MAMBA_TYPES = ("linear_attention", "mamba")
ATTENTION_TYPES = ("full_attention", "attention")
_GGUF_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each family's config has its own names for these."""

    hidden: int
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    convolution_width: int
    convolution_biased: bool
    biased: bool
    epsilon: float
    activation: str = "silu"
    step_limits: Sequence[float] | None = None


def describe(settings: Settings, weights: Tensors) -> Mamba2:
    if parts.activation(settings.activation) != SILU:
        raise UnsupportedError(f"the {settings.activation} activation in a recurrent layer")
    heads = settings.heads
    inner = heads * settings.head_dim
    channels = inner + 2 * settings.groups * settings.state_dim
    sizes = [inner, channels, heads]
    merged = weights.linear("in_proj", sum(sizes), settings.hidden, settings.biased)
    biases = (None, None, None) if merged.bias is None else merged.bias.split_with_sizes(sizes)
    gate, convolved, step = map(Linear, merged.matrix.split(*sizes), biases)
    least, most = settings.step_limits or (0.0, math.inf)
    return Mamba2(
        heads=heads,
        head_dim=settings.head_dim,
        groups=settings.groups,
        state_dim=settings.state_dim,
        input=convolved,
        gate=gate,
        step=step,
        convolution=Convolution(
            weights.floats("conv1d.weight", channels, 1, settings.convolution_width)[:, 0],
            weights.floats("conv1d.bias", channels) if settings.convolution_biased else None,
        ),
        step_bias=weights.floats("dt_bias", heads),
        step_limits=(float(least), float(most)),
        decay_scale=-weights.floats("A_log", heads).exp(),
        skip=weights.floats("D", heads),
        norm=Norm(weights.floats("norm.weight", inner), float(settings.epsilon)),
        norm_width=inner // settings.groups,
        output=weights.linear("out_proj", settings.hidden, inner, settings.biased),
    )


def gguf_settings(header: Header, epsilon: float) -> Settings:
    heads = header.get("ssm.time_step_rank")
    return Settings(
        hidden=header.get("embedding_length"),
        heads=heads,
        head_dim=header.get("ssm.inner_size") // heads,
        groups=header.get("ssm.group_count"),
        state_dim=header.get("ssm.state_size"),
        convolution_width=header.get("ssm.conv_kernel"),
        convolution_biased=any(name.endswith(".ssm_conv1d.bias") for name in header.tensors),
        biased=any(name.endswith(".ssm_in.bias") for name in header.tensors),
        epsilon=epsilon,
    )


def gguf_names(module: str) -> dict[str, str]:
    return {f"{module}.{name}": stored for name, stored in _GGUF_NAMES.items()}


def gguf_values(name: str, values: torch.Tensor) -> torch.Tensor:
    """A file has A itself, and not the logarithm of its negative."""
    return (-values).log() if name.endswith("A_log") else values
