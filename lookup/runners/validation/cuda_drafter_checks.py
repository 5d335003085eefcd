"""The self-check of a trained drafter's kernels and graphs.

Weights that give NaN are let through, because a drafter's guesses never change an answer.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

from lookup.models import spec
from lookup.runners.cuda.backend import Backend, Launch
from lookup.runners.cuda.drafter import CudaDrafter
from lookup.runners.cuda.drafter_step import DrafterStep
from lookup.runners.cuda.graphs import Graphs
from lookup.runners.cuda.kernels.heads import place_keys
from lookup.runners.cuda.kernels.kv_rows import as_floats, fill_with_noise
from lookup.runners.cuda.kernels.rows import normalize, store_rows
from lookup.runners.cuda.step import SAMPLE_ROWS
from lookup.runners.drafter import TOP, Ranking
from lookup.runners.validation import cuda_self_check, reference
from lookup.runners.validation.cuda_kernel_checks import (
    TOLERANCES,
    KernelChecks,
    SelfCheckError,
    attention_form,
    distinct,
    require_close,
    where_finite,
)
from lookup.runners.validation.cuda_rank_checks import together
from lookup.runners.validation.cuda_self_check import CONTEXT, WHOLE_MODEL, WINDOW

_LOGPROB_TOLERANCE = 0.01


def check_kernels(step: DrafterStep) -> None:
    cuda_self_check.check_kernels(step, DrafterKernelChecks(step, WINDOW))


class DrafterKernelChecks(KernelChecks):
    """Its layers as a target's, and then what only a drafter launches."""

    _step: DrafterStep

    def _check_parts(self) -> None:
        super()._check_parts()
        step = self._step
        taps = step.drafter.taps
        fusion = step.drafter.fusion
        norms = [fusion.embedding_norm, fusion.hidden_norm] if fusion else []
        if taps:
            norms.append(taps.input_norm)
            self._store(taps.output_norm, self._dtype)
            if fusion and fusion.feedback:
                self._store(None, self._dtype)
            else:
                self._store(step.model.norm if not fusion or fusion.norms_feedback else None, torch.float32)
        for norm in filter(None, norms):
            x = self._noise(self._bucket, len(norm.weight))
            self._expect("norm", normalize(x, norm, self._dtype), reference.rms_norm(x, norm))
        if step.markov:
            self._embedding(step.markov.table)
        if step.drafter.block:
            for a in distinct(step.model.find(spec.Attention), attention_form):
                self._context_keys(a)

    def _store(self, norm: spec.Norm | None, dtype: torch.dtype) -> None:
        store = self._step.pools.hidden_states.zero_()
        x = self._noise(self._bucket, store.shape[1]).to(dtype)
        store_rows(x, norm, store, self._step.input_buffers.device.slots[0])
        self._expect("hidden state", store[self._batch.slots], reference.rms_norm(x, norm))
        store[self._batch.slots] = 0
        if store.any():
            raise SelfCheckError("The hidden state kernel writes to slots that are not its nodes'.")

    def _context_keys(self, a: spec.Attention) -> None:
        inputs = self._step.input_buffers.device
        kv = self._step.pools.kv[a.kv].zero_()
        sizes = [linear.matrix.rows for linear in (a.query, a.key, a.value) if linear]
        projected = self._noise(self._bucket, sum(sizes)).split(sizes, 1)
        rotations = self._step.decoder.rotations(inputs.rope_positions[: self._bucket])[a.rope] if a.rope else None
        place_keys(a, projected[1:], rotations, inputs.slots[0], kv)
        expected = reference.heads(a, self._batch, projected)[1:]
        self._expect_stored("context's RoPE", a.kv, kv[:, self._batch.slots], expected)

    def _expect(self, kernel: str, actual: torch.Tensor, expected: torch.Tensor, times: int = 1) -> None:
        nodes = len(self._batch.tokens)
        super()._expect(f"drafter's {kernel}", *where_finite(actual[:nodes], expected[:nodes]), times)


