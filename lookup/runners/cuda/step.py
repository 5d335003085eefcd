"""The work that the graphs capture. `forward` and `sample` read only static buffers, and never wait for the device."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from lookup.models.drafters.spec import Drafter, Tap
from lookup.models.spec import KeyValues, Model
from lookup.progress import Progress
from lookup.runners.base import RunnerOptions
from lookup.runners.cuda.buffers import StagingBuffer
from lookup.runners.cuda.decoder import Decoder
from lookup.runners.cuda.hidden_states import TapWriter
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.sampling import (
    OUT_LOGPROB,
    OUT_TOKEN,
    OUT_TOP_LOGPROBS,
    OUT_TOP_TOKENS,
    OUT_WIDTH,
    count_tokens,
    sample_tokens,
)
from lookup.runners.cuda.pools import Pools
from lookup.runners.cuda.tables import cells_in_upload
from lookup.runners.cuda.tiling import Limits
from lookup.runners.cuda.weights import Loader, with_tensors_on
from lookup.runners.memory import uses_window_slots
from lookup.runners.sampler import TokenCounts, token_salts
from lookup.runners.sampling import SamplingMetadata, StepOutput

SAMPLE_ROWS = 256  # rows of logits that exist at once


class BaseStep(ABC):
    """What a target's step and a drafter's pass have in common."""

    def __init__(self, decoder: Decoder, input_buffers: InputBuffers, pools: Pools, token_counts: TokenCounts) -> None:
        device = token_counts.table.device
        nodes = input_buffers.limits.nodes
        self.model = decoder.model
        self.decoder = decoder
        self.input_buffers = input_buffers
        self.pools = pools
        self.token_counts = token_counts
        # `forward` leaves the final hidden states here for `sample`.
        self.hidden = torch.zeros(nodes, self.model.hidden, dtype=decoder.dtype, device=device)
        self._salts = token_salts(self.model.vocab_size, device)
        self._samples = StagingBuffer({"rows": (torch.int32, (nodes, OUT_WIDTH))}, device)

    @abstractmethod
    def forward(self, bucket: int) -> None:
        """The layers."""

    @abstractmethod
    def sample(self, rows: int) -> None:
        """The head and the sampler."""

    def write_tables(self, bucket: int) -> None:
        inputs = self.input_buffers.device
        count = cells_in_upload(self.input_buffers.limits, bucket)
        for pool, tables in enumerate(self.input_buffers.tables):
            tables.cells.scatter_(0, inputs.cells[pool, :count], inputs.cell_slots[pool, :count])

    def logits(self, start: int, stop: int) -> torch.Tensor:
        """The logits of the batch's outputs `start` to `stop`. Call it after `forward`."""
        return self.decoder.logits(self.hidden.index_select(0, self.input_buffers.device.outputs[start:stop]))

    def fetch_samples(self, rows: int) -> None:
        self._samples.download(self._samples.host.rows[:rows].nbytes)

    def read_samples(self, sampling: SamplingMetadata) -> StepOutput:
        """Call it after `fetch_samples`, once the device has finished."""
        out = self._samples.host.rows[: len(sampling.row_params)]
        top = min(sampling.top, self.model.vocab_size)
        top_tokens, top_logprobs = self.read_top(len(out), top) if top else (None, None)
        return StepOutput(
            tokens=out[:, OUT_TOKEN].copy(),
            logprobs=out.view(np.float32)[:, OUT_LOGPROB].copy() if sampling.wants_logprobs else None,
            top_tokens=top_tokens,
            top_logprobs=top_logprobs,
        )

    def read_top(self, rows: int, top: int) -> tuple[np.ndarray, np.ndarray]:
        """Only each row's likeliest tokens and their logprobs."""
        out = self._samples.host.rows[:rows]
        tokens = out[:, OUT_TOP_TOKENS : OUT_TOP_TOKENS + top]
        logprobs = out.view(np.float32)[:, OUT_TOP_LOGPROBS : OUT_TOP_LOGPROBS + top]
        return tokens.copy(), logprobs.copy()

    def _sample_from(self, logits: torch.Tensor, first: int) -> None:
        inputs = self.input_buffers.device
        masks = self.input_buffers.masks.device.words
        sample_tokens(logits, first, inputs, self.token_counts.table, masks, self._salts, self._samples.device.rows)


class Step(BaseStep):
    """The target's. With a drafter's head, it also writes each node's hidden state."""

    def __init__(
        self,
        model: Model,
        options: RunnerOptions,
        dtype: torch.dtype,
        limits: Limits,
        progress: Progress,
        drafter: Drafter | None = None,
    ) -> None:
        device = options.device
        model, drafter = with_tensors_on((model, drafter), device)
        self.drafter = drafter
        self.windowed = {kv for kv in model.find(KeyValues) if uses_window_slots(kv, options)}
        buffers = InputBuffers(model, self.windowed, limits, device, dtype)
        loader = Loader(dtype, device, limits.programs, buffers.adapter_tiles)
        decoder = Decoder(model, loader, progress, options.ranks)
        self.drafter_loader = loader.sibling()
        self._tap_writer = TapWriter(drafter.taps, self.drafter_loader) if drafter and drafter.taps else None
        self._pooled_taps = tuple(Tap(layers) for layers in options.pooled_layers)
        self._pooled_states = torch.zeros(limits.nodes, len(self._pooled_taps), model.hidden, device=device)
        kv_dtype = options.kv_dtype or dtype
        pools = Pools(model, self.windowed, buffers.recurrence, dtype, kv_dtype, device, drafter, scratch=limits.nodes)
        super().__init__(decoder, buffers, pools, TokenCounts(model.vocab_size, device, limits.segments))

    def forward(self, bucket: int) -> None:
        self.write_tables(bucket)
        writer = self._tap_writer
        taps = writer.taps.taps if writer else ()
        output = self.decoder.forward(self.input_buffers, self.pools, bucket, taps=taps + self._pooled_taps)
        self.hidden[:bucket].copy_(output.hidden)
        if writer:
            writer(output.tapped[: len(taps)], self.pools.hidden_states, self.input_buffers.device.slots[0])
        for number, residual in enumerate(output.tapped[len(taps) :]):
            self._pooled_states[:bucket, number].copy_(residual)

    def read_hidden(self, nodes: np.ndarray) -> np.ndarray:
        """`StepOutput.hidden`. Call it after `forward`. It waits for the device."""
        rows = torch.tensor(nodes, device=self.hidden.device)
        if self._pooled_taps:
            return self._pooled_states.index_select(0, rows).flatten(1).cpu().numpy()
        return self.hidden.index_select(0, rows).cpu().float().div_(self.model.logit_scale).numpy()

    def sample(self, rows: int) -> None:
        count_tokens(self.token_counts.table, self.input_buffers.device)
        for first in range(0, rows, SAMPLE_ROWS):
            self._sample_from(self.logits(first, min(first + SAMPLE_ROWS, rows)), first)
