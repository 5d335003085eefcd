"""`lookup serve`, with the cuda runner's input buffers before a device that only waits and gives recorded answers."""

import sys
import time
from unittest import mock

import numpy as np
import torch

from benchmarks.host.script import Scripts
from lookup import EngineOptions
from lookup.engine import builder, worker
from lookup.engine.engine import InternalEngine
from lookup.models.checkpoint import Checkpoint
from lookup.progress import Progress
from lookup.runners.base import ForwardBatch, KVCacheSpec, PoolSize, Runner, RunnerOptions
from lookup.runners.cuda.backend import Gpu
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.tiling import Limits
from lookup.runners.sampler import TokenCounts
from lookup.runners.sampling import SamplingMetadata, StepOutput
from lookup_server.config import ModelConfig, ServerConfig
from lookup_server.launch import launch

STEP_SECONDS = 6e-3
NODE_SECONDS = 2e-5
CONTEXT = 8192
_STATES = 512  # of a hybrid
_PROGRAMS = 264  # of an H100
_SPIN_SECONDS = 5e-4  # CUDA spins through the whole wait, which would take half of a small machine.


def wait_until(deadline: float) -> None:
    time.sleep(max(deadline - time.perf_counter() - _SPIN_SECONDS, 0))
    while time.perf_counter() < deadline:
        pass


class Answers:
    """The device's memory, which holds each slot's token."""

    def __init__(self, slots: int) -> None:
        self._tokens = np.zeros(slots, np.int32)
        self._scripts = Scripts()

    def of(self, batch: ForwardBatch, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sampled tokens, and dummy top tokens and logprobs."""
        self._tokens[batch.slots] = batch.tokens
        sampled = np.zeros(len(batch.tokens), np.int32)
        for each in batch.segments:
            own = slice(each.start, each.stop)
            context = each.context

            def token_at(position: int, own: slice = own, context: np.ndarray = context) -> int:
                later = position - len(context)
                return int(self._tokens[context[position]] if later < 0 else batch.tokens[own][later])

            if each.key >= 0 and len(context) + each.trunk > token_at(0) + 2:
                sampled[own] = self._scripts.next_tokens(token_at, batch.positions[own])
        shape = len(batch.outputs), top
        return (
            sampled[batch.outputs],
            np.zeros(shape, np.int32) + np.arange(top, dtype=np.int32),
            np.full(shape, -9, "f"),
        )


class SimulatedRunner(Runner):
    name = "simulated"
    device = torch.device("cpu")
    dtype = torch.bfloat16
    overlaps = True
    token_budget = Gpu.token_budget

    def __init__(
        self, name: str, checkpoint: Checkpoint, options: RunnerOptions, progress: Progress, *_: object, **__: object
    ) -> None:
        """It takes the arguments of `load_runner`, and simulates no drafter, adapter or image."""
        model = checkpoint.describe()
        limits = Limits(nodes=self.token_budget, segments=options.max_num_seqs, context=CONTEXT, programs=_PROGRAMS)
        self.vocab_size = model.vocab_size
        self._input_buffers = InputBuffers(model, (), limits, self.device, self.dtype)
        states = _STATES if self._input_buffers.recurrence else 0
        self.pool_size = PoolSize(KVCacheSpec(1, state_bytes=bool(states)), 2**19, states=states)
        self._token_counts = TokenCounts(model.vocab_size, self.device, limits.segments)
        self._answers = Answers(self.capacity)

    @property
    def draft_budget(self) -> int:
        recurrence = self._input_buffers.recurrence
        return recurrence.records if recurrence else self.token_budget

    def logits(self, batch: ForwardBatch) -> torch.Tensor:
        raise TypeError("A simulated device has sampled tokens, and no logits.")

    def run(self, batch: ForwardBatch, sampling: SamplingMetadata) -> StepOutput:
        self.launch(batch, sampling)
        return self.collect()

    def launch(self, batch: ForwardBatch, sampling: SamplingMetadata) -> None:
        self._input_buffers.require_in_bounds(batch, self.pool_size)
        self._input_buffers.write_batch(batch)
        self._token_counts.open(sampling.initial_counts)
        self._input_buffers.write_sampling(sampling)
        self._batch = batch
        self._top = sampling.top
        self.busy_seconds = STEP_SECONDS + NODE_SECONDS * len(batch.tokens)
        self._deadline = time.perf_counter() + self.busy_seconds

    def collect(self) -> StepOutput:
        tokens, top_tokens, top_logprobs = self._answers.of(self._batch, self._top)
        wait_until(self._deadline)
        if not self._top:
            return StepOutput(tokens)
        return StepOutput(tokens, top_tokens=top_tokens, top_logprobs=top_logprobs)

    def release(self, key: int) -> None:
        self._input_buffers.release(key)


def load(model: str, options: EngineOptions, progress: Progress) -> InternalEngine:
    worker.QUIET_SECONDS = 1e6  # A bigram table of this device would be noise.
    torch.set_num_threads(1)
    with mock.patch.object(builder, "load_runner", SimulatedRunner):
        return InternalEngine(model, options, progress=progress)


if __name__ == "__main__":
    served = EngineOptions(device="cpu", max_model_len=CONTEXT, max_queue=256)
    models = [ModelConfig(model=sys.argv[1], options=served, task="generate")]
    launch(models, ServerConfig(host="127.0.0.1", port=0, own_process=True), load)
