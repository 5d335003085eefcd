"""The runner for CPUs. Its logits are the same, bit for bit, whatever the batch."""

import numpy as np
import torch

from lookup.errors import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.models.spec import KeyValues, Model
from lookup.progress import Progress
from lookup.runners.base import ForwardBatch, KVCacheSpec, Runner, RunnerOptions
from lookup.runners.cpu.forward import Forward
from lookup.runners.cpu.pool import slot_bytes
from lookup.runners.cpu.ranking import rank
from lookup.runners.cpu.recurrent_layers import state_bytes
from lookup.runners.cpu.sampling import draw, new_scratch
from lookup.runners.cpu.simd import READS_FP16
from lookup.runners.memory import require_room, size_pool, uses_window_slots
from lookup.runners.sampler import token_salts, with_reports
from lookup.runners.sampling import SamplingMetadata, StepOutput

_NO_MASKS = np.empty((0, 0), np.int32)


class CpuRunner(Runner):
    name = "cpu"

    def __init__(self, checkpoint: Checkpoint, model: Model, options: RunnerOptions, progress: Progress) -> None:
        self.device, self.dtype, self.vocab_size = options.device, options.dtype or checkpoint.dtype, model.vocab_size
        kv_dtype = _kv_dtype(checkpoint, options)
        require_room(checkpoint, self.dtype, self.device)
        self.pool_size = size_pool(
            kv_cache_spec(checkpoint, model, options), options, checkpoint.weight_bytes(self.dtype)
        )
        torch.set_num_threads(options.threads)
        self._forward = Forward(model, self.pool_size, options, kv_dtype, progress)
        self._salts, self._scratch = token_salts(self.vocab_size, self.device).numpy(), new_scratch(self.vocab_size)
        self._table = self.token_counts.table.numpy()

    def bind_thread(self) -> None:
        # torch only reports logprobs here. Its workers would go on spinning after that, on the cores of the next step.
        torch.set_num_threads(1)

    def run(self, batch: ForwardBatch, sampling: SamplingMetadata) -> StepOutput:
        """A step leaves the caches cold, and torch's operations are then slow. So the commonest steps use none."""
        logits, top_tokens, top_logprobs = np.ascontiguousarray(self.logits(batch).numpy()), None, None
        if sampling.scores:  # Logprobs that a client will see are the sampler's.
            logprobs = torch.from_numpy(logits).log_softmax(-1)
            return with_reports(self._draw(logits, sampling), logprobs, sampling)
        if sampling.top:
            shape = len(logits), sampling.top
            top_tokens, top_logprobs = np.empty(shape, np.int32), np.empty(shape, np.float32)
            rank(logits, top_tokens, top_logprobs)
        return StepOutput(self._draw(logits, sampling), None, top_tokens, top_logprobs)

    def _draw(self, logits: np.ndarray, sampling: SamplingMetadata) -> np.ndarray:
        if sampling.opened:
            self.token_counts.open(sampling.opened)
            self._table = self.token_counts.table.numpy()
        tokens, masks = np.empty(len(logits), np.int32), _NO_MASKS if sampling.masks is None else sampling.masks
        draw(logits, sampling.row_params, self._table, sampling.counted, masks, self._salts, self._scratch, tokens)
        return tokens

    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        return torch.from_numpy(self._forward.run(batch)[:, : self.vocab_size])

    def close(self) -> None:
        self._forward.close()


def _kv_dtype(checkpoint: Checkpoint, options: RunnerOptions) -> torch.dtype:
    if options.kv_dtype == torch.float16 and not READS_FP16:
        raise LoadError("This processor has no float16 instructions. Try --kv-cache-dtype bfloat16.")
    return options.kv_dtype or (torch.float16 if checkpoint.quantized and READS_FP16 else torch.float32)


def kv_cache_spec(checkpoint: Checkpoint, model: Model, options: RunnerOptions) -> KVCacheSpec:
    layers, dtype = model.find(KeyValues), _kv_dtype(checkpoint, options)
    sliding = [kv for kv in layers if uses_window_slots(kv, options)]
    return KVCacheSpec(
        slot_bytes=sum(slot_bytes(kv, dtype) for kv in layers if kv not in sliding),
        window_slot_bytes=sum(slot_bytes(kv, dtype) for kv in sliding),
        window=max((kv.window or 0 for kv in sliding), default=0),
        state_bytes=state_bytes(model),
    )
