"""A profile of the cpu runner's step: each kind of kernel's time, and its share of the processor's limit.

A kernel's limit is the longer of two times: reading its bytes at the memory bandwidth, and doing its multiply-adds at
the arithmetic limit. Each kind runs by itself, for the whole model, so that it reads as much memory as in a step.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.arithmetic import multiply_adds_per_second
from benchmarks.bandwidth import Bandwidth
from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.engine.params import CPU_MODEL
from lookup.limits import MAX_DRAFT_NODES
from lookup.models.spec import Attention
from lookup.progress import silent
from lookup.runners.cpu.attention import Attend, Merge
from lookup.runners.cpu.forward import Forward
from lookup.runners.cpu.integer_panels import IntegerLayout
from lookup.runners.cpu.pool import PAGE
from lookup.runners.cpu.products import Matmul
from lookup.runners.cpu.program import Interpreter
from lookup.runners.cpu.runner import CpuRunner
from lookup.runners.sampling import SamplingMetadata
from lookup.runners.select import load_runner
from lookup.runners.standalone import run_chain
from lookup.spec_decode.proposers.recycling import WIDTH

KINDS = ("products", "output projection", "attention", "row operations")
_BANDWIDTH_BYTES = 2**29


@dataclass(frozen=True)
class Limits:
    """Each is for a second."""

    bytes: float
    integers: float
    floats: float


class Kind:
    """The phases of a forward pass that run one kind of kernel."""

    def __init__(self, forward: Forward, name: str, threads: int) -> None:
        program = copy.copy(forward.builder.program)
        firsts = [program.operations[phase.first].operation for phase in program.phases]
        head = [each for each in firsts if isinstance(each, Matmul)][-1]
        chosen = [number for number, each in enumerate(firsts) if _kind_of(each, head) == name]
        program.phases = [program.phases[number] for number in chosen]
        self.name = name
        self.run = Interpreter(program, threads, beside=forward.interpreter).run
        self._space = program.space
        self._matmuls = [
            (firsts[number], phase.count_index)
            for number, phase in zip(chosen, program.phases, strict=True)
            if isinstance(firsts[number], Matmul)
        ]

    def matmul_limit(self, limits: Limits) -> float:
        """In seconds, for the rows of the latest step."""
        reading = 0.0
        arithmetic = 0.0
        for matmul, groups in self._matmuls:
            weights = matmul.weights
            rows = self._space.counts[matmul.x.rows.index]
            rate = limits.integers if isinstance(weights.layout.value, IntegerLayout) else limits.floats
            reading += self._space.counts[groups] * weights.panels[0].nbytes / limits.bytes
            arithmetic += rows * weights.depth * weights.bias.shape[1] / rate
        return max(reading, arithmetic)


def _kind_of(operation: object, head: Matmul) -> str:
    if isinstance(operation, Matmul):
        return "output projection" if operation is head else "products"
    return "attention" if isinstance(operation, Attend | Merge) else "row operations"


def attention_limit(runner: CpuRunner, nodes: int, context: int, limits: Limits) -> float:
    """In seconds, for a model with no sliding windows."""
    pairs = nodes * context + nodes * (nodes + 1) / 2
    for_each_pair = sum(2 * each.heads * each.kv.head_dim for each in runner.forward.model.find(Attention))
    return max((context + nodes) * runner.slot_bytes / limits.bytes, pairs * for_each_pair / limits.floats)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def profile(runner: CpuRunner, kinds: list[Kind], nodes: int, context: int, limits: Limits, rounds: int) -> str:
    """A row of the table. More nodes than a draft can have are a prompt's chunk, which samples only its last."""
    tokens = np.arange(1, nodes + 1, dtype=np.int32) * 37 % runner.vocab_size
    slots = np.arange(context + nodes, dtype=np.int32)
    sampling = SamplingMetadata.of(nodes if nodes <= MAX_DRAFT_NODES else 1, WIDTH)
    runs: list[Callable[[], object]] = [
        functools.partial(run_chain, runner, tokens, slots, sampling),
        runner.forward.interpreter.run,
    ]
    times = [[seconds(run) for run in runs + [kind.run for kind in kinds]] for _ in range(rounds)]
    step, forward, *parts = map(statistics.median, zip(*times, strict=True))
    cells = [f"{nodes}", f"{context:,}", f"{1e3 * step:.1f}"]
    for kind, part in zip(kinds, parts, strict=True):
        limit = (
            attention_limit(runner, nodes, context, limits) if kind.name == "attention" else kind.matmul_limit(limits)
        )
        cells.append(f"{1e3 * part:.1f}" + (f" ({limit / part:.0%})" if limit else ""))
    return " | ".join(["", *cells, f"{1e3 * (step - forward):.1f}", ""]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 120])
    parser.add_argument("--contexts", type=int, nargs="+", default=[200, 7000])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    chosen = EngineOptions(device="cpu", kv_cache_dtype=args.kv_cache_dtype)
    checkpoint, options = open_model(args.model, chosen, silent)
    runner = load_runner("cpu", checkpoint, options, silent)
    assert isinstance(runner, CpuRunner)
    runner.bind_thread()
    _fill_kv_cache(runner, max(args.contexts) + max(args.nodes))
    limits = Limits(
        bytes=_BANDWIDTH_BYTES / Bandwidth(_BANDWIDTH_BYTES, options.threads).best_seconds(),
        integers=multiply_adds_per_second(options.threads, integers=True),
        floats=multiply_adds_per_second(options.threads, integers=False),
    )
    print(
        f"Limits, a second: {limits.bytes / 1e9:.1f} GB, {limits.integers / 1e9:.0f} billion integer multiply-adds, "
        f"{limits.floats / 1e9:.0f} billion in fp32. Times are in ms, with the share of the limit.\n"
    )
    columns = ["nodes", "context", "step", *KINDS, "host and sampling"]
    print("| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
    kinds = [Kind(runner.forward, name, options.threads) for name in KINDS]
    for context in args.contexts:
        for nodes in args.nodes:
            print(profile(runner, kinds, nodes, context, limits, args.rounds), flush=True)
    runner.close()


def _fill_kv_cache(runner: CpuRunner, tokens: int) -> None:
    """Memory that was never written would all be read from one page of zeros. Copies are quicker than a prefill."""
    nodes = min(PAGE, tokens)
    run_chain(runner, np.arange(nodes, dtype=np.int32), np.arange(nodes, dtype=np.int32), SamplingMetadata.of(1))
    for pool in runner.forward.layers.attention.pools:
        pool.pages[1 : -(-tokens // PAGE)] = pool.pages[0]


if __name__ == "__main__":
    main()
