"""Adds attention layers to a program, and holds their keys and values."""

import collections
from dataclasses import dataclass

import numpy as np
import torch

from lookup.models import spec
from lookup.runners.base import ForwardBatch, PoolSize, RunnerOptions
from lookup.runners.cpu import attention, heads, rows
from lookup.runners.cpu.buffers import Buffer, Scratch
from lookup.runners.cpu.builder import Builder, constant
from lookup.runners.cpu.pool import Pool
from lookup.runners.cpu.simd import LANES
from lookup.runners.memory import uses_window_slots

_NO_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class _Store:
    pool: Pool
    sliding: bool  # whether it has window slots
    slots: Buffer


class AttentionLayers:
    def __init__(
        self,
        builder: Builder,
        parents: Buffer,
        model: spec.Model,
        size: PoolSize,
        options: RunnerOptions,
        dtype: torch.dtype,
    ) -> None:
        self._builder, self._parents, self._nodes = builder, parents, parents.rows
        self._positions = builder.space.buffer(self._nodes, dtype=np.int32)
        self._rotations: dict[spec.Rope, Buffer] = {}
        self._plans: dict[tuple[_Store, int, int], attention.AttentionPlan] = {}
        shapes = collections.defaultdict(list)
        for kv in model.find(spec.KeyValues):
            shapes[uses_window_slots(kv, options), kv.heads, kv.head_dim].append(kv)
        self._stores: list[_Store] = []
        for (sliding, _, _), layers in shapes.items():
            pool = Pool(size.window_slots if sliding else size.slots, layers, dtype)
            self._stores.append(_Store(pool, sliding, builder.space.buffer(self._nodes, dtype=np.int64)))

    def feed(self, batch: ForwardBatch) -> None:
        space = self._builder.space
        space.fill(self._positions, batch.positions)
        for rope, buffer in self._rotations.items():
            space.fill(buffer, rope.rotations(batch.positions))
        for store in self._stores:
            space.fill(store.slots, store.pool.row_of_slot[batch.own_slots(store.sliding)])
        for (store, group, window), plan in self._plans.items():
            tables, segments, tasks, sums = attention.plan_tasks(batch, group, window, store.sliding)
            space.fill(plan.tables, store.pool.offset_of_slot[tables])
            space.fill(plan.segments, segments)
            space.set(plan.softmax.rows, plan.kv_heads * tasks)
            space.set(plan.partial.rows, plan.kv_heads * sums)

    def add(self, a: spec.Attention, x: Buffer) -> Buffer:
        """Returns what `a.output` reads."""
        builder, width = self._builder, a.heads * a.kv.head_dim
        store = next(store for store in self._stores if a.kv in store.pool.rows_of)
        linears = [each for each in (a.query, a.key, a.value, a.gate) if each]
        results = dict(zip(linears, builder.linears("heads", x, linears), strict=True))
        queries = self._rotate(builder.norm("queries", results[a.query], a.query_norm, a.heads), a.heads, a)
        if a.growth:
            builder.by_row(
                heads.scale_queries,
                heads.ScaleQueries(queries, self._positions, width, float(a.growth.rate), a.growth.period),
            )
        if a.key:
            self._store_kv(a, store, results[a.key], results[a.value or a.key])

        plan, pool, out = self._plan(a, store), store.pool, builder.buffer("attended", self._nodes, width)
        scratch = Scratch((attention.QUERIES, pool.width)), Scratch((pool.width, LANES))
        attend = attention.Attend(plan, queries, float(a.scale), pool.layout, pool.rows_of[a.kv], *scratch)
        sinks = constant(torch.full((a.heads,), -torch.inf) if a.sinks is None else a.sinks)
        builder.program.add(attention.attend, attend, plan.softmax.rows)
        builder.program.add(
            attention.merge, attention.Merge(plan, out, sinks, Scratch((pool.width,))), plan.softmax.rows
        )
        return builder.pair("attended", rows.gate_each, out, results[a.gate], width) if a.gate else out

    def _store_kv(self, a: spec.Attention, store: _Store, keys: Buffer, values: Buffer) -> None:
        builder, kv, pool = self._builder, a.kv, store.pool
        values = builder.norm("values", values, a.value_norm, kv.heads)
        if values == keys:  # The keys are about to change.
            size = kv.heads * kv.head_dim
            values = builder.add(builder.buffer("values", self._nodes, size), keys, keys, size, (1, 0))
        keys = self._rotate(builder.norm("keys", keys, a.key_norm, kv.heads), kv.heads, a)
        place = pool.layout, pool.rows_of[kv], store.slots
        operation = heads.StoreKV(*place, keys, values, kv.heads, kv.head_dim, Scratch((pool.width,)))
        builder.program.add_by_row(heads.store_kv, operation, self._nodes)
        builder.program.mark_persistent()

    def _rotate(self, x: Buffer, count: int, a: spec.Attention) -> Buffer:
        if a.rope is None:
            return x
        self._rotations[a.rope] = self._builder.exact(a.rope, self._nodes, 2, len(a.rope.frequencies))
        return self._builder.by_row(heads.rotate, heads.Rotate(x, self._rotations[a.rope], count, a.kv.head_dim))

    def _plan(self, a: spec.Attention, store: _Store) -> attention.AttentionPlan:
        group, window, space = a.heads // a.kv.heads, a.kv.window or _NO_WINDOW, self._builder.space
        if (store, group, window) not in self._plans:
            self._plans[store, group, window] = attention.AttentionPlan(
                *(a.kv.heads, group, a.kv.head_dim, window, self._positions, self._parents),
                tables=space.buffer(space.count(), dtype=np.int64),
                segments=space.buffer(space.count(), dtype=attention.SEGMENT),
                partial=space.buffer(space.count(), store.pool.width),
                softmax=space.buffer(space.count(), 2, attention.QUERIES),
            )
        return self._plans[store, group, window]