def check_graphs(step: DrafterStep, graphs: Graphs, backend: Backend) -> None:
    """Compare each graph's replay, in the pool's last slots, with an eager pass in its first."""
    limits = step.input_buffers.limits
    last = step.pools.size.slots

    def eagerly(work: Callable[[int], None]) -> dict[int, Launch]:
        return {bucket: functools.partial(work, bucket) for bucket in limits.buckets}

    uncaptured = Graphs(eagerly(step.forward), eagerly(step.sample), eagerly(step.project_context))
    replaying = CudaDrafter(step.drafter, step, graphs, backend, first_scratch=last)
    eager = CudaDrafter(step.drafter, step, uncaptured, backend, first_scratch=last)
    tolerance = WHOLE_MODEL * TOLERANCES[step.hidden.dtype]
    generator = torch.Generator(step.hidden.device).manual_seed(0)
    pools = {kv: step.pools.kv[kv] for kv in step.model.find(spec.KeyValues)}
    step.pools.hidden_states[:CONTEXT].normal_(generator=generator)
    for kv, pool in pools.items():
        fill_with_noise(kv, pool[:, :CONTEXT], 1, generator)
    for bucket in limits.buckets[: backend.graphs_checked]:
        nodes = max(1, bucket - 1)  # so that there is padding
        replayed = _pass(replaying, nodes, first_slot=last)
        expected = _pass(eager, nodes, first_slot=CONTEXT)
        what = f"The drafter's graph for {bucket} tokens"
        with together(step.decoder.ranks):
            for pair in zip(replayed, expected, strict=True):
                require_close(what, "the eager pass", *where_finite(*pair), tolerance)
    for pool in (step.pools.hidden_states, *pools.values()):
        pool.zero_()


def _pass(runner: CudaDrafter, nodes: int, first_slot: int) -> list[torch.Tensor]:
    """What a pass of prompts leaves for each node, when it writes to the slots from `first_slot` on."""
    step = runner.step
    store = step.pools.hidden_states
    batch = cuda_self_check.prompts(step, nodes)
    slots = np.arange(first_slot, first_slot + nodes, dtype=np.int32)
    read = np.arange(nodes, dtype=np.int32) % CONTEXT
    batch = dataclasses.replace(
        batch,
        slots=read if step.reads_target_kv else slots,
        rope_positions=batch.positions + 1,
        hidden_slots=read,
        output_slots=slots,
    )
    results = []
    step.hidden.zero_()
    if step.drafter.block:
        store[slots] = store[read]
        runner.project_context(slots, batch.positions)
        for kv in step.model.find(spec.KeyValues):
            results.append(as_floats(kv, step.pools.kv[kv][:, slots]).transpose(0, 1))
        runner.run_block(batch)
        ranking = runner.rank_block(slots, batch.tokens)
    else:
        ranking = runner.run(batch)
    with together(step.decoder.ranks):
        _check_ranking(step, ranking)
    for segment in batch.segments:
        runner.release(segment.key)
    results.append(step.hidden[:nodes].clone())
    return [*results, store[slots]] if store.numel() else results


def _check_ranking(step: DrafterStep, ranking: Ranking) -> None:
    """Its first rows against torch. Tokens are compared by their logprobs, since near-ties may come in any order."""
    bucket = step.input_buffers.limits.bucket(len(ranking.tokens))
    rows = min(len(ranking.tokens), SAMPLE_ROWS)
    logprobs = step.ranked_logits(0, min(bucket, SAMPLE_ROWS))[:rows].log_softmax(1)
    places = ranking.tokens[:rows]
    if (token_ids := step.drafter.token_ids) is not None:
        order = np.argsort(token_ids)
        places = order[np.searchsorted(token_ids, places, sorter=order)]
    places = np.minimum(places, logprobs.shape[1] - 1)
    reported = torch.tensor(ranking.logprobs[:rows], device=logprobs.device)
    for expected in (
        logprobs.topk(TOP).values,
        logprobs.gather(1, torch.tensor(places, device=logprobs.device).long()),
    ):
        if not torch.allclose(*where_finite(reported, expected), atol=_LOGPROB_TOLERANCE):
            raise SelfCheckError(f"The drafter's ranking of {bucket} rows differs from the torch reference.")
