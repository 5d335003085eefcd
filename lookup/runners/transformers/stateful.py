"""Runs a model whose state is not a key and a value for each token, such as one with recurrent layers.

Each sequence keeps the model's own cache and has its own forward pass. Such a state can't roll back or be shared. So a
draft runs on a copy, which is kept if the whole draft is accepted. Otherwise the sequence's next pass starts from the
original, and replays the tokens that it lacks.
"""

import logging
from typing import Any, NamedTuple

import numpy as np
import torch

from lookup.runners.base import ForwardBatch, ImageNodes, KVCacheSpec, PoolSize, RunnerOptions, Segment
from lookup.runners.memory import size_pool
from lookup.runners.transformers.chains import attention_parts, run_on_copy, token_by_token, why_no_drafts
from lookup.runners.transformers.images import pass_images
from lookup.runners.transformers.model import CausalModel, TransformersRunner

logger = logging.getLogger(__name__)


class _Ahead(NamedTuple):
    """The copy of a cache that ran a draft."""

    cache: Any
    length: int  # in tokens, with the whole draft


class _State:
    """A sequence's cache, and the inputs that it doesn't cover yet."""

    def __init__(self, cache: Any = None) -> None:
        self.cache = cache
        self.ahead: _Ahead | None = None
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

    def replay_length(self, context: int) -> int:
        """`context` is the sequence's length up to the last accepted node."""
        rejected = self.ahead.length - context if self.ahead else 0
        return len(self.unseen) - rejected if rejected else 0

    def settle(self, context: int) -> None:
        """Keep what was accepted of the last draft."""
        if self.ahead is None:
            return
        if context == self.ahead.length:
            self.cache = self.ahead.cache
            self.clear()
        else:
            kept = self.replay_length(context)
            self.unseen = self.unseen[:kept]
            self.positions = self.positions[..., :kept]
        self.ahead = None

    def images(self) -> ImageNodes | None:
        """With places in `unseen` for nodes. The model finds where an image ends by itself."""
        nodes = np.array(self._placeholders, np.int32)
        return ImageNodes(nodes, torch.cat(self._features, dim=1), last_nodes=nodes) if self._features else None


class StatefulRunner(TransformersRunner):
    supports_trees = supports_rollback = False

    def __init__(self, model: CausalModel, sample_cache: Any, options: RunnerOptions) -> None:
        self._model = model
        self._states: dict[int, _State] = {}
        self._sample_cache = sample_cache
        # Slots hold nothing here. They only bound the memory that any attention layers' caches can grow to.
        slot_bytes = sum(part.nbytes // part.shape[-2] for part in attention_parts(sample_cache).values())
        unbounded = options.max_num_seqs * options.max_model_len
        self.pool_size = (
            size_pool(KVCacheSpec(slot_bytes), options) if slot_bytes else PoolSize(KVCacheSpec(0), unbounded)
        )

    def check_drafts(self) -> None:
        """Allow drafts if they leave this model's answers unchanged."""
        reason = why_no_drafts(self._model, self.vocab_size)
        self.replays = reason is None
        if reason:
            logger.warning(
                "Speculation and the prefix cache are off: this model's state can't roll back, and %s", reason
            )
        else:
            logger.info(
                "Speculation is available: in a check, drafts on a copy of this model's state left its logits "
                "unchanged. The prefix cache is off, because that state can't roll back."
            )

    def replay_length(self, key: int, context: int) -> int:
        return self._states[key].replay_length(context) if key in self._states else 0

    def _compute(self, batch: ForwardBatch) -> tuple[torch.Tensor, torch.Tensor | None]:
        logits = [torch.empty((0, self.vocab_size), device=self.device)]
        hidden = []
        for segment in batch.segments:
            if segment.key not in self._states:
                # Only a step that is being timed starts after a context that it never computed. Any cache will do.
                self._states[segment.key] = _State(self._sample_cache if len(segment.context) else None)
            state = self._states[segment.key]
            has_replay = state.replay_length(len(segment.context)) > 0
            state.settle(len(segment.context))
            if self.replays and segment.trunk < segment.size:
                logits += self._verify(state, batch, segment)
                continue
            nodes = np.arange(segment.start, segment.stop)
            state.add(batch, nodes)
            if has_replay:
                logits.append(self._replay(state))
                continue
            wanted = int(np.isin(nodes, batch.outputs).sum())
            pooled = np.flatnonzero(np.isin(nodes, () if batch.pooled is None else batch.pooled))
            if wanted or len(pooled):
                its_logits, its_hidden = self._advance(state, wanted, pools=len(pooled) > 0)
                logits.append(its_logits.float())
                if its_hidden is not None:
                    hidden.append(its_hidden[-segment.size :][pooled])
        return torch.cat(logits), torch.cat(hidden) if hidden else None

    def _verify(self, state: _State, batch: ForwardBatch, segment: Segment) -> list[torch.Tensor]:
        """The logits of a segment's root and its draft."""
        logits = []
        root = segment.start + segment.trunk - 1
        wanted = segment.stop - root
        state.add(batch, np.arange(segment.start, root + 1))
        if state.cache is None or state.images():  # the end of a prefill, after a preemption
            logits.append(self._advance(state, wanted=1, pools=False)[0].float())
            wanted -= 1
        state.add(batch, np.arange(root + 1, segment.stop))
        tokens, positions = self._inputs(state, np.arange(len(state.unseen)))
        output = run_on_copy(self._model, tokens, state.cache, wanted, **positions)
        state.ahead = _Ahead(output.cache, length=len(segment.context) + segment.size)
        return [*logits, output.logits[0].float()]

    def _replay(self, state: _State) -> torch.Tensor:
        """The logits of the last unseen token, in one pass with the accepted ones before it."""
        tokens, positions = self._inputs(state, np.arange(len(state.unseen)))
        with token_by_token(state.cache, len(state.unseen)):
            output = self._model(tokens, state.cache, keep=1, **positions)
        state.cache = output.cache
        state.clear()
        return output.logits[0].float()

    def _inputs(self, state: _State, places: np.ndarray) -> tuple[torch.Tensor, dict[str, Any]]:
        """Some of the unseen tokens, as [1, token], and the argument for their positions if the model needs one."""
        tokens = torch.tensor([[state.unseen[place] for place in places]], device=self.device)
        if not state.has_rope_positions:
            return tokens, {}
        return tokens, {"position_ids": torch.from_numpy(state.positions[..., places[None]]).to(self.device)}

    def _advance(self, state: _State, wanted: int, pools: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Many recurrent layers prefill several tokens only from an empty cache, so a prompt's chunks run together."""
        count = len(state.unseen)
        width = count if state.cache is None else 1
        images = state.images()
        outputs = []
        for first in range(0, count, width):
            places = np.arange(first, first + width)
            tokens, positions = self._inputs(state, places)
            output = self._model(
                tokens,
                state.cache,
                keep=min(width, max(0, first + width - (count - wanted))),
                images=pass_images(images, places[None]),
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
