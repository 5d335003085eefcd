"""What the graphs hold. `forward` and `draw` read only static buffers, and never wait for the device."""

import torch
from torch.nn import functional

from lookup.runners.cuda.attention import attend
from lookup.runners.cuda.buffers import StagingBuffer
from lookup.runners.cuda.feed import DRAW_ROWS, Feed
from lookup.runners.cuda.layers import add_norm, gate, place_heads
from lookup.runners.cuda.tables import CATCH_UP
from lookup.runners.cuda.tiling import Limits
from lookup.runners.cuda.weights import Model
from lookup.runners.families import Architecture, Linear
from lookup.runners.sampler import VARIANT_TOP, Draws, SamplerVariant, Sampling, draw_by_variant


class Step:
    def __init__(self, architecture: Architecture, model: Model, limits: Limits) -> None:
        self.architecture, self.model, device = architecture, model, model.head.device
        self.feed = Feed(architecture, limits, device)
        self.hidden = model.head.new_zeros(limits.nodes, architecture.hidden)  # passes from `forward` to `draw`
        self.kv = model.head.new_empty(0)  # [layer, 2, slot, KV head, head_dim]
        self._frequencies = torch.tensor(architecture.rope.frequencies).to(device)
        self._top = min(VARIANT_TOP, architecture.vocab_size)
        fields = {
            "tokens": (torch.int64, (DRAW_ROWS,)),
            "logprobs": (torch.float32, (DRAW_ROWS,)),
            "top_tokens": (torch.int64, (DRAW_ROWS, self._top)),
            "top_logprobs": (torch.float32, (DRAW_ROWS, self._top)),
        }
        self._draws = StagingBuffer(fields, device)

    def allocate(self, slots: int) -> None:
        """Replace the KV pool. It starts as zeros, so that a slot that was never written holds no NaN."""
        a = self.architecture
        self.kv = self.hidden.new_zeros(a.layers, 2, slots, a.kv_heads, a.head_dim)

    def forward(self, bucket: int) -> None:
        a, inputs = self.architecture, self.feed.device
        self.write_tables(bucket)
        rotations, slots = self.rotations(bucket), inputs.slots[:bucket]
        change = functional.embedding(inputs.tokens[:bucket], self.model.embedding)
        residual = torch.zeros_like(change, dtype=torch.float32)
        for index, layer in enumerate(self.model.layers):
            qkv, kv = _apply(layer.qkv, add_norm(residual, change, layer.norms[0], a.epsilon)), self.kv[index]
            queries = place_heads(a, qkv, layer.qk_norms, rotations if a.rotates[index] else None, slots, kv)
            change = _apply(layer.attention_out, attend(a, self.feed, queries, kv, a.windows[index]))
            gate_up = _apply(layer.gate_up, add_norm(residual, change, layer.norms[1], a.epsilon))
            change = _apply(layer.down, gate(gate_up))
        self.hidden[:bucket].copy_(add_norm(residual, change, self.model.final_norm, a.epsilon))

    def write_tables(self, bucket: int) -> None:
        inputs, count = self.feed.device, bucket + CATCH_UP
        self.feed.tables.cells.scatter_(0, inputs.cells[:count], inputs.cell_slots[:count])

    def rotations(self, bucket: int) -> torch.Tensor:
        """[node, 2, frequency]: cosines and sines."""
        angles = self.feed.device.positions[:bucket, None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], 1).mul_(self.architecture.rope.scale)

    def logits(self, start: int, stop: int) -> torch.Tensor:
        """For these of the batch's outputs, after `forward`."""
        return functional.linear(self.hidden.index_select(0, self.feed.device.outputs[start:stop]), self.model.head)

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


def _apply(linear: Linear, x: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, linear.weight, linear.bias)
