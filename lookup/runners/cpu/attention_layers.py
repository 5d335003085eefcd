"""Adds attention layers to a program, and holds their keys and values."""

import collections
from dataclasses import dataclass

import numpy as np
import torch

from lookup.models import spec
from lookup.runners.base import ForwardBatch, FreeMasks, PoolSize, RunnerOptions
from lookup.runners.cpu import attention, heads, rows
from lookup.runners.cpu.buffers import Buffer, Scratch
from lookup.runners.cpu.builder import Builder, constant
from lookup.runners.cpu.pool import KVPool
from lookup.runners.cpu.simd import LANES
from lookup.runners.memory import uses_window_slots

_NO_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class _Store:
    pool: KVPool
    sliding: bool  # whether it has window slots
    slots: Buffer  # [node]: the step's slot mapping, as rows of the pool


class AttentionLayers:
    """`target` is given for a drafter. It may read the target's keys and values, and its own use no window slots."""

    def __init__(
        self,
        builder: Builder,
        parents: Buffer,
        model: spec.Model,
        size: PoolSize,
        options: RunnerOptions,
        dtype: torch.dtype,
        target: "AttentionLayers | None" = None,
    ) -> None:
        self._builder = builder
        self._parents = parents
        self._nodes = parents.rows
        self._positions = builder.space.buffer(self._nodes, dtype=np.int32)
        self._takes_images = model.image_levels > 0
        self._ahead: dict[bool, Buffer] = {}  # by whether a layer sees whole images. The other buffer stays zero.
        self._rotations: dict[spec.Rope, Buffer] = {}
        self._plans: dict[tuple[_Store, int, int, bool, bool], attention.AttentionPlan] = {}
        self._projected: set[spec.Attention] = set()  # the layers of `add_projection`
        self._borrowed: list[_Store] = target._stores if target else []
        shapes = collections.defaultdict(list)
        for kv in model.find(spec.KeyValues):
            if not any(kv in store.pool.rows_of for store in self._borrowed):
                shapes[not target and uses_window_slots(kv, options), kv.heads, kv.head_dim].append(kv)
        self._stores: list[_Store] = []
        for (sliding, _, _), layers in shapes.items():
            pool = KVPool(size.window_slots if sliding else size.slots, layers, dtype)
            self._stores.append(_Store(pool, sliding, builder.space.buffer(self._nodes, dtype=np.int64)))

    @property
    def pools(self) -> list[KVPool]:
        return [store.pool for store in self._stores]

    def discard(self, free: FreeMasks) -> None:
        for store in self._stores:
            store.pool.discard(free.window_slots if store.sliding else free.slots)

    def set_inputs(self, batch: ForwardBatch) -> None:
        space = self._builder.space
        space.fill(self._positions, batch.positions)
        self._set_rotations(batch.positions if batch.rope_positions is None else batch.rope_positions)
        for store in self._stores:
            space.fill(store.slots, store.pool.row_of_slot[batch.own_slots(store.sliding)])
        if rest_of_image := self._ahead.get(True):
            ahead = np.zeros(len(batch.positions), np.int32)
            if batch.images:
                ahead[batch.images.nodes] = batch.images.last_nodes - batch.images.nodes
            space.fill(rest_of_image, ahead)
        for (store, group, window, *_), plan in self._plans.items():
            tasks = attention.plan_tasks(batch, group, window, store.sliding)
            space.fill(plan.tables, store.pool.offset_of_slot[tasks.tables])
            space.fill(plan.segments, tasks.segments)
            space.set(plan.softmax.rows, plan.kv_heads * tasks.tasks)
            space.set(plan.partial.rows, plan.kv_heads * tasks.sums)

    def set_projection_inputs(self, slots: np.ndarray, positions: np.ndarray) -> None:
        """For a run of only what `add_projection` added."""
        self._set_rotations(positions)
        for store in self._stores:
            self._builder.space.fill(store.slots, store.pool.row_of_slot[slots])

    def add_projection(self, a: spec.Attention, x: Buffer) -> None:
        """Write a layer's keys and values from x, and attend to nothing. A later `add` shares the packed weights."""
        self._projected.add(a)
        results = self._builder.linears("keys and values", x, [each for each in (a.key, a.value) if each])
        self._store_kv(a, self._store_of(a), keys=results[0], values=results[-1])

    def add(self, a: spec.Attention, x: Buffer) -> Buffer:
        """Returns the input of the output projection, `a.output`."""
        builder = self._builder
        width = a.heads * a.kv.head_dim
        store = self._store_of(a)
        projected = a in self._projected
        wanted = (a.query, a.gate) if projected else (a.query, a.key, a.value, a.gate)
        linears = [each for each in wanted if each]
        results = dict(zip(linears, builder.linears("heads", x, linears), strict=True))
        queries = self._rotate(builder.norm("queries", results[a.query], a.query_norm, a.heads), a.heads, a)
        if a.growth:
            builder.by_row(
                heads.scale_queries,
                heads.ScaleQueries(queries, self._positions, width, float(a.growth.rate), a.growth.period),
            )
        if projected:
            self.add_projection(a, x)
        elif a.key:
            self._store_kv(a, store, results[a.key], results[a.value or a.key])

        plan = self._plan(a, store)
        pool = store.pool
        out = builder.buffer("attended", self._nodes, width)
        attend = attention.Attend(
            plan=plan,
            queries=queries,
            scale=float(a.scale) * attention.LOG2_E,
            layout=pool.layout,
            kv=pool.rows_of[a.kv],
            scaled=Scratch((attention.QUERIES, pool.width)),
            converted=Scratch((pool.width, LANES)),
        )
        sinks = constant(torch.full((a.heads,), -torch.inf) if a.sinks is None else a.sinks.float() * attention.LOG2_E)
        builder.program.add(attention.attend, attend, plan.softmax.rows)
        builder.program.add(
            attention.merge, attention.Merge(plan, out, sinks, Scratch((pool.width,))), plan.softmax.rows
        )
        if a.gate and a.gate.matrix.rows == a.heads:
            return builder.by_row(rows.gate_heads, rows.GateHeads(out, results[a.gate], a.heads, a.kv.head_dim))
        return builder.pair("attended", rows.gate_each, out, results[a.gate], width) if a.gate else out

    def _set_rotations(self, positions: np.ndarray) -> None:
        for rope, buffer in self._rotations.items():
            self._builder.space.fill(buffer, rope.rotations(positions))

    def _store_of(self, a: spec.Attention) -> _Store:
        return next(store for store in self._stores + self._borrowed if a.kv in store.pool.rows_of)

    def _store_kv(self, a: spec.Attention, store: _Store, keys: Buffer, values: Buffer) -> None:
        builder = self._builder
        kv = a.kv
        pool = store.pool
        values = builder.norm("values", values, a.value_norm, kv.heads)
        if values == keys:  # Copy them, because the keys are about to be rotated in place.
            size = kv.heads * kv.head_dim
            values = builder.add(builder.buffer("values", self._nodes, size), keys, keys, size, scales=(1, 0))
        keys = self._rotate(builder.norm("keys", keys, a.key_norm, kv.heads), kv.heads, a)
        operation = heads.StoreKV(
            layout=pool.layout,
            kv=pool.rows_of[kv],
            slots=store.slots,
            keys=keys,
            values=values,
            heads=kv.heads,
            head_dim=kv.head_dim,
            head=Scratch((pool.width,)),
        )
        builder.program.add_by_row(heads.store_kv, operation, self._nodes)
        builder.program.mark_persistent()

    def _rotate(self, x: Buffer, count: int, a: spec.Attention) -> Buffer:
        if a.rope is None:
            return x
        self._rotations[a.rope] = self._builder.exact(a.rope, self._nodes, 2, len(a.rope.frequencies))
        return self._builder.by_row(heads.rotate, heads.Rotate(x, self._rotations[a.rope], count, a.kv.head_dim))

    def _plan(self, a: spec.Attention, store: _Store) -> attention.AttentionPlan:
        group = a.heads // a.kv.heads
        window = a.window or _NO_WINDOW
        space = self._builder.space
        whole_images = a.sees_whole_images and self._takes_images
        if whole_images not in self._ahead:
            self._ahead[whole_images] = space.buffer(self._nodes, dtype=np.int32)
        key = (store, group, window, a.causal, whole_images)
        if key not in self._plans:
            self._plans[key] = attention.AttentionPlan(
                kv_heads=a.kv.heads,
                group=group,
                head_dim=a.kv.head_dim,
                window=window,
                causal=a.causal,
                positions=self._positions,
                parents=self._parents,
                ahead=self._ahead[whole_images],
                tables=space.buffer(space.count(), dtype=np.int64),
                segments=space.buffer(space.count(), dtype=attention.SEGMENT),
                partial=space.buffer(space.count(), store.pool.width),
                softmax=space.buffer(space.count(), 2, attention.QUERIES),
            )
        return self._plans[key]
