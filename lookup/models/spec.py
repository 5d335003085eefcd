"""What a model computes, in parts that every native runner implements. A family's file builds one from a checkpoint.

Small tensors are held here, in fp32. Matrices are read later, by the runner.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from lookup.models.matrix import Matrix

Kind = TypeVar("Kind")


@dataclass(frozen=True, eq=False)
class LowRank:
    """A LoRA adapter's term, `up @ (down @ x)`. The adapter's scale has been multiplied in."""

    adapter: int  # its place in `Model.adapters`
    down: torch.Tensor  # [rank, column]
    up: torch.Tensor  # [row, rank]


@dataclass(frozen=True, eq=False)
class Linear:
    matrix: Matrix
    bias: torch.Tensor | None = None
    low_ranks: tuple[LowRank, ...] = ()  # at most one for each adapter. A node gets that of its segment's.


@dataclass(frozen=True, eq=False)
class Norm:
    """`x / sqrt(mean(x * x) + epsilon) * weight`. Where a family means 1 + w, the 1 has been added."""

    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True)
class Activation:
    """`g * sigmoid(g * (slope + cubic * g * g)) * (u + shift)`, where g = min(gate, limit) and u = up within ±limit.

    That one formula is SiLU, the tanh form of GELU, and the clamped SwiGLU.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Activation()
GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class Rope:
    """Rotates dimension i of a head with dimension i + len(frequencies). Any later dimensions stay."""

    frequencies: tuple[float, ...]  # each is exact in fp32
    scale: float = 1.0
    axes: tuple[int, ...] | None = None  # multimodal RoPE: which of a token's three positions each frequency takes

    def rotations(self, positions: np.ndarray) -> np.ndarray:
        """[position, 2, frequency] in fp32: cosines and sines. Angles are rounded to fp32, as in transformers.

        `positions` is [position], or [3, position] if there are `axes`.
        """
        by_frequency = positions[:, None] if positions.ndim == 1 else positions[list(self.axes or [0])].T
        angles = (by_frequency.astype(np.float32) * np.array(self.frequencies, np.float32)).astype(np.float64)
        return np.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=1) * self.scale, np.float32)


@dataclass(frozen=True, eq=False)
class KeyValues:
    """The shape of one layer's KV cache. Layers that share their keys and values hold the same object."""

    heads: int
    head_dim: int
    window: int | None = None  # how many positions a token sees, itself included


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int


@dataclass(frozen=True, eq=False)
class Attention:
    """Each head is normed, and then rotated."""

    heads: int
    kv: KeyValues
    scale: float  # of the scores
    query: Linear
    key: Linear | None  # None: an earlier layer has written `kv`
    value: Linear | None  # None beside a `key`: the values are the keys, from before their norm
    output: Linear
    rope: Rope | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    growth: QueryGrowth | None = None
    sinks: torch.Tensor | None = None  # [head]: a score that takes its share of the softmax, and has no value
    gate: Linear | None = None  # Its sigmoid multiplies what `output` reads. It may have just one row for each head.
    narrower_window: int | None = None  # if it sees fewer positions than `kv.window`
    causal: bool = True  # Otherwise a node sees every node of its segment, and the context within its window.
    sees_whole_images: bool = False  # whether a placeholder also sees the later ones of its own image

    @property
    def window(self) -> int | None:
        return self.narrower_window or self.kv.window


@dataclass(frozen=True, eq=False)
class Convolution:
    """Each channel by itself, over a token and those before it. Before the first token there are zeros."""

    weight: torch.Tensor  # [channel, width]; the last column is for the token itself
    bias: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """`output(c * convolution(b * x))`, where `input` gives b, c and x side by side."""

    input: Linear
    convolution: Convolution
    output: Linear


