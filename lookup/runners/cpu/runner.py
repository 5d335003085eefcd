"""The runner for CPUs. It is batch-invariant: its logits are the same, bit for bit, whatever the batch."""

import dataclasses
import math

import numpy as np
import torch

from lookup.errors import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.spec import Drafter
from lookup.models.spec import KeyValues, Model
from lookup.models.transforms.requantize import guessing_format, requantize_layers
from lookup.progress import Progress
from lookup.runners.base import ForwardBatch, FreeMasks, KVCacheSpec, Runner, RunnerOptions
from lookup.runners.cpu import streaming
from lookup.runners.cpu.drafter import CpuDrafter, scratch_slot_count
from lookup.runners.cpu.forward import Forward
from lookup.runners.cpu.hidden_states import HiddenStates, hidden_state_bytes
from lookup.runners.cpu.pool import slot_bytes
from lookup.runners.cpu.ranking import rank
from lookup.runners.cpu.recurrent_layers import state_bytes
from lookup.runners.cpu.sampling import new_scratch, sample_tokens
from lookup.runners.cpu.shortlist import shortlist_bytes
from lookup.runners.cpu.simd import READS_FP16
from lookup.runners.memory import (
    adapter_bytes,
    compute_kv_cache_spec,
    drafter_slot_bytes,
    drafter_weight_bytes,
    held_bytes,
    require_room,
    size_pool,
    tower_bytes,
    uses_window_slots,
)
from lookup.runners.sampler import token_salts, with_logprobs
from lookup.runners.sampling import SamplingMetadata, StepOutput
from lookup.runners.standalone import time_step

_NO_MASKS = np.empty((0, 0), np.int32)


