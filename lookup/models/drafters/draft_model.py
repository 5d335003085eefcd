"""A small language model with its target's vocabulary."""

import dataclasses

import numpy as np

from lookup.errors import UnsupportedError
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.spec import Drafter
from lookup.models.matrix import Matrix
from lookup.models.spec import GatedDeltaNet, Mamba2, Model, ShortConvolution


def describe(checkpoint: Checkpoint, target: Model) -> Drafter:
    """Its embedding gets a row for each token of the target's, and its head loses those that the target lacks."""
    model = dataclasses.replace(checkpoint.describe(), image_levels=0)  # It sees only an image's placeholders.
    if any(model.find(kind) for kind in (GatedDeltaNet, Mamba2, ShortConvolution)):
        raise UnsupportedError(f"a draft model with recurrent layers ({checkpoint.text_config.model_type})")
    size = target.vocab_size
    own_size = model.vocab_size
    if own_size == size:
        return Drafter(checkpoint.name, "draft model", model)
    embedding = _resized(model.embedding, size)
    head = model.head
    if own_size > size:
        head = embedding if head is model.embedding else _resized(head, size)
    if entries := model.layer_embeddings:
        entries = dataclasses.replace(entries, table=_resized(entries.table, size))
    model = dataclasses.replace(model, embedding=embedding, head=head, layer_embeddings=entries)
    token_ids = np.arange(own_size, dtype=np.int32) if own_size < size else None
    return Drafter(checkpoint.name, "draft model", model, token_ids=token_ids)


def _resized(matrix: Matrix, rows: int) -> Matrix:
    """A token that it lacks reads its last row."""
    return matrix.take(np.minimum(np.arange(rows), matrix.rows - 1))