@dataclass(frozen=True, eq=False)
class GatedDeltaNet:
    """The gated delta rule. Each value head has a state S of [key_dim, value_dim]. For each token:

    q, k, v = silu(convolution(qkv(x)))         value head h takes key head h // (value_heads // key_heads)
    q, k = unit(q) / sqrt(key_dim), unit(k)     unit(y) = y / sqrt(sum(y * y) + 1e-6)
    S *= exp(decay_scale * softplus(decay(x) + decay_bias))
    S += outer(k, sigmoid(rate(x)) * (v - k @ S))
    result = output(norm(q @ S) * silu(gate(x)))
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    qkv: Linear
    gate: Linear
    rate: Linear
    decay: Linear
    convolution: Convolution
    decay_scale: torch.Tensor  # [value head], negative
    decay_bias: torch.Tensor
    norm: Norm  # of one head
    output: Linear


@dataclass(frozen=True, eq=False)
class Mamba2:
    """A selective state space. Each head has a state S of [state_dim, head_dim]. For each token:

    v, b, c = silu(convolution(input(x)))       head h takes the b and c of group h // (heads // groups)
    dt = softplus(step(x) + step_bias), within `step_limits`
    S = exp(decay_scale * dt) * S + outer(b, dt * v)
    result = output(norm((c @ S + skip * v) * silu(gate(x))))
    """

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    input: Linear  # every head's v, then every group's b, then every group's c
    gate: Linear
    step: Linear
    convolution: Convolution
    step_bias: torch.Tensor  # [head]
    step_limits: tuple[float, float]
    decay_scale: torch.Tensor  # [head], negative
    skip: torch.Tensor  # [head]
    norm: Norm  # a weight for each channel of each head
    norm_width: int  # Each run of so many channels is normed by itself. If there are fewer, other ranks hold the rest.
    output: Linear


@dataclass(frozen=True, eq=False)
class MLP:
    """`down(activation(gate(x), up(x)))`. With no gate it is `down(relu(up(x)) ** 2)`, whatever `activation` is."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation
    share: Linear | None = None  # of one row, whose sigmoid multiplies the result


@dataclass(frozen=True, eq=False)
class SigmoidRouting:
    """Experts are chosen by `sigmoid(score) + bias`, and weighted by the sigmoid alone.

    The experts lie in equal groups, each worth the sum of its best two. Only the `top_groups` best can be chosen from.
    """

    bias: torch.Tensor  # [expert]
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, eq=False)
class MoE:
    """The sum of the `top` experts with the highest router scores, each weighted by the softmax of its score."""

    count: int
    top: int
    router: Linear
    experts: MLP  # each matrix and bias holds all the experts' rows, one expert after the other
    normalized: bool = True  # whether the chosen experts' weights are divided by their sum
    router_norm: Norm | None = None  # if there is one, the router reads the residual through it
    scales: torch.Tensor | None = None  # [expert]: multiplies its weight
    sigmoid: SigmoidRouting | None = None  # in place of the softmax
    latent: tuple[Linear, Linear] | None = None  # The experts read the first's result, and the second reads their sum.


@dataclass(frozen=True, eq=False)
class LayerEmbedding:
    """`down(activation(gate(x), e))`, where e is the token's entry number `index` of the model's `LayerEmbeddings`."""

    index: int
    gate: Linear
    down: Linear
    activation: Activation


Part = Attention | ShortConvolution | GatedDeltaNet | Mamba2 | MLP | MoE | LayerEmbedding


@dataclass(frozen=True, eq=False)
class Branch:
    """`post_norm(part(norm(residual)))`."""

    norm: Norm | None
    part: Part
    post_norm: Norm | None = None
    is_sharded: bool = False  # whether the part's result is first summed over the ranks of tensor parallelism


@dataclass(frozen=True, eq=False)
class Block:
    """`residual += multiplier * post_norm(the sum of the branches)`."""

    branches: tuple[Branch, ...]
    post_norm: Norm | None = None
    multiplier: float = 1.0


@dataclass(frozen=True, eq=False)
class Layer:
    blocks: tuple[Block, ...]
    scale: float = 1.0  # multiplies the residual after them


@dataclass(frozen=True, eq=False)
class LayerEmbeddings:
    """An entry for each layer: `scale * (norm(projection_scale * projection(x)) + table_scale * table[token])`.

    x is the residual before the first layer. `norm` is over one entry.
    """

    table: Matrix
    table_scale: float
    projection: Linear
    projection_scale: float
    norm: Norm
    scale: float


@dataclass(frozen=True, eq=False)
class Model:
    """The logits are `logit_scale * head(norm(residual))`, and with a `logit_cap`, `cap * tanh(that / cap)`."""

    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Norm
    head: Matrix  # the same object as `embedding` where the two are tied
    embedding_scale: float = 1.0
    embedding_norm: Norm | None = None  # after the scale
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_embeddings: LayerEmbeddings | None = None
    image_levels: int = 0  # of `ImageNodes.features`. 0: it takes no images.
    adapters: tuple[str, ...] = ()  # the names of its LoRA adapters

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def hidden(self) -> int:
        """The residual's width."""
        return len(self.norm.weight)

    def find(self, kind: type[Kind]) -> list[Kind]:
        """Every distinct object of this class in the model, in the order of the layers."""
        return list(dict.fromkeys(each for each in _walk(self) if isinstance(each, kind)))


def _walk(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, Matrix | Rope):
        return
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, each.name) for each in dataclasses.fields(value))
    if isinstance(value, tuple):
        for item in value:
            yield from _walk(item)
