"""Adds recurrent layers to a program, and holds their states."""

import numpy as np
import torch
from torch.nn import functional

from lookup.limits import MAX_DRAFT_NODES
from lookup.models import spec
from lookup.runners.base import ForwardBatch
from lookup.runners.cpu import mamba, recurrent, rows
from lookup.runners.cpu.buffers import Buffer, Scratch, discard, padded, zeros
from lookup.runners.cpu.builder import Builder, constant
from lookup.runners.cpu.simd import LANES
from lookup.runners.cpu.tiles import PANEL

_Stateful = spec.Convolution | spec.GatedDeltaNet | spec.Mamba2
_TREE_NODES = MAX_DRAFT_NODES + 1  # with the root


def state_bytes(model: spec.Model) -> int:
    parts: list[_Stateful] = [*model.find(spec.Convolution), *model.find(spec.GatedDeltaNet), *model.find(spec.Mamba2)]
    return 4 * sum(map(_state_floats, parts))


def _state_floats(part: _Stateful) -> int:
    if isinstance(part, spec.GatedDeltaNet):
        return part.value_heads * part.key_dim * padded(part.value_dim, PANEL)
    if isinstance(part, spec.Mamba2):
        return part.heads * part.state_dim * padded(part.head_dim, PANEL)
    channels, width = part.weight.shape
    return padded(channels, LANES) * (width - 1)


