"""Feeds batches to the graphs."""

import torch

from lookup.errors import UnsupportedError
from lookup.models.checkpoint import Checkpoint
from lookup.models.spec import Model
from lookup.progress import Progress
from lookup.runners.base import MIN_SEGMENTS, NO_STATE, Batch, Runner, RunnerOptions
from lookup.runners.cuda import selfcheck
from lookup.runners.cuda.backend import open_backend
from lookup.runners.cuda.feed import DRAW_ROWS
from lookup.runners.cuda.graphs import capture_graphs
from lookup.runners.cuda.step import Step
from lookup.runners.cuda.tiling import Limits
from lookup.runners.memory import GIB, require_room, size_pool
from lookup.runners.sampler import VARIANTS, Draws, SamplerVariant, Sampling, sample_in_parts

_DRIVER_BYTES = GIB // 2  # for the graphs themselves, and for kernels that load on first use


class CudaRunner(Runner):
    """Raises SelfCheckError, or whatever Triton and CUDA raise, if it can't be trusted on this device."""

    name = "cuda"

    @torch.inference_mode()
    def __init__(self, checkpoint: Checkpoint, model: Model, options: RunnerOptions, progress: Progress) -> None:
        backend = open_backend(options.device)
        self.backend, self.device, self.vocab_size = backend, options.device, model.vocab_size
        self.dtype = options.dtype or (checkpoint.dtype if checkpoint.dtype in backend.dtypes else backend.dtypes[0])
        if self.dtype not in backend.dtypes:
            raise UnsupportedError(f"{str(self.dtype).removeprefix('torch.')} on {self.device}")
        if options.kv_dtype not in (None, *backend.dtypes):
            raise UnsupportedError(f"a KV cache in {str(options.kv_dtype).removeprefix('torch.')} on {self.device}")
        require_room(checkpoint, self.dtype, self.device)
        limits = Limits(
            nodes=max(backend.token_budget, 2 * options.max_num_seqs),
            segments=max(options.max_num_seqs, MIN_SEGMENTS),
            context=max(options.max_model_len, selfcheck.CONTEXT),
            programs=backend.programs,
        )
        step = self.step = Step(model, options, self.dtype, limits, progress)

        progress("Compiling and checking kernels", 0, None)
        step.pools.allocate(selfcheck.SLOTS, selfcheck.SLOTS, selfcheck.STATES)
        selfcheck.check_kernels(step)
        # The graphs keep one working memory to themselves, and a step that samples eagerly needs another.
        reserve = 2 * backend.working_memory(self._run_largest_step) + _DRIVER_BYTES
        step.pools.allocate(0, 0, 0)
        size = self.pool_size = size_pool(step.pools.footprint, options, reserve)
        slots, window_slots = max(size.slots, selfcheck.SLOTS), max(size.window_slots, selfcheck.SLOTS)
        step.pools.allocate(slots, window_slots, max(size.states, selfcheck.STATES))

        self.graphs = capture_graphs(step, backend, progress)
        selfcheck.check_graphs(step, self.graphs)

    @property
    def token_budget(self) -> int:
        return self.step.feed.limits.nodes

    @property
    def draft_budget(self) -> int:
        recurrence = self.step.feed.recurrence
        return recurrence.records if recurrence else self.token_budget

    @torch.inference_mode()
    def logits(self, batch: Batch) -> torch.Tensor:
        self._forward(batch)
        return self.step.logits(0, len(batch.outputs))

    @torch.inference_mode()
    def run(self, batch: Batch, sampling: Sampling) -> Draws:
        step, rows = self.step, len(batch.outputs)
        variant = SamplerVariant.of(sampling) if rows <= DRAW_ROWS else None
        self._forward(batch, sampling if variant else None)
        if variant is None:  # These launches overlap with the layers, which the device is still running.
            return sample_in_parts(step.logits, sampling, DRAW_ROWS)
        if rows:
            self.graphs.draw[step.feed.limits.bucket(rows), variant]()
        return step.read_draws(sampling)

    def bind_thread(self) -> None:
        self.backend.bind_thread()

    def release(self, key: int) -> None:
        self.step.feed.release(key)

    def close(self) -> None:
        """Give the device its memory back, even while something still refers to the runner."""
        vars(self).pop("graphs", None)
        vars(self).pop("step", None)
        self.backend.free_unused()

    def _forward(self, batch: Batch, sampling: Sampling | None = None) -> None:
        feed = self.step.feed
        self._require_in_bounds(batch)
        self.backend.wait()  # After `logits` or a failed step, the last upload may still be reading the buffer.
        bucket = feed.write_batch(batch)
        if sampling:
            feed.write_sampling(sampling)
        feed.upload()
        self.graphs.forward[bucket]()

    def _require_in_bounds(self, batch: Batch) -> None:
        """A stray read or write would end the process's use of the GPU."""
        size = self.step.pools.size
        if batch.slots.max() >= size.slots:
            raise ValueError(f"The slot {batch.slots.max()} lies outside the KV pool")
        window_slots = batch.slots if batch.window_slots is None else batch.window_slots
        if size.footprint.window_slot_bytes and window_slots.max() >= size.window_slots:
            raise ValueError(f"The window slot {window_slots.max()} lies outside the KV pool")
        for state in (each for segment in batch.segments for each in (segment.state.source, segment.state.target)):
            if not NO_STATE <= state < size.states:
                raise ValueError(f"The state {state} lies outside the pool")
        if batch.tokens.min() < 0 or batch.tokens.max() >= self.vocab_size:
            raise ValueError("A token lies outside the model's vocabulary")

    def _run_largest_step(self) -> None:
        step = self.step
        step.feed.write_nothing()
        step.feed.upload()
        step.forward(self.token_budget)
        step.draw(min(DRAW_ROWS, self.token_budget), VARIANTS[0])
