"""What the graphs hold. `forward` and `draw` read only static buffers, and never wait for the device."""

import torch

from lookup.models.spec import KeyValues, Model
from lookup.progress import Progress
from lookup.runners.base import RunnerOptions
from lookup.runners.cuda.buffers import Fields, StagingBuffer
from lookup.runners.cuda.decoder import Decoder
from lookup.runners.cuda.feed import DRAW_ROWS, Feed
from lookup.runners.cuda.pools import Pools
from lookup.runners.cuda.tables import CATCH_UP
from lookup.runners.cuda.tiling import Limits
from lookup.runners.cuda.weights import Loader, with_tensors_on
from lookup.runners.memory import uses_window_slots
from lookup.runners.sampler import VARIANT_TOP, Draws, SamplerVariant, Sampling, draw_by_variant


class Step:
    def __init__(
        self, model: Model, options: RunnerOptions, dtype: torch.dtype, limits: Limits, progress: Progress
    ) -> None:
        device = options.device
        model = self.model = with_tensors_on(model, device)
        windowed = {kv for kv in model.find(KeyValues) if uses_window_slots(kv, options)}
        self.decoder = Decoder(model, Loader(dtype, device), progress)
        self.feed = Feed(model, windowed, limits, device)
        self.pools = Pools(model, windowed, self.feed.recurrence, dtype, options.kv_dtype or dtype, device)
        self.hidden = torch.zeros(limits.nodes, model.hidden, dtype=dtype, device=device)  # from `forward` to `draw`
        top = min(VARIANT_TOP, model.vocab_size)
        fields: Fields = {
            "tokens": (torch.int64, (DRAW_ROWS,)),
            "logprobs": (torch.float32, (DRAW_ROWS,)),
            "top_tokens": (torch.int64, (DRAW_ROWS, top)),
            "top_logprobs": (torch.float32, (DRAW_ROWS, top)),
        }
        self._draws = StagingBuffer(fields, device)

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

    def draw(self, rows: int, variant: SamplerVariant) -> None:
        inputs, out = self.feed.device, self._draws.device
        rules = (inputs.temperature, inputs.top_k, inputs.top_p, inputs.min_p, inputs.keys, inputs.scored)
        results = draw_by_variant(self.logits(0, rows), variant, *(rule[:rows] for rule in rules))
        for target, result in zip((out.tokens, out.logprobs, out.top_tokens, out.top_logprobs), results, strict=False):
            target[:rows].copy_(result)

    def read_draws(self, sampling: Sampling) -> Draws:
        """What `draw` left. This is a step's one wait for the device."""
        self._draws.download()
        out, rows, top = self._draws.host, len(sampling.temperature), sampling.top
        return Draws(
            out.tokens[:rows].copy(),
            None if sampling.scored is None else out.logprobs[:rows].copy(),
            out.top_tokens[:rows, :top].copy() if top else None,
            out.top_logprobs[:rows, :top].copy() if top else None,
        )
