"""The `cuda` runner: it writes each batch to the input buffers, and replays the CUDA graphs."""

import dataclasses

import torch

from lookup.errors import UnsupportedError
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.spec import Drafter
from lookup.models.spec import Model
from lookup.progress import Progress
from lookup.runners.base import MIN_SEGMENTS, ForwardBatch, Runner, RunnerOptions
from lookup.runners.cuda.backend import Backend, open_backend
from lookup.runners.cuda.drafter import CudaDrafter
from lookup.runners.cuda.drafter_step import DrafterStep
from lookup.runners.cuda.graphs import capture_graphs
from lookup.runners.cuda.step import Step
from lookup.runners.cuda.tiling import Limits
from lookup.runners.memory import (
    GIB,
    adapter_bytes,
    drafter_weight_bytes,
    held_bytes,
    require_room,
    size_pool,
    tower_bytes,
)
from lookup.runners.sampling import SamplingMetadata, StepOutput
from lookup.runners.validation import cuda_drafter_checks, cuda_self_check
from lookup.runners.validation.cuda_rank_checks import check_collectives, together

_DRIVER_BYTES = GIB // 2  # for the graphs themselves, and for kernels that load on first use
# A GGUF's tower is in a file that isn't read until the first image. Qwen3.5's and Gemma 3's take a little less.
_MMPROJ_BYTES = GIB


