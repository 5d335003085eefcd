"""Makes a model with random weights give a chosen answer, through the engine's real loop."""

from unittest import mock

import numpy as np

from benchmarks.suite import Run, run, speculation
from lookup import Engine, SamplingParams
from lookup.runners.base import Batch, Runner
from lookup.runners.sampler import Draws, Sampling


def force(engine: Engine, runner: Runner, prompt: list[int], answer: list[int], params: SamplingParams) -> Run:
    """A node off the recorded path is never reached, so a draw need only depend on its position."""
    text, compute = np.array(prompt + answer), runner.run

    def forced(batch: Batch, sampling: Sampling) -> Draws:
        draws = compute(batch, sampling)
        draws.tokens[:] = text.take(batch.positions[batch.outputs] + 1, mode="clip")
        return draws

    with mock.patch.object(runner, "run", forced):
        result = run(engine, prompt, params)
    if result.tokens != answer:
        raise RuntimeError("The loop did not give the answer that was forced through it.")
    return result


def greedy(length: int, mode: str, salt: str = "") -> SamplingParams:
    return SamplingParams(
        max_tokens=length,
        temperature=0,
        repetition_penalty=1,
        ignore_eos=True,
        speculation=speculation(mode),
        cache_salt=salt,
    )
