"""BERT's and RoBERTa's forward pass for a CPU, over texts that lie end to end with no padding."""

import itertools
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from lookup.pooling.inputs import Input

_ROBERTAS = ("roberta", "xlm-roberta", "camembert")


def can_pack(config: Any) -> bool:
    has_absolute_positions = getattr(config, "position_embedding_type", "absolute") == "absolute"
    return config.model_type in ("bert", *_ROBERTAS) and has_absolute_positions and not config.is_decoder


class PackedBert:
    """It computes with the modules of transformers' model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._body = model.base_model
        self._config = model.config

    def hidden(self, inputs: list[Input], only_first: bool) -> list[torch.Tensor]:
        """[token, hidden] for each input. With `only_first`, the last layer computes only its first token."""
        lengths = [len(each.tokens) for each in inputs]
        states = self._embed(inputs)
        layers = self._body.encoder.layer
        for layer in layers:
            states = self._layer(layer, states, lengths, only_first and layer is layers[-1])
        return list(states.split(1 if only_first else lengths))

    def logits(self, inputs: list[Input]) -> torch.Tensor:
        """[input, label], of a cross-encoder."""
        first = torch.stack(self.hidden(inputs, only_first=True))
        pooled = first if self._config.model_type in _ROBERTAS else self._body.pooler(first)
        logits: torch.Tensor = self._model.classifier(pooled)
        return logits

    def _embed(self, inputs: list[Input]) -> torch.Tensor:
        tables = self._body.embeddings
        tokens = np.concatenate([each.tokens for each in inputs])
        positions = np.concatenate([self._positions(each.tokens) for each in inputs])
        types = np.concatenate([np.zeros_like(each.tokens) if each.types is None else each.types for each in inputs])
        states = tables.word_embeddings(torch.from_numpy(tokens))
        states += tables.token_type_embeddings(torch.from_numpy(types).clamp_(max=self._config.type_vocab_size - 1))
        states += tables.position_embeddings(torch.from_numpy(positions))
        normalized: torch.Tensor = tables.LayerNorm(states)
        return normalized

    def _positions(self, tokens: np.ndarray) -> np.ndarray:
        if self._config.model_type not in _ROBERTAS:
            return np.arange(len(tokens))
        padding = self._config.pad_token_id  # RoBERTa counts on from it, and doesn't count that token.
        counts = tokens != padding
        return np.asarray(np.cumsum(counts) * counts + padding)

    def _layer(self, layer: Any, states: torch.Tensor, lengths: list[int], only_first: bool) -> torch.Tensor:
        attention = layer.attention.self
        keys = attention.key(states)
        values = attention.value(states)
        if only_first:
            states = states[[0, *itertools.accumulate(lengths[:-1])]]
        mixed = self._attend(attention.query(states), keys, values, lengths, only_first)
        states = _add_and_norm(layer.attention.output, mixed, states)
        return _add_and_norm(layer.output, layer.intermediate(states), states)

    def _attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, lengths: list[int], only_first: bool
    ) -> torch.Tensor:
        """Neighbouring texts of one length share a call."""
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        sizes = [count * length for count, length in runs]
        query_sizes = [count for count, _ in runs] if only_first else sizes
        heads = self._config.num_attention_heads
        head_dim = keys.shape[1] // heads
        mixed = []
        for (count, _), *parts in zip(
            runs, queries.split(query_sizes), keys.split(sizes), values.split(sizes), strict=True
        ):
            query, key, value = (part.view(count, -1, heads, head_dim).transpose(1, 2) for part in parts)
            result = functional.scaled_dot_product_attention(query, key, value)  # [text, head, token, head_dim]
            mixed.append(result.transpose(1, 2).reshape(-1, heads * head_dim))
        return torch.cat(mixed)


def _add_and_norm(block: Any, states: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    normalized: torch.Tensor = block.LayerNorm(block.dense(states).add_(residual))
    return normalized