class CudaRunner(Runner):
    """Raises SelfCheckError, or whatever Triton and CUDA raise, if it can't be trusted on this device.

    With `options.ranks`, the graphs hold collectives: every rank must get the same calls, with the same batches.
    """

    name = "cuda"
    overlaps = True

    @torch.inference_mode()
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        options: RunnerOptions,
        progress: Progress,
        drafter: Drafter | None = None,
    ) -> None:
        ranks = options.ranks
        self.device = options.device
        self.vocab_size = model.vocab_size
        with together(ranks):
            backend = self.backend = open_backend(options.device)
            self.dtype = _choose_dtype(checkpoint, options, backend)
            require_room(
                checkpoint,
                self.dtype,
                self.device,
                drafter_bytes=drafter_weight_bytes(drafter, model, self.dtype) if drafter else 0,
                adapter_bytes=adapter_bytes(model),
                weight_bytes=held_bytes(checkpoint, model, self.dtype, options),
                ranks=ranks,
            )
        limits = Limits(
            nodes=max(backend.token_budget, 2 * options.max_num_seqs),
            segments=max(options.max_num_seqs, MIN_SEGMENTS),
            context=max(options.max_model_len, cuda_self_check.CONTEXT),
            # This decides how sums are split. Unlike GPUs must round alike, or their routers could disagree.
            programs=ranks.minimum(backend.programs) if ranks else backend.programs,
        )
        with together(ranks):
            step = self.step = Step(model, options, self.dtype, limits, progress, drafter)
            drafter_step = DrafterStep(step, progress) if drafter else None

            progress("Compiling and checking kernels", 0, None)
            step.pools.allocate(
                slots=cuda_self_check.SLOTS, window_slots=cuda_self_check.SLOTS, states=cuda_self_check.STATES
            )
            cuda_self_check.check_kernels(step)
            if drafter_step:
                cuda_drafter_checks.check_kernels(drafter_step)
        if ranks:
            check_collectives(step, ranks)
        # A profile run measures the peak activation memory. It is reserved twice: for the graphs' private pool,
        # and for the self-check's eager steps.
        reserve = 2 * backend.working_memory(lambda: self._profile_run(drafter_step)) + _DRIVER_BYTES
        if model.image_levels:  # The tower loads with the first image, when the pool has taken the rest.
            reserve += _MMPROJ_BYTES if checkpoint.header else tower_bytes(checkpoint, self.dtype)
            reserve += backend.tower_work_bytes
        step.pools.allocate(slots=0, window_slots=0, states=0)  # A drafter's scratch slots stay, and so are counted.
        size = self.pool_size = size_pool(step.pools.kv_cache_spec, options, reserve)
        min_slots = cuda_self_check.slots_for_graphs(limits)
        with together(ranks):
            step.pools.allocate(
                slots=max(size.slots, min_slots),
                window_slots=max(size.window_slots, min_slots),
                states=max(size.states, cuda_self_check.STATES),
            )

        self.graphs = capture_graphs(step, backend, progress)
        cuda_self_check.check_graphs(step, self.graphs, backend)
        with together(ranks):  # Ranks without the drafter wait here.
            if drafter and drafter_step:
                graphs = capture_graphs(
                    drafter_step, backend, progress, drafter_step.project_context if drafter.block else None
                )
                cuda_drafter_checks.check_graphs(drafter_step, graphs, backend)
                self.drafter = CudaDrafter(drafter, drafter_step, graphs, backend, first_scratch=size.slots)

    @property
    def token_budget(self) -> int:
        return self.step.input_buffers.limits.nodes

    @property
    def draft_budget(self) -> int:
        recurrence = self.step.input_buffers.recurrence
        return recurrence.records if recurrence else self.token_budget

    @torch.inference_mode()
    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        self._forward(batch)
        return self.step.logits(0, len(batch.outputs))

    def run(self, batch: ForwardBatch, sampling: SamplingMetadata) -> StepOutput:
        self.launch(batch, sampling)
        return self.collect()

    @torch.inference_mode()
    def launch(self, batch: ForwardBatch, sampling: SamplingMetadata) -> None:
        step = self.step
        rows = len(batch.outputs)
        self._sampling = sampling
        self._pooled = batch.pooled
        self._forward(batch, sampling)
        if rows:
            self.graphs.sample[step.input_buffers.limits.bucket(rows)]()
            step.fetch_samples(rows)
        self.backend.stop_clock()

    def collect(self) -> StepOutput:
        self.backend.wait()
        self.busy_seconds = self.backend.clocked_seconds()
        output = self.step.read_samples(self._sampling)
        if self._pooled is None:
            return output
        return dataclasses.replace(output, hidden=self.step.read_hidden(self._pooled))

    def bind_thread(self) -> None:
        self.backend.bind_thread()

    def release(self, key: int) -> None:
        self.step.input_buffers.release(key)
        if self.drafter:
            self.drafter.release(key)

    def close(self) -> None:
        """Give the device its memory back, even while something still refers to the runner."""
        if isinstance(self.drafter, CudaDrafter):
            self.drafter.close()
        vars(self).pop("graphs", None)
        vars(self).pop("step", None)
        self.backend.free_unused()

    def _forward(self, batch: ForwardBatch, sampling: SamplingMetadata | None = None) -> None:
        buffers = self.step.input_buffers
        buffers.require_in_bounds(batch, self.step.pools.size)
        buffers.require_known_inputs(batch)
        self.backend.wait()  # After `logits` or a failed step, the last upload may still be reading the buffer.
        bucket = buffers.write_batch(batch)
        if sampling:
            self.step.token_counts.open(sampling.initial_counts)
            buffers.write_sampling(sampling)
        self.backend.start_clock()
        buffers.upload()
        self.graphs.forward[bucket]()

    def _profile_run(self, drafter_step: DrafterStep | None) -> None:
        """The largest step and the drafter's largest pass, on padding alone. A context's projection needs less."""
        for step in filter(None, (self.step, drafter_step)):
            step.input_buffers.write_padding()
            step.input_buffers.upload()
            step.forward(self.token_budget)
            step.sample(self.token_budget)


def _choose_dtype(checkpoint: Checkpoint, options: RunnerOptions, backend: Backend) -> torch.dtype:
    default_dtype = checkpoint.dtype if checkpoint.dtype in backend.dtypes else backend.dtypes[0]
    dtype = checkpoint.allowed(options.dtype) or default_dtype
    if dtype not in backend.dtypes:
        raise UnsupportedError(f"{str(dtype).removeprefix('torch.')} on {options.device}")
    if options.kv_dtype not in (None, torch.int8, *backend.dtypes):
        raise UnsupportedError(f"a KV cache in {str(options.kv_dtype).removeprefix('torch.')} on {options.device}")
    return dtype
