"""Runs a model whose state is not a key and a value for each token, such as one with recurrent layers.

Each sequence keeps the model's own cache and has its own forward pass. Such a state can't roll back or be shared.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from lookup.runners.base import ForwardBatch, KVCacheSpec, PoolSize, Runner, RunnerOptions
from lookup.runners.memory import size_pool
from lookup.runners.transformers.model import CausalModel


@dataclass
class _State:
    cache: Any = None
    unseen: list[int] = field(default_factory=list)  # tokens that the cache doesn't cover yet


class StatefulRunner(Runner):
    name = "transformers"
    supports_trees = supports_rollback = False

    def __init__(self, model: CausalModel, sample_cache: Any, options: RunnerOptions) -> None:
        self._model = model
        self._states: dict[int, _State] = {}
        # Slots hold nothing here. They only bound the memory that any attention layers' caches can grow to.
        parts = (
            getattr(layer, name, None) for layer in getattr(sample_cache, "layers", ()) for name in ("keys", "values")
        )
        slot_bytes = sum(part.nbytes // part.shape[-2] for part in parts if part is not None and part.ndim == 4)
        unbounded = options.max_num_seqs * options.max_model_len
        self.pool_size = (
            size_pool(KVCacheSpec(slot_bytes), options) if slot_bytes else PoolSize(KVCacheSpec(0), unbounded)
        )

    @torch.inference_mode()
    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        rows = [torch.empty((0, self.vocab_size), device=self.device)]
        for segment in batch.segments:
            state = self._states.setdefault(segment.key, _State())
            state.unseen += batch.tokens[segment.start : segment.stop].tolist()
            if wanted := int(((batch.outputs >= segment.start) & (batch.outputs < segment.stop)).sum()):
                rows.append(self._advance(state, wanted).float())
        return torch.cat(rows)

    def _advance(self, state: _State, wanted: int) -> torch.Tensor:
        """Many recurrent layers prefill several tokens only from an empty cache, so a prompt's chunks run together."""
        tokens = torch.tensor([state.unseen], device=self.device)
        if state.cache is None:
            logits, state.cache = self._model(tokens, cache=None, keep=wanted)
        else:
            steps = []
            for token in tokens.split(1, dim=1):
                step, state.cache = self._model(token, state.cache, keep=1)
                steps.append(step)
            logits = torch.cat(steps[-wanted:], dim=1)
        if state.cache is not None:
            state.unseen = []
        return logits[0]

    def release(self, key: int) -> None:
        self._states.pop(key, None)
