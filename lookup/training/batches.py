"""Turns stored texts into batches. A few texts at a time are in memory, with only their tokens' rows of the model."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lookup.models.matrix import Matrix
from lookup.models.spec import Model
from lookup.training.texts import Text, Texts

BATCH_ROWS = 1024
_RUN_ROWS = 32  # that follow each other in a text, so that the head can also learn from its own states
_SHUFFLED_VALUES = 2**26  # of the states that a batch's runs are drawn from
_FREQUENT = 768  # tokens that every batch's softmax has
_DRAWN = 256  # further ones, at random
_MAX_LOG_WEIGHT = 2.0
_OLD_FOR_NEW = 2  # texts in an epoch, at most


class Rows(NamedTuple):
    """Texts end to end. A row has a token, and the model's states from before and after it."""

    tokens: torch.Tensor
    before: torch.Tensor  # [row, tap, hidden]
    after: torch.Tensor  # [row, hidden]: the last tap
    follows: torch.Tensor  # bool: whether the row before it has its text's previous token

    @staticmethod
    def of(texts: Sequence[Text]) -> "Rows":
        return Rows(
            tokens=torch.cat([text.tokens[text.first :] for text in texts]),
            before=torch.cat([text.states[:-1] for text in texts]),
            after=torch.cat([text.states[1:, -1] for text in texts]),
            follows=torch.cat([torch.arange(text.taught) > 0 for text in texts]),
        )

    def to(self, device: torch.device) -> "Rows":
        return Rows(*(each.to(device) for each in self))


class Batch(NamedTuple):
    rows: Rows
    embeddings: torch.Tensor  # [row, hidden]
    candidates: torch.Tensor  # [candidate, hidden]: rows of the model's output head
    log_weights: torch.Tensor  # [candidate]: for how many tokens each one stands


def rows_of(matrix: Matrix, tokens: torch.Tensor) -> torch.Tensor:
    return matrix.floats(np.ascontiguousarray(tokens.cpu().numpy()))


class Batches:
    """A softmax over the whole vocabulary would take most of the time, so each batch samples its candidates.

    They are the frequent tokens, those of the batch, and some drawn by frequency. The rare ones among them count for
    more, by the inverse of their chance to be there (the logQ correction).
    """

    def __init__(self, texts: Texts, trained_files: int, target: Model, device: torch.device) -> None:
        """An epoch has every text after `trained_files`, and a sample of the earlier ones."""
        places = texts.places()
        self._new = [place for place in places if place[0].number > trained_files] or places
        self._old = places[: len(places) - len(self._new)]
        self._target = target
        self._device = device
        self._rng = random.Random(texts.last_number)
        counts = texts.token_counts(target.vocab_size)
        self._frequent = counts.argsort(descending=True, stable=True)[:_FREQUENT]
        self._drawing = counts.sqrt() + 0.1
        self._drawing[self._frequent] = 1e-9
        self._drawing /= self._drawing.sum()
        expected = BATCH_ROWS * counts / counts.sum() + _DRAWN * self._drawing
        self._log_weights = -torch.log1p(-torch.exp(-expected)).clamp(min=-_MAX_LOG_WEIGHT)
        self._log_weights[self._frequent] = 0
        self.epochs = 0.0

    def __iter__(self) -> Iterator[Batch]:
        """Without end."""
        while True:
            places = self._new + self._rng.sample(self._old, min(len(self._old), _OLD_FOR_NEW * len(self._new)))
            self._rng.shuffle(places)
            total = sum(file.taught(index) for file, index in places)
            texts: list[Text] = []
            values = 0
            for place in places:
                file, index = place
                texts.append(file.read(index))
                values += texts[-1].states.numel()
                if values >= _SHUFFLED_VALUES or place is places[-1]:
                    for batch in self._batches(Rows.of(texts)):
                        yield batch
                        self.epochs += len(batch.embeddings) / total
                    texts = []
                    values = 0

    def _batches(self, rows: Rows) -> Iterator[Batch]:
        count = len(rows.tokens)
        runs = list(torch.arange(count).split(_RUN_ROWS))
        self._rng.shuffle(runs)
        orders = torch.cat(runs).tensor_split(max(round(count / BATCH_ROWS), 1))
        drawn = torch.multinomial(self._drawing, len(orders) * _DRAWN, replacement=True).view(len(orders), -1)
        needed = torch.cat([self._frequent, rows.tokens, drawn.flatten()]).unique()
        head = rows_of(self._target.head, needed).to(self._device)
        is_tied = self._target.embedding is self._target.head
        embedding = head if is_tied else rows_of(self._target.embedding, needed).to(self._device)
        on_device = rows.to(self._device)
        for order, others in zip(orders, drawn, strict=True):
            tokens = rows.tokens[order]
            next_tokens = rows.tokens[(order + 1) % count]
            candidates = torch.cat([self._frequent, tokens, next_tokens, others]).unique()
            taken = Rows(*(each[order.to(self._device)] for each in on_device))
            is_in_run = torch.diff(order, prepend=order[:1]) == 1
            yield Batch(
                rows=taken._replace(follows=taken.follows & is_in_run.to(self._device)),
                embeddings=embedding[torch.searchsorted(needed, tokens).to(self._device)],
                candidates=head[torch.searchsorted(needed, candidates).to(self._device)],
                log_weights=self._log_weights[candidates].to(self._device),
            )
