"""What the graphs hold. `forward` and `draw` read only static buffers, and never wait for the device."""

import numpy as np
import torch

from lookup.limits import MAX_TOP
from lookup.models.spec import KeyValues, Model
from lookup.progress import Progress
from lookup.runners.base import RunnerOptions
from lookup.runners.cuda.buffers import StagingBuffer
from lookup.runners.cuda.decoder import Decoder
from lookup.runners.cuda.input_buffers import InputBuffers
from lookup.runners.cuda.kernels.sampling import count_tokens, draw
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
        self.feed = InputBuffers(model, windowed, limits, device)
        self.pools = Pools(model, windowed, self.feed.recurrence, dtype, options.kv_dtype or dtype, device)
        self.hidden = torch.zeros(limits.nodes, model.hidden, dtype=dtype, device=device)  # from `forward` to `draw`
        self.token_counts = TokenCounts(model.vocab_size, device, limits.segments)
        self._salts = token_salts(model.vocab_size, device)
        self._draws = StagingBuffer({"rows": (torch.int32, (limits.nodes, 2 + 2 * MAX_TOP))}, device)

    def forward(self, bucket: int) -> None:
        self.write_tables(bucket)
        self.hidden[:bucket].copy_(self.decoder.forward(self.feed, self.pools, bucket))

    def write_tables(self, bucket: int) -> None:
        inputs, count = self.feed.device, bucket + CATCH_UP
        for pool, tables in enumerate(self.feed.tables):
            tables.cells.scatter_(0, inputs.cells[pool, :count], inputs.cell_slots[pool, :count])

    def logits(self, start: int, stop: int) -> torch.Tensor:
        """For these of the batch's outputs, after `forward`."""
        return self.decoder.logits(self.hidden.index_select(0, self.feed.device.outputs[start:stop]))

    def draw(self, rows: int) -> None:
        inputs, table, masks = self.feed.device, self.token_counts.table, self.feed.masks.device.words
        count_tokens(table, inputs)
        for first in range(0, rows, SAMPLE_ROWS):
            logits = self.logits(first, min(first + SAMPLE_ROWS, rows))
            draw(logits, first, inputs, table, masks, self._salts, self._draws.device.rows)

    def fetch_samples(self, rows: int) -> None:
        self._draws.download(self._draws.host.rows[:rows].nbytes)

    def read_samples(self, sampling: SamplingMetadata) -> StepOutput:
        """Once the device has fetched them."""
        out, top = self._draws.host.rows[: len(sampling.row_params)], min(sampling.top, self.model.vocab_size)
        return StepOutput(
            out[:, 0].copy(),
            out.view(np.float32)[:, 1].copy() if sampling.scores else None,
            out[:, 2 : 2 + top].copy() if top else None,
            out.view(np.float32)[:, 2 + MAX_TOP : 2 + MAX_TOP + top].copy() if top else None,
        )
