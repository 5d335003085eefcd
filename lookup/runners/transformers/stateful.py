"""Runs a model whose state is not a key and a value for each token, such as one with recurrent layers.

Each sequence keeps the model's own cache and has its own forward pass. Such a state can't roll back or be shared.
"""

from typing import Any

import numpy as np
import torch

from lookup.runners.base import ForwardBatch, ImageNodes, KVCacheSpec, PoolSize, RunnerOptions
from lookup.runners.memory import size_pool
from lookup.runners.transformers.images import pass_images
from lookup.runners.transformers.model import CausalModel, TransformersRunner


class _State:
    """A sequence's cache, and the inputs that it doesn't cover yet."""

    def __init__(self) -> None:
        self.cache: Any = None
        self.has_rope_positions = False  # Otherwise the model counts positions itself.
        self.clear()

    def clear(self) -> None:
        self.unseen: list[int] = []
        self.positions = np.empty(0, np.int64)  # [token], or [3, token]
        self._placeholders: list[int] = []  # places in `unseen`
        self._features: list[torch.Tensor] = []

    def add(self, batch: ForwardBatch, nodes: np.ndarray) -> None:
        if images := pass_images(batch.images, nodes):
            self._placeholders += (len(self.unseen) + np.flatnonzero(images.places)).tolist()
            self._features.append(images.features)
        self.unseen += batch.tokens[nodes].tolist()
        self.has_rope_positions |= batch.rope_positions is not None
        new = (batch.positions if batch.rope_positions is None else batch.rope_positions)[..., nodes]
        axes = np.broadcast_shapes(self.positions.shape[:-1], new.shape[:-1])
        self.positions = np.hstack([np.broadcast_to(each, (*axes, each.shape[-1])) for each in (self.positions, new)])

    def images(self) -> ImageNodes | None:
        """With places in `unseen` for nodes. The model finds where an image ends by itself."""
        nodes = np.array(self._placeholders, np.int32)
        return ImageNodes(nodes, torch.cat(self._features, dim=1), last_nodes=nodes) if self._features else None


class StatefulRunner(TransformersRunner):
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

    def _compute(self, batch: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        logits = [torch.empty((0, self.vocab_size), device=self.device)]
        hidden = []
        for segment in batch.segments:
            nodes = np.arange(segment.start, segment.stop)
            state = self._states.setdefault(segment.key, _State())
            state.add(batch, nodes)
            wanted = int(np.isin(nodes, batch.outputs).sum())
            pooled = np.flatnonzero(np.isin(nodes, () if batch.pooled is None else batch.pooled))
            if wanted or len(pooled):
                its_logits, its_hidden = self._advance(state, wanted, pools=len(pooled) > 0)
                logits.append(its_logits.float())
                if its_hidden is not None:
                    hidden.append(its_hidden[-segment.size :][pooled])
        return torch.cat(logits), torch.cat(hidden) if hidden else None

    def _advance(self, state: _State, wanted: int, pools: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Many recurrent layers prefill several tokens only from an empty cache, so a prompt's chunks run together."""
        count = len(state.unseen)
        width = count if state.cache is None else 1
        images = state.images()
        outputs = []
        for first in range(0, count, width):
            places = np.arange(first, first + width)[None]
            positions = {}
            if state.has_rope_positions:
                positions["position_ids"] = torch.from_numpy(state.positions[..., places]).to(self.device)
            output = self._model(
                torch.tensor([state.unseen[first : first + width]], device=self.device),
                state.cache,
                keep=min(width, max(0, first + width - (count - wanted))),
                images=pass_images(images, places),
                pools=pools,
                **positions,
            )
            state.cache = output.cache
            outputs.append(output)
        if state.cache is not None:
            state.clear()
        hidden = [output.hidden[0] for output in outputs if output.hidden is not None]
        return torch.cat([output.logits[0] for output in outputs]), torch.cat(hidden) if pools else None

    def release(self, key: int) -> None:
        self._states.pop(key, None)
