"""The time of a trained drafter's pass on the `cpu` runner, beside a one-token step of its target."""

import argparse
import contextlib
import dataclasses
import statistics
import time
from collections import defaultdict

import numpy as np

from benchmarks.suite import print_table
from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.models.drafters.discovery import find_drafter
from lookup.progress import silent
from lookup.runners.base import ForwardBatch, Runner
from lookup.runners.drafter import DrafterRunner
from lookup.runners.select import load_runner
from lookup.runners.standalone import time_step
from lookup.runners.validation.batches import SegmentSpec, make_batch

NODES = (1, 2, 3, 8)
STEP = "A one-token step"
_CHUNK = 100  # of the context
_PASSES_A_STEP = 3


def load(model: str, draft_model: str | None, quantization: str | None, context: int) -> Runner:
    settings = {"device": "cpu", "runner": "cpu", "quantization": quantization, "max_model_len": context + _CHUNK}
    checkpoint, options = open_model(model, EngineOptions(max_num_seqs=1, **settings), silent)  # type: ignore[arg-type]
    files = find_drafter(checkpoint, draft_model, silent)
    runner = load_runner("cpu", checkpoint, options, silent, files)
    runner.bind_thread()
    return runner


def _chain(runner: Runner, context: int, nodes: int) -> ForwardBatch:
    """Every node is an output, and reads a hidden state of the context."""
    slots = np.arange(context + nodes, dtype=np.int32)
    batch = make_batch([SegmentSpec(slots[:context], nodes)], slots[context:], runner.vocab_size, seed=context)
    return dataclasses.replace(batch, hidden_slots=slots[:nodes], output_slots=batch.slots)


def _catch_up(drafter: DrafterRunner, batch: ForwardBatch) -> None:
    if drafter.drafter.block:
        drafter.project_context(batch.slots, batch.positions)
    else:
        drafter.run(dataclasses.replace(batch, outputs=batch.outputs[:0]))


def _pass_seconds(drafter: DrafterRunner, batch: ForwardBatch, rare_tokens: np.ndarray) -> float:
    rare = [rare_tokens] * len(batch.outputs)
    start = time.perf_counter()
    if drafter.drafter.block:
        drafter.run_block(batch)
        drafter.rank_block(batch.slots, batch.tokens, rare)
    else:
        drafter.run(batch, rare)
    return time.perf_counter() - start


def measure(runner: Runner, context: int, rounds: int, rare_tokens: int) -> dict[str, float]:
    """Median seconds. Steps and passes take turns, as in decoding, so each finds the caches as it would there."""
    drafter = runner.drafter
    if drafter is None:
        raise SystemExit("This model has no drafter. Name one with --draft-model.")
    for start in range(0, context, _CHUNK):
        nodes = min(_CHUNK, context - start)
        time_step(runner, nodes, start)
        _catch_up(drafter, _chain(runner, start, nodes))
    unlisted = np.arange(0) if drafter.shortlist is None else np.flatnonzero(~drafter.shortlist)
    rare = np.random.default_rng(0).permutation(unlisted)[:rare_tokens].astype(np.int32)
    block = drafter.drafter.block
    times = defaultdict(list)
    for _ in range(1 + rounds):
        for nodes in [block.size] if block else NODES:
            batch = _chain(runner, context, nodes)
            times[STEP].append(time_step(runner, 1, context))
            times[f"A pass of {nodes}"] += [_pass_seconds(drafter, batch, rare) for _ in range(_PASSES_A_STEP)]
    return {name: statistics.median(each[len(each) // (1 + rounds) :]) for name, each in times.items()}


def report(seconds: dict[str, float]) -> None:
    rows = ([name, f"{each * 1e3:.2f}", f"{100 * each / seconds[STEP]:.1f}"] for name, each in seconds.items())
    print_table(["Work", "Milliseconds", "% of a step"], rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", help="if the model has no head of its own")
    parser.add_argument("--quantization", choices=("q8_0", "q4_0"))
    parser.add_argument("--context", type=int, default=300)
    parser.add_argument("--rare-tokens", type=int, default=64, help="ranked beside the shortlist, for each node")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args(arguments)
    with contextlib.closing(load(args.model, args.draft_model, args.quantization, args.context)) as runner:
        report(measure(runner, args.context, args.rounds, args.rare_tokens))


if __name__ == "__main__":
    main()
