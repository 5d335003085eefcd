"""The engine's own work between two steps of one greedy request, on recorded answers and with no model."""

import argparse
import statistics
import time
from unittest import mock

import numpy as np
import torch

from benchmarks.forced import greedy
from benchmarks.gpu.answers import read_recordings
from benchmarks.suite import Run, print_table, run, tokens_per_step
from lookup import Engine, EngineOptions
from lookup.engine import assembly
from lookup.engine.speculation.costs import StepCosts
from lookup.offline.replay import COST_CURVES
from lookup.runners.base import Batch, Footprint, PoolSize, Runner
from lookup.runners.sampler import Draws, Sampling
from lookup_server.metrics import Metrics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
_LEAST_STEP = 0.002  # seconds, in which the caller's thread takes the last step's output


class NullRunner(Runner):
    """A step only reads `mebibytes` of memory, since a model's weights leave the processor's caches cold."""

    name, device, dtype, vocab_size = "null", torch.device("cpu"), torch.float32, 49152
    pool_size = PoolSize(Footprint(1), 2**16)

    def __init__(self, mebibytes: int) -> None:
        self._weights, self._left = np.ones(mebibytes * 2**17, np.int64), 0.0
        self.text = np.zeros(1, np.int64)  # the prompt and the answer to give
        self.gaps: list[float] = []  # the thread's processor time before each step that decodes

    def logits(self, batch: Batch) -> torch.Tensor:
        return torch.zeros(len(batch.outputs), self.vocab_size)

    def run(self, batch: Batch, sampling: Sampling) -> Draws:
        if batch.segments[0].trunk == 1:
            self.gaps.append(time.thread_time() - self._left)
        tokens, top = self.text.take(batch.positions[batch.outputs] + 1, mode="clip"), sampling.top
        likeliest = np.tile(np.arange(top), (len(tokens), 1)), np.full((len(tokens), top), -9, np.float32)
        draws = Draws(tokens, None, *(likeliest if top else ()))
        time.sleep(_LEAST_STEP)
        self._weights.max(initial=0)
        self._left = time.thread_time()
        return draws


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=64, help="that a step reads; 0 keeps the caches warm")
    runner = NullRunner(parser.parse_args(arguments).mebibytes)
    # The filter is updated as usual, but from the curve itself, so that every run drafts alike.
    costs = StepCosts(COST_CURVES["cpu"](np.arange(1024)))
    observe, first, metrics = costs.observe, costs.curve.tolist(), Metrics()
    with (
        mock.patch.multiple(assembly, load_runner=lambda *_: runner, measure_costs=lambda *_: costs),
        mock.patch.object(costs, "observe", lambda nodes, context, pairs, _: observe(nodes, 0, 0, first[nodes])),
        Engine(MODEL, EngineOptions(device="cpu", speculation="off"), on_step=metrics.record_step) as engine,
    ):
        metrics.watch(engine, MODEL)
        gaps: dict[str, list[float]] = {"off": [], "auto": []}
        runs: dict[str, list[Run]] = {mode: [] for mode in gaps}
        for index, each in enumerate(read_recordings()):
            for mode in gaps:
                runner.gaps, runner.text = gaps[mode], np.array(each.prompt + each.answer)
                runs[mode].append(run(engine, each.prompt, greedy(len(each.answer), mode, salt=str(index))))
    rows = [[mode, f"{tokens_per_step(runs[mode]):.2f}", f"{statistics.mean(gaps[mode]) * 1e6:.0f}"] for mode in gaps]
    print_table(["Speculation", "Tokens a step", "µs between steps"], rows)


if __name__ == "__main__":
    main()
