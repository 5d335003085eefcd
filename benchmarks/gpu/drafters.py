"""The time of a trained drafter's pass, for each kind.

A pass doesn't depend on the target's layers, so each drafter is loaded beside only one of them, which starts quickly.
"""

import dataclasses
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks.gpu.drafter_shapes import attention_layer, random_drafter
from benchmarks.gpu.steps import batch_for, prefill_seconds
from benchmarks.gpu.workload import Workload
from benchmarks.suite import print_table
from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.models.drafters.spec import Kind
from lookup.progress import silent
from lookup.runners.cuda.runner import CudaRunner
from lookup.runners.memory import drafter_weight_bytes
from lookup.runners.validation.batches import SegmentSpec


def report_drafters(folder: Path, options: EngineOptions, step: float, workload: Workload) -> None:
    """`step` is the seconds of the whole target's step for one request."""
    checkpoint, runner_options = open_model(str(folder), dataclasses.replace(options, max_num_seqs=1), silent)
    whole = checkpoint.describe()
    layer, _ = attention_layer(whole)
    target = dataclasses.replace(whole, layers=(layer,))
    context = workload.contexts[0]
    many = workload.concurrencies[1]
    rows = []
    for kind in get_args(Kind):
        gc.collect()
        drafter = random_drafter(kind, target, depth=len(whole.layers))
        runner = CudaRunner(checkpoint, target, runner_options, silent, drafter)
        prefill_seconds(runner, context)
        alone = _median_seconds(_pass(runner, context, 1), workload.repeats)
        together = _median_seconds(_pass(runner, context, many), workload.repeats)
        gigabytes = drafter_weight_bytes(drafter, target, runner.dtype) / 1e9
        guesses = drafter.block.size - drafter.block.first_guess if drafter.block else 1
        runner.close()
        rows.append(
            [
                kind,
                f"{gigabytes:.2f}",
                str(guesses),
                f"{alone * 1e3:.2f}",
                f"{alone / step:.0%}",
                f"{together * 1e3:.2f}",
            ]
        )
    print(f"A trained drafter's pass, with random weights and {context} tokens of context.\n")
    print_table(["Drafter", "Own GB", "Tokens a pass", "Pass, ms", "Of a step", f"{many} requests, ms"], rows)


def _pass(runner: CudaRunner, context: int, requests: int) -> Callable[[], object]:
    """A block drafter's includes one new token of context, and one ranking of its whole block."""
    drafter = runner.drafter
    assert drafter
    block = drafter.drafter.block
    size = block.size if block else 1
    scratch = np.array(drafter.scratch_slots[: requests * size], np.int32)
    newest = np.full(requests, context - 1, np.int32)
    if drafter.drafter.kind == "assistant":
        batch = batch_for(runner, [SegmentSpec(np.arange(context - 1), 1)] * requests, newest)
    else:
        batch = batch_for(runner, [SegmentSpec(np.arange(context), size)] * requests, scratch)
    if not block:
        return lambda: drafter.run(dataclasses.replace(batch, hidden_slots=newest, output_slots=scratch))

    def run() -> object:
        drafter.project_context(newest, newest)
        drafter.run_block(batch)
        return drafter.rank_block(scratch, batch.tokens)

    return run


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    work()  # The first uploads the slot tables.
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
