"""Makes a model with random weights give a chosen answer, through the engine's real loop."""

from unittest import mock

import numpy as np

from benchmarks.suite import Run, run, speculation
from lookup import Engine, SamplingParams
from lookup.runners.base import ForwardBatch, Runner
from lookup.runners.sampling import SamplingMetadata, StepOutput


def force(engine: Engine, runner: Runner, prompt: list[int], answer: list[int], params: SamplingParams) -> Run:
    """A node off the recorded path is never reached, so a draw need only depend on its position."""
    text, launch, collect, wanted = np.array(prompt + answer), runner.launch, runner.collect, list[np.ndarray]()

    def noted(batch: ForwardBatch, sampling: SamplingMetadata) -> None:
        wanted.append(text.take(batch.positions[batch.outputs] + 1, mode="clip"))
        launch(batch, sampling)

    def forced() -> StepOutput:
        draws = collect()
        draws.tokens[:] = wanted.pop()
        return draws

    with mock.patch.multiple(runner, launch=noted, collect=forced):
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
