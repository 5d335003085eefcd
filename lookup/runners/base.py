"""The interface between the engine and a model."""

import functools
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from lookup.errors import EngineError
from lookup.host import resident_memory
from lookup.runners.sampler import TokenCounts, sample
from lookup.runners.sampling import SamplingMetadata, StepOutput

if TYPE_CHECKING:
    from lookup.runners.drafter import DrafterRunner
    from lookup.runners.parallel.group import RankGroup

MIN_SEGMENTS = 64  # A batch may hold this many segments, however low `max_num_seqs` is
_FULL_CHUNKS_UP_TO = 2**15  # tokens of context

NO_STATE = -1
NO_ADAPTER = -1


@dataclass(frozen=True, slots=True)
class StateMove:
    """What a segment does with a recurrent state. States are numbered, as slots are.

    The runner reads `source`, folds `accepted` in, runs the trunk, and writes the result to `target`. The draft is
    verified against that result, and changes no state. The runner keeps what it needs to fold draft nodes in only
    until its next batch. So a state lags behind its sequence by the last accepted path, and is never half advanced.
    """

    source: int  # NO_STATE: a sequence's start. Several segments may read one state, if none of them writes it.
    target: int  # may be `source`. NO_STATE: keep nothing.
    accepted: tuple[int, ...] = ()  # the path of draft nodes since `source`, by their numbers in the previous batch


STATELESS = StateMove(NO_STATE, NO_STATE)


class Segment(NamedTuple):
    """One sequence's part of a batch: the nodes `start` to `stop`, which follow its context.

    The first `trunk` nodes are known tokens, in a chain. The rest are a draft tree under the trunk's last node,
    of at most MAX_DRAFT_NODES nodes, with every parent before its children.
    """

    key: int  # the same from step to step, for as long as `context` only grows; see `Runner.release`
    context: np.ndarray  # int32: the slots of the tokens already computed, by position
    start: int
    stop: int
    trunk: int
    # As `context`, for the layers that use window slots. An entry that lies outside the window of every node is some
    # valid window slot, whose contents must not matter. None: they have the same numbers as the slots.
    window_context: np.ndarray | None = None
    state: StateMove = STATELESS
    adapter: int = NO_ADAPTER  # its place in `Model.adapters`

    @property
    def size(self) -> int:
        return self.stop - self.start

    def context_slots(self, windowed: bool) -> np.ndarray:
        return self.window_context if windowed and self.window_context is not None else self.context


class ImageNodes(NamedTuple):
    """The nodes of a batch that are placeholders of images. They all lie in trunks."""

    nodes: np.ndarray  # int32, rising
    # [level, image node, hidden], on any device. Level 0 replaces the token's embedding, after its scale. With
    # DeepStack there are more, and level i is added to the residual after i layers.
    features: torch.Tensor
    # int32 [image node]: the last node of its image. If any layer `sees_whole_images`, no chunk ends inside an image.
    last_nodes: np.ndarray


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """The nodes of one step, flattened. A node is one token of input, either known or drafted.

    A node attends to its segment's context, its ancestors and itself (tree attention). Arrays are int32.
    """

    tokens: np.ndarray  # [node]
    positions: np.ndarray  # [node]
    slots: np.ndarray  # [node]: the slot mapping, which is where each node's keys and values go
    parents: np.ndarray  # [node], counted from the segment's start; -1 for its first node
    segments: tuple[Segment, ...]
    outputs: np.ndarray  # the nodes to sample from, in rising order
    window_slots: np.ndarray | None = None  # as `slots`, for the layers that use window slots. None: the same numbers
    rope_positions: np.ndarray | None = None  # [node], or [3, node] for `Rope.axes`. None: as `positions`
    # For a trained drafter's head: the slots whose hidden states the nodes read, and those that the outputs write.
    hidden_slots: np.ndarray | None = None  # [node]
    output_slots: np.ndarray | None = None  # [output]
    images: ImageNodes | None = None
    pooled: np.ndarray | None = None  # the nodes for `StepOutput.hidden`, in rising order. They need not be outputs.

    def own_slots(self, windowed: bool) -> np.ndarray:
        """The slot mapping of the layers that use window slots, or of the others."""
        return self.window_slots if windowed and self.window_slots is not None else self.slots


@dataclass(frozen=True, slots=True)
class RunnerOptions:
    device: torch.device
    dtype: torch.dtype | None  # None: the runner's choice
    threads: int
    max_model_len: int
    max_num_seqs: int
    kv_cache_bytes: int | None  # None: sized from the free memory
    kv_dtype: torch.dtype | None = None  # None: the runner's choice
    context_is_fixed: bool = False  # whether the user asked for `max_model_len`, so that it may not shrink
    pools: bool = False  # whether batches may have `pooled` nodes
    pooled_layers: tuple[int, ...] = ()  # With any, it may too, and they give their residuals after so many layers.
    memory_share: float | None = None  # of a GPU's whole memory, that this process stays within
    ranks: "RankGroup | None" = None  # With tensor parallelism: the processes that each run a shard of the model


