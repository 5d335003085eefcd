"""The runner that the engine sees. It sends each pass to the workers, and then runs it on rank 0's own share."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from lookup.errors import EngineError, first_line
from lookup.runners.base import ForwardBatch, FreeMasks, Runner
from lookup.runners.drafter import DrafterRunner, Ranking
from lookup.runners.parallel.devices import Place, current_cpus, pin_thread, pinned
from lookup.runners.parallel.messages import Call, ContextCodec, Method
from lookup.runners.parallel.processes import Workers
from lookup.runners.sampling import SamplingMetadata, StepOutput
from lookup.sharing import threads_now


class ParallelRunner(Runner):
    """An error in the middle of a pass leaves the ranks out of step, so after one every call raises EngineError."""

    def __init__(self, local: Runner, workers: Workers, place: Place, shares_drafter: bool) -> None:
        self.local = local
        self.name = local.name
        self.device = local.device
        self.dtype = local.dtype
        self.vocab_size = local.vocab_size
        self.pool_size = local.pool_size
        self.supports_trees = local.supports_trees
        self.supports_rollback = local.supports_rollback
        self.overlaps = local.overlaps
        self.drafter = _SharedDrafter(local.drafter, self) if local.drafter and shares_drafter else local.drafter
        self._workers = workers
        self._place = place
        self._contexts = ContextCodec()
        self._released: list[int] = []
        self._bound: threading.Thread | None = None
        self._unbound_cpus = current_cpus() if place.cpus else None

    @property
    def token_budget(self) -> int:
        return self.local.token_budget

    @property
    def draft_budget(self) -> int:
        return self.local.draft_budget

    def prompt_budget(self, context: int) -> int:
        return self.local.prompt_budget(context)

    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        with self.on_every_rank("logits", batch):
            return self.local.logits(batch)

    def run(self, batch: ForwardBatch, sampling: SamplingMetadata) -> StepOutput:
        with self.on_every_rank("step", batch):
            return self.local.run(batch, sampling)

    def launch(self, batch: ForwardBatch, sampling: SamplingMetadata) -> None:
        with self.on_every_rank("step", batch):
            self.local.launch(batch, sampling)

    def collect(self) -> StepOutput:
        with self._guard():
            output = self.local.collect()
        self.busy_seconds = self.local.busy_seconds
        return output

    def release(self, key: int) -> None:
        """The workers hear of it with their next call."""
        self.local.release(key)
        self._contexts.release(key)
        self._released.append(key)

    def discard(self, free: FreeMasks) -> None:
        with self.on_every_rank("discard", argument=free):
            self.local.discard(free)

    def memory_used(self) -> int:
        """Of rank 0's GPU, or of all the ranks on CPUs."""
        return self.local.memory_used() + (self._workers.resident_memory() if self.device.type == "cpu" else 0)

    def bind_thread(self) -> None:
        pin_thread(self._place.cpus)
        self._bound = threading.current_thread()
        self.local.bind_thread()

    def watch(self, on_failure: Callable[[EngineError], object]) -> None:
        self._workers.watch(on_failure)

    def close(self) -> None:
        self._workers.close()
        self.local.close()  # NCCL can't end while a graph holds its collectives.
        if self._workers.group:
            self._workers.group.close()
        if threading.current_thread() is self._bound:
            pin_thread(self._unbound_cpus)

    @contextlib.contextmanager
    def on_every_rank(
        self, method: Method, batch: ForwardBatch | None = None, argument: object = None
    ) -> Iterator[None]:
        """The workers do `method`, while the body does it on rank 0."""
        is_bound = threading.current_thread() is self._bound
        with self._guard(), pinned(None if is_bound else self._place.cpus):  # The first steps start the threads.
            if batch and batch.images:
                features = batch.images.features.to("cpu", copy=True)  # A view would be sent with all its storage.
                batch = dataclasses.replace(batch, images=batch.images._replace(features=features))
            encoded = self._contexts.encode(batch) if batch else None
            self._workers.send(Call(method, encoded, argument, self._released, threads_now(self._place.threads)))
            self._released.clear()
            yield

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        workers = self._workers
        try:
            yield
        except Exception as error:
            workers.fail(workers.cause() or f"Rank 0 has failed: {first_line(error)}")
            raise EngineError(workers.failure) from error
        workers.require_alive()  # A GPU whose collectives were aborted gives wrong results, and no error.


class _SharedDrafter(DrafterRunner):
    """An assistant, which runs on every rank. It is autoregressive, so only `run` has anything to send."""

    def __init__(self, local: DrafterRunner, target: ParallelRunner) -> None:
        self.drafter = local.drafter
        self.scratch_slots = local.scratch_slots
        self.max_nodes = local.max_nodes
        self.max_segments = local.max_segments
        self.shortlist = local.shortlist
        self._local = local
        self._target = target

    def run(self, batch: ForwardBatch, rare_tokens: Sequence[np.ndarray] | None = None) -> Ranking:
        with self._target.on_every_rank("draft", batch, rare_tokens):
            return self._local.run(batch, rare_tokens)

    def project_context(self, slots: np.ndarray, positions: np.ndarray) -> None:
        self._local.project_context(slots, positions)

    def run_block(self, batch: ForwardBatch) -> None:
        self._local.run_block(batch)

    def rank_block(
        self, hidden_slots: np.ndarray, previous_tokens: np.ndarray, rare_tokens: Sequence[np.ndarray] | None = None
    ) -> Ranking:
        return self._local.rank_block(hidden_slots, previous_tokens, rare_tokens)

    def last_logits(self) -> torch.Tensor:
        return self._local.last_logits()

    def release(self, key: int) -> None:
        self._local.release(key)
