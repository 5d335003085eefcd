"""What a drafter's head computes around its layers: hidden states from the target, and from its own guesses."""

import torch

from lookup.models.drafters.spec import Fusion, MarkovBias, Taps
from lookup.models.spec import Model
from lookup.runners.cuda.decoder import DecoderInput, embed
from lookup.runners.cuda.kernels.products import take_rows
from lookup.runners.cuda.kernels.rows import normalize, store_rows
from lookup.runners.cuda.weights import Loader


class TapWriter:
    """Runs at the end of the target's graph."""

    def __init__(self, taps: Taps, loader: Loader) -> None:
        self.taps = taps
        self._project = loader.projection(taps.projection)

    def __call__(self, tapped: list[torch.Tensor], store: torch.Tensor, slots: torch.Tensor) -> None:
        x = torch.cat(tapped, 1) if len(tapped) > 1 else tapped[0]
        if self.taps.input_norm:
            x = normalize(x, self.taps.input_norm, x.dtype)
        if self.taps.projection:
            [x] = self._project(x)
        store_rows(x, self.taps.output_norm, store, slots)


class FusionForward:
    """The two ends of an autoregressive head."""

    def __init__(self, fusion: Fusion, model: Model, loader: Loader) -> None:
        self._fusion = fusion
        self._model = model
        self._embedding = loader.matrix(model.embedding)
        self._project = loader.projection(fusion.projection)
        self._feedback = loader.projection(fusion.feedback)

    def join(self, tokens: torch.Tensor, hidden: torch.Tensor) -> DecoderInput:
        fusion = self._fusion
        update = embed(self._model, self._embedding, tokens, hidden.dtype)
        embedded = update.values
        if update.multiplier != 1:
            embedded *= update.multiplier
        if fusion.embedding_norm:
            embedded = normalize(embedded, fusion.embedding_norm, hidden.dtype)
        normed = normalize(hidden, fusion.hidden_norm, hidden.dtype) if fusion.hidden_norm else hidden
        x = torch.cat([embedded, normed], 1)
        if fusion.projection:
            return DecoderInput(self._project(x)[0])
        return DecoderInput(normed if fusion.norms_residual else hidden, first_branch=x)

    def feed_back(self, residual: torch.Tensor, store: torch.Tensor, slots: torch.Tensor) -> None:
        norm = self._model.norm if self._fusion.norms_feedback else None
        if self._fusion.feedback:
            [x] = self._feedback(normalize(residual, norm, store.dtype))
            store_rows(x, None, store, slots)
        else:
            store_rows(residual, norm, store, slots)


class MarkovForward:
    def __init__(self, markov: MarkovBias, loader: Loader) -> None:
        self.table = loader.matrix(markov.embedding)
        self._gate = loader.projection(markov.gate) if markov.gate else None
        self._output = loader.projection(markov.output)

    def __call__(self, hidden: torch.Tensor, previous_tokens: torch.Tensor) -> torch.Tensor:
        """What to add to the logits."""
        embedded = take_rows(self.table, previous_tokens, hidden.dtype)
        if self._gate:
            embedded *= self._gate(torch.cat([hidden, embedded], 1))[0].sigmoid_()
        return self._output(embedded)[0]