@dataclass(frozen=True, slots=True)
class KVCacheSpec:
    """The bytes of KV cache and recurrent state that a model needs."""

    slot_bytes: int  # for a token, in the layers that see the whole context
    window_slot_bytes: int = 0  # for a token, in the layers whose window is shorter than the context
    window: int = 0  # the longest of those windows
    state_bytes: int = 0  # for a sequence, in the recurrent layers


@dataclass(frozen=True, slots=True)
class PoolSize:
    kv_cache_spec: KVCacheSpec
    slots: int
    window_slots: int = 0
    states: int = 0

    @property
    def context(self) -> int:
        """The longest sequence that fits."""
        return min(self.slots, self.window_slots) if self.window_slots < self.kv_cache_spec.window else self.slots

    @property
    def bytes(self) -> int:
        spec = self.kv_cache_spec
        return (
            self.slots * spec.slot_bytes + self.window_slots * spec.window_slot_bytes + self.states * spec.state_bytes
        )


class FreeMasks(NamedTuple):
    """Which parts of the pool hold nothing that will be read again. A mask is empty if the model has no such part."""

    slots: np.ndarray
    window_slots: np.ndarray
    states: np.ndarray


class Runner(ABC):
    """A loaded model and its KV pool. Only one thread at a time calls it."""

    name: str
    device: torch.device
    dtype: torch.dtype
    quantization: str | None = None  # of most weights, if they stay packed
    vocab_size: int
    pool_size: PoolSize
    drafter: "DrafterRunner | None" = None  # With a head, every forward pass also writes its nodes' hidden states.
    adapters: tuple[str, ...] = ()  # the names of its LoRA adapters. `Segment.adapter` is a place in this.
    image_levels: int = 0  # of `ImageNodes.features`. 0: it takes no images.
    # Whether each image must lie within one batch. On `cuda`, no batch may exceed `token_budget`, even for an image.
    sees_whole_images: bool = False
    supports_trees = True  # whether a draft may be a tree, and not only a chain
    # Whether all its past lies in slots and numbered states. The prefix cache needs that.
    supports_rollback = True
    # Without rollback: whether it verifies chains all the same. Each segment then has its own forward pass, and after
    # a rejection the sequence's next pass computes the accepted tokens again.
    replays = False
    overlaps = False  # whether the host is free between `launch` and `collect`
    busy_seconds = 0.0  # how long the device worked on the step that was collected last

    @property
    def capacity(self) -> int:
        """Slots in the pool."""
        return self.pool_size.slots

    @property
    def slot_bytes(self) -> int:
        """What a token takes in all layers."""
        return self.pool_size.kv_cache_spec.slot_bytes + self.pool_size.kv_cache_spec.window_slot_bytes

    @property
    def supports_drafts(self) -> bool:
        return self.supports_rollback or self.replays

    def replay_length(self, key: int, context: int) -> int:
        """How many of the `context` tokens before it the next segment with this key will compute again."""
        return 0

    @property
    def draft_budget(self) -> int:
        """Draft nodes in a step, of all its segments together."""
        return self.token_budget

    @property
    def token_budget(self) -> int:
        """Nodes in a step: enough to keep the device busy, and few enough that a prefill doesn't stall decoding."""
        return 120 if self.device.type == "cpu" else 2048

    def prompt_budget(self, context: int) -> int:
        """The largest prefill chunk. On a CPU, attention over a long context would make a full step take too long."""
        if self.device.type != "cpu" or context <= _FULL_CHUNKS_UP_TO:
            return sys.maxsize
        return max(self.token_budget * _FULL_CHUNKS_UP_TO // context, 1)

    @abstractmethod
    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        """Write every node's keys and values, and return [output, vocabulary], which the next step may overwrite."""

    @torch.inference_mode()
    def run(self, batch: ForwardBatch, sampling: SamplingMetadata) -> StepOutput:
        """One step. `sampling` and the result have a row for each of `batch.outputs`."""
        return sample(self.logits(batch), sampling, self.token_counts)

    def launch(self, batch: ForwardBatch, sampling: SamplingMetadata) -> None:
        """`run`, in two halves. Only `release` may be called between them."""
        start = time.perf_counter()
        self._output = self.run(batch, sampling)
        self.busy_seconds = time.perf_counter() - start

    def collect(self) -> StepOutput:
        return self._output

    @functools.cached_property
    def token_counts(self) -> TokenCounts:
        return TokenCounts(self.vocab_size, self.device)

    def memory_used(self) -> int:
        if self.device.type == "cpu":
            return resident_memory()
        return int(torch.accelerator.memory_reserved(self.device))

    def bind_thread(self) -> None:  # noqa: B027
        """Prepare the calling thread to run steps."""

    def release(self, key: int) -> None:  # noqa: B027
        """No later segment will have this key."""

    def discard(self, free: FreeMasks) -> None:  # noqa: B027
        """Between two steps: give the system back what memory it can, of these and of the steps' own buffers."""

    def watch(self, on_failure: Callable[[EngineError], object]) -> None:  # noqa: B027
        """`on_failure` is called, on any thread, if the runner stops working for good, even between two steps."""

    def close(self) -> None:  # noqa: B027
        """Stop the runner's threads."""