class RecurrentLayers:
    """Each method that adds a layer returns the input of its output projection."""

    def __init__(self, builder: Builder, parents: Buffer, states: int) -> None:
        self._builder = builder
        self._states = states
        self._arrays: list[np.ndarray] = []  # [state, float], for each part
        space = builder.space
        segments = space.buffer(space.count(), dtype=recurrent.MOVE)
        accepted = space.buffer(space.count(), dtype=np.int64)
        self._moves = recurrent.Moves(segments, parents, accepted, turn=space.count())
        self._drafts = space.buffer(space.count(), dtype=np.int64)
        self._earlier_drafts: list[int] = []
        self._turn = 0

    def discard(self, free_states: np.ndarray) -> None:
        for array in self._arrays:
            discard(array, free_states)

    def set_inputs(self, batch: ForwardBatch) -> None:
        if not self._states:
            return
        space = self._builder.space
        self._turn = 1 - self._turn
        segments, accepted, self._earlier_drafts = recurrent.plan_moves(batch, self._earlier_drafts)
        space.fill(self._moves.segments, segments)
        space.fill(self._moves.accepted, accepted)
        space.fill(self._drafts, self._earlier_drafts)
        space.set(self._moves.turn, self._turn)

    def add_short_convolution(self, part: spec.ShortConvolution, x: Buffer) -> Buffer:
        builder = self._builder
        size = len(part.convolution.weight)
        b, c, inner = map(builder.linear("mixer", x, part.input).from_column, (0, size, 2 * size))
        mixed = self._convolve(part.convolution, builder.pair("gated", rows.multiply, b, inner, size), size, silu=False)
        return builder.pair("gated", rows.multiply, c, mixed, size)

    def add_gated_delta_net(self, d: spec.GatedDeltaNet, x: Buffer) -> Buffer:
        builder = self._builder
        heads = recurrent.Heads(d.key_heads, d.value_heads, d.key_dim, d.value_dim)
        qkv, gate, rates, decays = builder.linears("mixer", x, [d.qkv, d.gate, d.rate, d.decay])
        width = d.qkv.matrix.rows + 3 * d.value_heads
        apart = padded(d.value_dim, PANEL)
        mixed = self._convolve(d.convolution, qkv, width, silu=True)
        prepare = recurrent.Prepare(
            x=mixed,
            heads=heads,
            rates=rates,
            decays=decays,
            decay_scale=constant(d.decay_scale),
            decay_bias=constant(d.decay_bias),
        )
        builder.by_row(recurrent.prepare, prepare)
        out = builder.buffer("read", x.rows, d.value_heads * apart)
        operation = recurrent.Delta(
            out=out,
            x=mixed,
            kept=self._keep(mixed, width),
            moves=self._moves,
            states=self._new_states(d),
            heads=heads,
            copies=Scratch((_TREE_NODES, d.key_dim * PANEL)),
            tree=Scratch((2, _TREE_NODES), np.int64),
        )
        builder.program.add(recurrent.delta, operation, self._moves.segments.rows, d.value_heads * apart // PANEL)
        builder.program.mark_persistent()
        normed = builder.norm("normed heads", out, d.norm, d.value_heads, apart)
        return builder.activate(gate, normed, d.value_heads * d.value_dim, spec.SILU)

    def add_mamba2(self, part: spec.Mamba2, x: Buffer) -> Buffer:
        builder = self._builder
        heads = mamba.Heads(part.heads, part.head_dim, part.groups, part.state_dim)
        inputs, gate, steps = builder.linears("mixer", x, [part.input, part.gate, part.step])
        width = part.input.matrix.rows + mamba.FACTORS * part.heads
        mixed = self._convolve(part.convolution, inputs, width, silu=True)
        least_step, largest_step = part.step_limits
        discretize = mamba.Discretize(
            x=mixed,
            heads=heads,
            steps=steps,
            step_bias=constant(part.step_bias),
            least_step=float(least_step),
            largest_step=float(largest_step),
            decay_scale=constant(part.decay_scale),
            skip=constant(part.skip),
        )
        builder.by_row(mamba.discretize, discretize)
        columns = part.heads * padded(part.head_dim, PANEL)
        scan = mamba.Scan(
            out=builder.buffer("read", x.rows, columns),
            x=mixed,
            kept=self._keep(mixed, width),
            moves=self._moves,
            states=self._new_states(part),
            heads=heads,
            copies=Scratch((_TREE_NODES, part.state_dim * PANEL)),
            tree=Scratch((2, _TREE_NODES), np.int64),
        )
        builder.program.add(mamba.scan, scan, self._moves.segments.rows, columns // PANEL)
        builder.program.mark_persistent()
        return self._gated_norm(part, heads, scan.out, gate)

    def _gated_norm(self, part: spec.Mamba2, heads: mamba.Heads, x: Buffer, gate: Buffer) -> Buffer:
        builder = self._builder
        channels = part.heads * part.head_dim
        size = min(part.norm_width, channels)
        gated = builder.buffer("gated", x.rows, channels + LANES)
        squares = builder.exact("squares", x.rows, channels // size)
        builder.by_row(mamba.gate, mamba.Gate(out=gated, squares=squares, x=x, gate=gate, heads=heads, size=size))
        if size < part.norm_width:
            builder.all_reduce(squares)
        normalize = mamba.Normalize(
            out=builder.buffer("normed heads", x.rows, channels),
            x=gated,
            squares=squares,
            weight=constant(part.norm.weight.reshape(-1, size)),
            epsilon=float(part.norm.epsilon),
            norm_width=part.norm_width,
        )
        return builder.by_row(mamba.normalize, normalize)

    def _convolve(self, convolution: spec.Convolution, x: Buffer, out_width: int, silu: bool) -> Buffer:
        builder = self._builder
        channels, width = convolution.weight.shape
        bias = torch.zeros(channels) if convolution.bias is None else convolution.bias
        padding = (0, -channels % LANES)
        out = builder.buffer("convolved", x.rows, out_width)
        operation = recurrent.Convolve(
            out=out,
            x=x,
            kept=self._keep(x, channels),
            moves=self._moves,
            states=self._new_states(convolution),
            weight=constant(functional.pad(convolution.weight.T.flip(0), padding)),
            bias=constant(functional.pad(bias, padding)),
            applies_silu=silu,
            history=Scratch((width - 1, recurrent.CHANNELS)),
        )
        builder.program.add(
            recurrent.convolve, operation, self._moves.segments.rows, -(-channels // recurrent.CHANNELS)
        )
        builder.program.mark_persistent()
        return out

    def _keep(self, x: Buffer, size: int) -> Buffer:
        kept = self._builder.space.buffer(self._drafts.rows, 2, padded(size, LANES), persistent=True)
        return self._builder.by_row(recurrent.keep, recurrent.Keep(kept, x, self._drafts, self._moves.turn))

    def _new_states(self, part: _Stateful) -> np.ndarray:
        self._arrays.append(zeros((self._states, _state_floats(part))))
        return self._arrays[-1]
