"""The work that the graphs capture. `forward` and `sample` read only static buffers, and never wait for the device."""

import numpy as np
import torch

from lookup.models.spec import KeyValues, Model
from lookup.progress import Progress
from lookup.runners.base import RunnerOptions
from lookup.runners.cuda.buffers import StagingBuffer
from lookup.runners.cuda.decoder import Decoder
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
from lookup.runners.cuda.tables import CATCH_UP
from lookup.runners.cuda.tiling import Limits
from lookup.runners.cuda.weights import Loader, with_tensors_on
from lookup.runners.memory import uses_window_slots
from lookup.runners.sampler import TokenCounts, token_salts
from lookup.runners.sampling import SamplingMetadata, StepOutput

SAMPLE_ROWS = 256  # rows of logits that exist at once


class Step:
    def __init__(
        self, model: Model, options: RunnerOptions, dtype: torch.dtype, limits: Limits, progress: Progress
    ) -> None:
        device = options.device
        model = self.model = with_tensors_on(model, device)
        windowed = {kv for kv in model.find(KeyValues) if uses_window_slots(kv, options)}
        self.decoder = Decoder(model, Loader(dtype, device), progress)
        self.input_buffers = InputBuffers(model, windowed, limits, device)
        self.pools = Pools(model, windowed, self.input_buffers.recurrence, dtype, options.kv_dtype or dtype, device)
        # `forward` leaves the final hidden states here for `sample`.
        self.hidden = torch.zeros(limits.nodes, model.hidden, dtype=dtype, device=device)
        self.token_counts = TokenCounts(model.vocab_size, device, limits.segments)
        self._salts = token_salts(model.vocab_size, device)
        self._samples = StagingBuffer({"rows": (torch.int32, (limits.nodes, OUT_WIDTH))}, device)

    def forward(self, bucket: int) -> None:
        self.write_tables(bucket)
        self.hidden[:bucket].copy_(self.decoder.forward(self.input_buffers, self.pools, bucket))

    def write_tables(self, bucket: int) -> None:
        inputs = self.input_buffers.device
        count = bucket + CATCH_UP
        for pool, tables in enumerate(self.input_buffers.tables):
            tables.cells.scatter_(0, inputs.cells[pool, :count], inputs.cell_slots[pool, :count])

    def logits(self, start: int, stop: int) -> torch.Tensor:
        """The logits of the batch's outputs `start` to `stop`. Call it after `forward`."""
        return self.decoder.logits(self.hidden.index_select(0, self.input_buffers.device.outputs[start:stop]))

    def sample(self, rows: int) -> None:
        inputs = self.input_buffers.device
        table = self.token_counts.table
        masks = self.input_buffers.masks.device.words
        count_tokens(table, inputs)
        for first in range(0, rows, SAMPLE_ROWS):
            logits = self.logits(first, min(first + SAMPLE_ROWS, rows))
            sample_tokens(logits, first, inputs, table, masks, self._salts, self._samples.device.rows)

    def fetch_samples(self, rows: int) -> None:
        self._samples.download(self._samples.host.rows[:rows].nbytes)

    def read_samples(self, sampling: SamplingMetadata) -> StepOutput:
        """Call it after `fetch_samples`, once the device has finished."""
        out = self._samples.host.rows[: len(sampling.row_params)]
        top = min(sampling.top, self.model.vocab_size)
        floats = out.view(np.float32)
        return StepOutput(
            tokens=out[:, OUT_TOKEN].copy(),
            logprobs=floats[:, OUT_LOGPROB].copy() if sampling.scores else None,
            top_tokens=out[:, OUT_TOP_TOKENS : OUT_TOP_TOKENS + top].copy() if top else None,
            top_logprobs=floats[:, OUT_TOP_LOGPROBS : OUT_TOP_LOGPROBS + top].copy() if top else None,
        )
