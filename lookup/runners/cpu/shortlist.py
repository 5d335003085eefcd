"""Which rows of a drafter's head are ranked in every pass. With a large vocabulary, the head is most of a pass."""

import numpy as np
import torch

from lookup.models.drafters.spec import Drafter
from lookup.models.matrix import Matrix
from lookup.models.quantize import Q4_0, quantize
from lookup.models.quantized import Quantization
from lookup.models.spec import Model

# BPE numbers its tokens in the order of their merges, so the lowest ids are the frequent ones.
FREQUENT_ROWS = 16384
LARGE_FREQUENT_ROWS = 32768  # of a vocabulary that has more than LARGE_VOCABULARY tokens
LARGE_VOCABULARY = 65536
SPECIAL_ROWS = 512  # at the vocabulary's end, where the special tokens are
LEAST_HEAD_SHARE = 0.1  # of the weights that a pass reads. Below it, a shortlist would save too little.


def rankable_rows(drafter: Drafter, target: Model) -> int:
    """How many of the head's rows stand for tokens of the target. Any others are padding."""
    rows = drafter.model.head.rows
    return min(rows, target.vocab_size) if drafter.token_ids is None else rows


def shortlist_rows(drafter: Drafter, target: Model) -> np.ndarray | None:
    """In rising order. None if the whole head is ranked."""
    model = drafter.model
    count = rankable_rows(drafter, target)
    frequent = LARGE_FREQUENT_ROWS if target.vocab_size > LARGE_VOCABULARY else FREQUENT_ROWS
    layers = set(model.find(Matrix)) - {model.embedding, model.head}
    weights = [matrix.rows * matrix.columns for matrix in (model.head, *layers)]
    if count <= FREQUENT_ROWS or weights[0] < LEAST_HEAD_SHARE * sum(weights):
        return None
    if any(matrix.order is not None for matrix in _output_matrices(drafter)):  # A lone row of these can't be read.
        return None
    if drafter.frequent_rows is not None:
        return drafter.frequent_rows
    rows = np.arange(count)
    return rows[(rows < frequent) | (rows >= count - SPECIAL_ROWS)]


def four_bit_copy(matrix: Matrix, rows: np.ndarray) -> Matrix:
    taken = matrix.take(rows)
    return taken if isinstance(taken.format, Quantization) and taken.format.bits == 4 else quantize(taken, Q4_0)


def shortlist_bytes(drafter: Drafter, target: Model) -> int:
    if (rows := shortlist_rows(drafter, target)) is None:
        return 0
    return sum(four_bit_copy(matrix, rows).bytes(torch.float32) for matrix in _output_matrices(drafter))


def _output_matrices(drafter: Drafter) -> list[Matrix]:
    markov = drafter.block.markov if drafter.block else None
    return [drafter.model.head, markov.output.matrix] if markov else [drafter.model.head]
