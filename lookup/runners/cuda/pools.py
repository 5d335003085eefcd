"""What a model keeps of the past, on the device."""

import dataclasses
import math
from collections.abc import Collection

import torch

from lookup.models.drafters.spec import Drafter
from lookup.models.spec import Convolution, GatedDeltaNet, KeyValues, Mamba2, Model
from lookup.runners.base import KVCacheSpec, PoolSize
from lookup.runners.cuda.kernels.kv_rows import slot_shape
from lookup.runners.cuda.recurrence import Recurrence
from lookup.runners.memory import compute_kv_cache_spec, drafter_slot_bytes, hidden_state_width


class Pools:
    """All start as zeros, so that what was never written holds no NaN.

    A drafter's own keys and values, and its hidden states, have `scratch` more slots than the target's.
    """

    def __init__(
        self,
        model: Model,
        windowed: Collection[KeyValues],
        recurrence: Recurrence | None,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        device: torch.device,
        drafter: Drafter | None = None,
        scratch: int = 0,
    ) -> None:
        self._model, self._windowed, self._recurrence = model, windowed, recurrence
        self._dtype, self._kv_dtype, self._device = dtype, kv_dtype, device
        self._drafter = drafter
        self._scratch = scratch
        self._width = hidden_state_width(drafter, model) if drafter else 0
        self.kv: dict[KeyValues, torch.Tensor] = {}  # [2, slot, ...], as `kv_rows` lays them out
        self.inputs: dict[Convolution, torch.Tensor] = {}  # [row, channel], as `Recurrence` lays them out
        self.states: dict[GatedDeltaNet | Mamba2, torch.Tensor] = {}  # fp32 [state, head, row, column]
        # fp32 [record, head, 2]: a rate and a decay. Mamba-2 has only a step size, and so [record, head].
        self.gates: dict[GatedDeltaNet | Mamba2, torch.Tensor] = {}
        self.hidden_states = torch.zeros(0, self._width, dtype=dtype, device=device)  # [slot, width], for a head
        self.kv_cache_spec = self._kv_cache_spec()
        self.size = PoolSize(self.kv_cache_spec, 0)

    def allocate(self, slots: int, window_slots: int, states: int) -> None:
        """Replace the pools, and drop the old ones first."""

        def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=self._device)

        self.kv, self.inputs, self.states, self.gates = {}, {}, {}, {}
        self.hidden_states = zeros(self._dtype, 0, self._width)
        self.size = PoolSize(self.kv_cache_spec, slots, window_slots, states)
        for kv in self._model.find(KeyValues):
            count = window_slots if kv in self._windowed else slots
            self.kv[kv] = zeros(self._kv_dtype, 2, count, *slot_shape(kv, self._kv_dtype))
        if self._drafter:
            self.hidden_states = zeros(self._dtype, slots + self._scratch, self._width)
            for kv in self._drafter.model.find(KeyValues):
                if kv not in self.kv:  # An assistant's are the target's.
                    self.kv[kv] = zeros(self._kv_dtype, 2, slots + self._scratch, *slot_shape(kv, self._kv_dtype))
        if recurrence := self._recurrence:
            for c in self._model.find(Convolution):
                self.inputs[c] = zeros(self._dtype, recurrence.pool_rows(states), len(c.weight))
            for d in self._model.find(GatedDeltaNet):
                self.states[d] = zeros(torch.float32, states, d.value_heads, d.key_dim, d.value_dim)
                self.gates[d] = zeros(torch.float32, 2 * recurrence.records, d.value_heads, 2)
            for m in self._model.find(Mamba2):
                self.states[m] = zeros(torch.float32, states, m.heads, m.state_dim, m.head_dim)
                self.gates[m] = zeros(torch.float32, 2 * recurrence.records, m.heads)

    def tensors(self) -> list[torch.Tensor]:
        tensors = [*self.kv.values(), *self.inputs.values(), *self.states.values(), *self.gates.values()]
        return [*tensors, self.hidden_states] if self._width else tensors

    def _slot_bytes(self, kv: KeyValues) -> int:
        return 2 * math.prod(slot_shape(kv, self._kv_dtype)) * self._kv_dtype.itemsize

    def _kv_cache_spec(self) -> KVCacheSpec:
        model = self._model
        ring_rows = self._recurrence.width - 1 if self._recurrence else 0
        convolution_bytes = sum(ring_rows * len(c.weight) * self._dtype.itemsize for c in model.find(Convolution))
        cells = sum(d.value_heads * d.key_dim * d.value_dim for d in model.find(GatedDeltaNet))
        cells += sum(m.heads * m.state_dim * m.head_dim for m in model.find(Mamba2))
        state_bytes = convolution_bytes + cells * torch.float32.itemsize
        spec = compute_kv_cache_spec(
            model, windowed=self._windowed, slot_bytes=self._slot_bytes, state_bytes=state_bytes
        )
        if not self._drafter:
            return spec
        added = drafter_slot_bytes(self._drafter, model, self._slot_bytes, self._width * self._dtype.itemsize)
        return dataclasses.replace(spec, slot_bytes=spec.slot_bytes + added)