class CpuRunner(Runner):
    name = "cpu"

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        options: RunnerOptions,
        progress: Progress,
        drafter: Drafter | None = None,
    ) -> None:
        self.device = options.device
        self.dtype = options.dtype or checkpoint.dtype
        self.vocab_size = model.vocab_size
        self._samples = not options.ranks or options.ranks.rank == 0
        kv_dtype = _kv_dtype(checkpoint, options)
        spec = kv_cache_spec(checkpoint, model, options)
        drafter_bytes = 0
        if drafter:
            drafter = requantize_layers(drafter, guessing_format(drafter))
            hidden_bytes = hidden_state_bytes(drafter, model)
            added = drafter_slot_bytes(drafter, model, lambda kv: slot_bytes(kv, kv_dtype), hidden_bytes)
            spec = dataclasses.replace(spec, slot_bytes=spec.slot_bytes + added)
            drafter_bytes = drafter_weight_bytes(drafter, model, self.dtype) + shortlist_bytes(drafter, model)
            drafter_bytes += scratch_slot_count(options) * added
        adapters = adapter_bytes(model)
        weights = held_bytes(checkpoint, model, self.dtype, options)
        require_room(
            checkpoint,
            self.dtype,
            self.device,
            drafter_bytes=drafter_bytes,
            adapter_bytes=adapters,
            weight_bytes=weights,
            ranks=options.ranks,
        )
        tower = tower_bytes(checkpoint, torch.float32) if model.image_levels and self._samples else 0
        reserve = weights + drafter_bytes + adapters + tower
        self.pool_size = size_pool(spec, options, reserve)
        torch.set_num_threads(options.threads)
        hidden_states = None
        if drafter and drafter.taps:
            hidden_states = HiddenStates(drafter, model, self.capacity + scratch_slot_count(options))
        self.forward = Forward(model, self.pool_size, options, kv_dtype, progress, hidden_states)
        if drafter:
            self.drafter = CpuDrafter(drafter, self.forward, self.capacity, options, kv_dtype, progress)
        self._salts = token_salts(self.vocab_size, self.device).numpy()
        self._scratch = new_scratch(self.vocab_size)
        self._counts_table = self.token_counts.table.numpy()
        self._tune_streaming(checkpoint.weight_bytes(self.dtype) // (options.ranks.size if options.ranks else 1))

    def _tune_streaming(self, weight_bytes: int) -> None:
        """`weight_bytes` must be the same on every rank. They take one step together, and then each times itself."""
        if weight_bytes < streaming.LEAST_BYTES or not self.pool_size.context:
            return
        time_step(self, nodes=1)  # It leaves its inputs in place.
        builder = self.forward.builder
        stop = math.ceil(len(builder.program.phases) * streaming.TIMED_BYTES / weight_bytes)
        streaming.tune(builder.streaming, lambda: self.forward.interpreter.run(stop=stop, alone=True))

    def bind_thread(self) -> None:
        # torch only reports logprobs here. Its workers would go on spinning after that, on the cores of the next step.
        torch.set_num_threads(1)

    def run(self, batch: ForwardBatch, sampling: SamplingMetadata) -> StepOutput:
        if not self._samples:  # Nobody reads a worker's tokens.
            return StepOutput(np.zeros(len(self.forward.run(batch)), np.int32))
        output = self._output_of(np.ascontiguousarray(self.logits(batch).numpy()), sampling)
        return output if batch.pooled is None else dataclasses.replace(output, hidden=self.forward.pooled_states())

    def _output_of(self, logits: np.ndarray, sampling: SamplingMetadata) -> StepOutput:
        """The commonest steps avoid torch, whose operations are slow after a forward pass has flushed the caches."""
        top_tokens = None
        top_logprobs = None
        if sampling.wants_logprobs:  # Logprobs that a client will see are computed as the reference sampler does.
            logprobs = torch.from_numpy(logits).log_softmax(-1)
            return with_logprobs(self._sample(logits, sampling), logprobs, sampling)
        if sampling.top:
            shape = len(logits), sampling.top
            top_tokens = np.empty(shape, np.int32)
            top_logprobs = np.empty(shape, np.float32)
            rank(logits, top_tokens, top_logprobs)
        return StepOutput(self._sample(logits, sampling), top_tokens=top_tokens, top_logprobs=top_logprobs)

    def _sample(self, logits: np.ndarray, sampling: SamplingMetadata) -> np.ndarray:
        if sampling.initial_counts:
            self.token_counts.open(sampling.initial_counts)
            self._counts_table = self.token_counts.table.numpy()
        tokens = np.empty(len(logits), np.int32)
        masks = _NO_MASKS if sampling.masks is None else sampling.masks
        sample_tokens(
            logits,
            sampling.row_params,
            self._counts_table,
            sampling.count_updates,
            masks,
            self._salts,
            self._scratch,
            tokens,
        )
        return tokens

    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        return torch.from_numpy(self.forward.run(batch)[:, : self.vocab_size])

    def discard(self, free: FreeMasks) -> None:
        self.forward.layers.discard(free)
        if self.forward.hidden_states:
            self.forward.hidden_states.discard(free.slots)
        if isinstance(self.drafter, CpuDrafter):
            self.drafter.discard(free)

    def close(self) -> None:
        self.forward.close()


def _kv_dtype(checkpoint: Checkpoint, options: RunnerOptions) -> torch.dtype:
    if options.kv_dtype == torch.float16 and not READS_FP16:
        raise LoadError("This processor has no float16 instructions. Try --kv-cache-dtype bfloat16.")
    return options.kv_dtype or (torch.float16 if checkpoint.quantized and READS_FP16 else torch.float32)


def kv_cache_spec(checkpoint: Checkpoint, model: Model, options: RunnerOptions) -> KVCacheSpec:
    dtype = _kv_dtype(checkpoint, options)
    return compute_kv_cache_spec(
        model,
        windowed=[kv for kv in model.find(KeyValues) if uses_window_slots(kv, options)],
        slot_bytes=lambda kv: slot_bytes(kv, dtype),
        state_bytes=state_bytes(model),
    )
