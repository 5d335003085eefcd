"""What a trained drafter computes. Its layers are a `Model`, made of the same parts as the target's.

A draft model reads only tokens. Every other kind is a head, which also reads the target's hidden states. The runner
keeps one hidden state for each slot: the target writes those of the tokens that it computes, as `Taps` says, and the
head writes those of the tokens that it guesses.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lookup.models.matrix import Matrix
from lookup.models.spec import Linear, Model, Norm

Kind = Literal["draft model", "MTP", "assistant", "DFlash", "DSpark", "EAGLE-3"]


@dataclass(frozen=True, eq=False)
class Tap:
    layers: int  # It is the target's residual after so many layers.
    norm: Norm | None = None  # for the last hidden state, the target's own final norm


@dataclass(frozen=True, eq=False)
class Taps:
    """A token's hidden state: `output_norm(projection(input_norm(the taps side by side)))`."""

    taps: tuple[Tap, ...]
    input_norm: Norm | None = None
    projection: Linear | None = None  # None only with a single tap
    output_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class Fusion:
    """How an autoregressive head joins a token with the hidden state of the token before it.

    x is `embedding_norm(embedding)` and `hidden_norm(hidden state)` side by side. The residual starts as
    `projection(x)`. With no projection, as in EAGLE-3, it starts as the hidden state, and the first block's branch
    reads x in place of the residual. That branch has no norm.

    The hidden state that a node leaves for its children is `feedback(its last residual)`.
    """

    embedding_norm: Norm | None
    hidden_norm: Norm | None
    projection: Linear | None
    norms_residual: bool = False  # with no projection: whether the residual starts from after `hidden_norm`
    norms_feedback: bool = True  # whether the last residual goes through the model's norm first
    feedback: Linear | None = None


@dataclass(frozen=True, eq=False)
class MarkovBias:
    """Adds `output(e)` to the logits, where e is the previous token's row of `embedding`.

    With a gate, e is first multiplied by `sigmoid(gate(the hidden state and e side by side))`.
    """

    embedding: Matrix
    output: Linear
    gate: Linear | None = None


@dataclass(frozen=True, eq=False)
class MaskedBlock:
    """A head that guesses a block of tokens in one pass, from the last known token followed by mask tokens.

    The layers never see the earlier tokens. Each layer projects their keys and values straight from their hidden
    states. A node of the block leaves `norm(its last residual)` as its hidden state, which the head's logits read.
    """

    size: int  # in nodes
    mask_token: int
    first_guess: int  # the node whose logits are for the next token: 0 or 1
    markov: MarkovBias | None = None


@dataclass(frozen=True, eq=False)
class Drafter:
    """Where its embedding or its head is the target's, `model` holds the very same `Matrix`.

    An assistant's attention has no keys, and holds the target's `KeyValues` objects.
    """

    name: str  # of its repository or file
    kind: Kind
    model: Model
    taps: Taps | None = None
    fusion: Fusion | None = None
    block: MaskedBlock | None = None
    token_ids: np.ndarray | None = None  # int32: the token of each row of the head, if that has a smaller vocabulary
    frequent_rows: np.ndarray | None = None  # of the head, in rising order, if its training has counted the tokens
