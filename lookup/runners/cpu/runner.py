"""Feeds batches to the compiled step."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from lookup.models.checkpoint import Checkpoint
from lookup.progress import Progress
from lookup.runners.base import Batch, Footprint, Runner, RunnerOptions
from lookup.runners.cpu.attention import MOST_KEYS, QUERIES, plan_tasks
from lookup.runners.cpu.layout import Activations, Nodes, Scratch
from lookup.runners.cpu.matmul import BLOCK
from lookup.runners.cpu.pool import Pool
from lookup.runners.cpu.ranking import rank
from lookup.runners.cpu.simd import LANES, READS_FP16
from lookup.runners.cpu.step import forward, phase_count
from lookup.runners.cpu.team import new_board
from lookup.runners.cpu.tiles import PANEL, TILE_ROWS
from lookup.runners.cpu.weights import aligned_zeros, embed, load_model, padded
from lookup.runners.families import Architecture
from lookup.runners.memory import require_room, size_pool
from lookup.runners.sampler import Draws, Sampling, sample


class CpuRunner(Runner):
    name = "cpu"

    def __init__(
        self, checkpoint: Checkpoint, architecture: Architecture, options: RunnerOptions, progress: Progress
    ) -> None:
        a = self._architecture = architecture
        self.device, self.dtype = options.device, options.dtype or checkpoint.dtype
        if self.dtype == torch.float16 and not READS_FP16:
            self.dtype = torch.float32
        self.vocab_size = a.vocab_size
        require_room(checkpoint, self.dtype, self.device)
        torch.set_num_threads(options.threads)
        self._model, self._embedding = load_model(checkpoint, a, self.dtype, progress)

        head_dim = padded(a.head_dim, PANEL)
        slot_bytes = a.layers * 2 * a.kv_heads * head_dim * 4
        self.pool_size = size_pool(Footprint(slot_bytes), options)
        self._pool = Pool(self.capacity, a.layers, a.kv_heads, head_dim)
        self._scratch = [
            Scratch(
                tile=aligned_zeros((TILE_ROWS, BLOCK)),
                queries=aligned_zeros((QUERIES, head_dim)),
                scores=aligned_zeros((QUERIES, MOST_KEYS)),
                lanes=aligned_zeros((LANES,)),
            )
            for _ in range(options.threads)
        ]
        qkv, gated = self._model.qkv.bias.shape[1], self._model.gate_up.bias.shape[1] // 2
        widths = padded(a.hidden), padded(a.hidden), qkv, a.heads * a.head_dim, gated
        self._buffers = [aligned_zeros((1, width)) for width in widths]  # the first fields of `Activations`
        self._helpers = ThreadPoolExecutor(max(1, options.threads - 1), "lookup-cpu")

    def bind_thread(self) -> None:
        # torch only samples here. Its workers would go on spinning after that, on the cores of the next step.
        torch.set_num_threads(1)

    def run(self, batch: Batch, sampling: Sampling) -> Draws:
        """A step leaves the caches cold, and torch's operations are then slow. So the commonest steps use none."""
        if sampling.scored is not None:  # Logprobs that a client will see are the sampler's.
            return super().run(batch, sampling)
        logits, top_tokens, top_logprobs = np.ascontiguousarray(self.logits(batch).numpy()), None, None
        if sampling.top:
            shape = len(logits), sampling.top
            top_tokens, top_logprobs = np.empty(shape, np.int64), np.empty(shape, np.float32)
            rank(logits, top_tokens, top_logprobs)
        if sampling.takes_the_maximum:
            return Draws(logits.argmax(-1), None, top_tokens, top_logprobs)
        tokens = sample(torch.from_numpy(logits), dataclasses.replace(sampling, top=0)).tokens
        return Draws(tokens, None, top_tokens, top_logprobs)

    def logits(self, batch: Batch) -> torch.Tensor:
        a, pool, rows = self._architecture, self._pool, len(batch.tokens)
        tables, segments, tasks = plan_tasks(batch, a.heads // a.kv_heads)
        slots, tables = pool.row_of_slot[batch.slots], pool.offset_of_slot[tables]
        rotations = a.rope.rotations(batch.positions)
        nodes = Nodes(batch.positions, batch.parents, slots, rotations, batch.outputs, tables, segments)
        if rows > len(self._buffers[0]):
            self._buffers = [aligned_zeros((rows, buffer.shape[1])) for buffer in self._buffers]
        work = Activations._make(
            [
                *(buffer[:rows] for buffer in self._buffers),
                np.empty((len(batch.outputs), padded(a.vocab_size)), np.float32),
                np.empty((a.kv_heads * tasks, QUERIES, pool.rows.shape[1]), np.float32),
                np.empty((a.kv_heads * tasks, 2, QUERIES), np.float32),
            ]
        )
        work.residual[:, : a.hidden] = embed(self._embedding, batch.tokens)

        shared = (self._model, pool.rows, nodes, work, new_board(phase_count(a.layers), len(self._scratch)))
        for thread in range(1, len(self._scratch)):
            self._helpers.submit(forward, *shared, thread, self._scratch[thread])
        forward(*shared, 0, self._scratch[0])
        return torch.from_numpy(work.logits[:, : a.vocab_size])

    def close(self) -> None:
        self._helpers.shutdown()
