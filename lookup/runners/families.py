"""The dense Llama-style decoders that the native runners implement, described once for all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lookup.errors import LoadError, UnsupportedError
from lookup.models.checkpoint import Checkpoint

Config = Any  # a transformers config, whose attributes depend on the model


def _no_window(config: Config, layer: int) -> int | None:
    return None


def _window_everywhere(config: Config, layer: int) -> int | None:
    window: int | None = config.sliding_window
    return window


def _window_by_layer(config: Config, layer: int) -> int | None:
    kind = config.layer_types[layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise UnsupportedError(f"layers of type {kind}")
    return config.sliding_window if kind == "sliding_attention" else None


@dataclass(frozen=True)
class Family:
    window: Callable[[Config, int], int | None] = _no_window
    rotates: Callable[[Config, int], bool] = lambda config, layer: True
    qkv_bias: Callable[[Config], bool] = lambda config: config.attention_bias
    out_bias: Callable[[Config], bool] = lambda config: config.attention_bias
    mlp_bias: Callable[[Config], bool] = lambda config: config.mlp_bias
    qk_norm: bool = False
    fused: bool = False  # whether the checkpoint stores qkv_proj and gate_up_proj
    partial_rope: bool = False


def _never(config: Config) -> bool:
    return False


FAMILIES = {
    "llama": Family(),
    "mistral": Family(_window_everywhere, qkv_bias=_never, out_bias=_never, mlp_bias=_never),
    "qwen2": Family(_window_by_layer, qkv_bias=lambda config: True, out_bias=_never, mlp_bias=_never),
    "qwen3": Family(_window_by_layer, mlp_bias=_never, qk_norm=True),
    "smollm3": Family(_window_by_layer, rotates=lambda config, layer: bool(config.no_rope_layers[layer])),
    "phi3": Family(
        _window_everywhere, qkv_bias=_never, out_bias=_never, mlp_bias=_never, fused=True, partial_rope=True
    ),
}

# "dynamic" changes only past the model's context, and `Checkpoint.fit_context` pins "longrope".
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


@dataclass(frozen=True)
class Rope:
    """Rotates dimension i of a head with dimension i + len(frequencies). Any later dimensions stay."""

    frequencies: np.ndarray  # float32
    scale: float

    def rotations(self, positions: np.ndarray) -> np.ndarray:
        """[position, 2, frequency] in fp32: cosines and sines. Angles are rounded to fp32, as in transformers."""
        angles = (positions[:, None].astype(np.float32) * self.frequencies).astype(np.float64)
        return np.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=1) * self.scale, np.float32)


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    epsilon: float
    rope: Rope
    windows: tuple[int | None, ...]  # for each layer, how many positions a token sees, itself included
    rotates: tuple[bool, ...]  # for each layer, whether RoPE applies
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    fused: bool
    tied: bool


def describe(config: Config) -> Architecture:
    """Raises UnsupportedError for a model that would not be computed exactly."""
    if (family := FAMILIES.get(config.model_type)) is None:
        raise UnsupportedError(f"the {config.model_type} architecture")
    if getattr(config, "quantization_config", None):
        raise UnsupportedError("quantized weights")
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(f"the {config.hidden_act} activation")
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("attention that is not causal")
    if getattr(config, "is_heterogeneous", False):
        raise UnsupportedError("layers with settings of their own")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layers = range(config.num_hidden_layers)
    return Architecture(
        layers=len(layers),
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        epsilon=float(config.rms_norm_eps),
        rope=_rope(config, family, head_dim),
        windows=tuple(family.window(config, layer) for layer in layers),
        rotates=tuple(family.rotates(config, layer) for layer in layers),
        qkv_bias=family.qkv_bias(config),
        out_bias=family.out_bias(config),
        mlp_bias=family.mlp_bias(config),
        qk_norm=family.qk_norm,
        fused=family.fused,
        tied=config.tie_word_embeddings,
    )


def _rope(config: Config, family: Family, head_dim: int) -> Rope:
    parameters = config.rope_parameters
    kind, fraction = parameters.get("rope_type"), parameters.get("partial_rotary_factor", 1.0)
    if kind not in _ROPE_TYPES:
        raise UnsupportedError(f"RoPE of type {kind}")
    if fraction != 1 and not family.partial_rope:
        raise UnsupportedError("partial RoPE in this architecture")
    if kind == "default":
        size = int(head_dim * fraction)
        frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(frequencies.float().numpy(), float(scale))


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [output, input]
    bias: torch.Tensor | None


class Weights:
    """Reads a family's tensors one at a time, checks their shapes, and fuses q/k/v and gate/up.

    `place` moves each tensor as soon as it is read, so fusing needs no host memory.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Architecture,
        place: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    ) -> None:
        self._checkpoint, self._a, self._place = checkpoint, architecture, place

    def embedding(self) -> torch.Tensor:
        only_head = self._a.tied and "model.embed_tokens.weight" not in self._checkpoint.tensors
        name = "lm_head.weight" if only_head else "model.embed_tokens.weight"
        return self._read(name, self._a.vocab_size, self._a.hidden)

    def head(self) -> torch.Tensor | None:
        """None where the embedding is the head. Like transformers, this unties a stored head that differs."""
        if self._a.tied and "lm_head.weight" not in self._checkpoint.tensors:
            return None
        head = self._read("lm_head.weight", self._a.vocab_size, self._a.hidden)
        return None if self._a.tied and torch.equal(head, self.embedding()) else head

    def final_norm(self) -> torch.Tensor:
        return self._read("model.norm.weight", self._a.hidden)

    def norms(self, layer: int) -> list[torch.Tensor]:
        """The norm before attention, and the one before the MLP."""
        names = ("input_layernorm", "post_attention_layernorm")
        return [self._read(f"model.layers.{layer}.{name}.weight", self._a.hidden) for name in names]

    def qk_norms(self, layer: int) -> list[torch.Tensor]:
        names = ("q_norm", "k_norm") if self._a.qk_norm else ()
        return [self._read(f"model.layers.{layer}.self_attn.{name}.weight", self._a.head_dim) for name in names]

    def qkv(self, layer: int) -> Linear:
        a = self._a
        q, kv = a.heads * a.head_dim, a.kv_heads * a.head_dim
        parts = {"qkv_proj": q + 2 * kv} if a.fused else {"q_proj": q, "k_proj": kv, "v_proj": kv}
        return self._linear(f"{layer}.self_attn", parts, a.hidden, a.qkv_bias)

    def attention_out(self, layer: int) -> Linear:
        a = self._a
        return self._linear(f"{layer}.self_attn", {"o_proj": a.hidden}, a.heads * a.head_dim, a.out_bias)

    def gate_up(self, layer: int) -> Linear:
        size = self._a.intermediate
        parts = {"gate_up_proj": 2 * size} if self._a.fused else {"gate_proj": size, "up_proj": size}
        return self._linear(f"{layer}.mlp", parts, self._a.hidden, self._a.mlp_bias)

    def down(self, layer: int) -> Linear:
        return self._linear(f"{layer}.mlp", {"down_proj": self._a.hidden}, self._a.intermediate, self._a.mlp_bias)

    def _linear(self, module: str, parts: dict[str, int], inputs: int, biased: bool) -> Linear:
        def joined(kind: str, *shape: int) -> torch.Tensor:
            read = [self._read(f"model.layers.{module}.{part}.{kind}", size, *shape) for part, size in parts.items()]
            return torch.cat(read) if len(read) > 1 else read[0]

        return Linear(joined("weight", inputs), joined("bias") if biased else None)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        stored = self._checkpoint.tensors.get(name)
        if stored is None or stored.shape != shape:
            found = "is missing" if stored is None else f"has the shape {stored.shape}, not {shape}"
            raise LoadError(
                f"The weights of {self._checkpoint.name} don't match its config.json: {name} {found}. "
                "Download the model again, or try --runner transformers."
            )
        return self._place(stored.read())
