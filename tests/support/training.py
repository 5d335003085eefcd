"""Trains heads for tiny models. The clock is a made-up one, so a busy machine does as much work as an idle one."""

import contextlib
import time
from pathlib import Path

import pytest

from lookup import EngineOptions
from lookup.training import batches, run, speed, trainer, writing

OPTIONS = {"device": "cpu", "threads": 1}
FORMAT_1 = Path(__file__).parents[1] / "data/format-1.head"  # for the converted llama3
SHORT = 2.0  # seconds, in which a few dozen answers are written and a few batches trained


class Clock:
    """A hundredth of a second passes whenever it is read."""

    perf_counter = staticmethod(time.perf_counter)

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        self.now += 0.01
        return self.now


@contextlib.contextmanager
def made_up_time():
    """Every other prompt is held out, and answers are short, so that even a short run has both kinds."""
    clock = Clock()
    with pytest.MonkeyPatch.context() as patch:
        for module in (run, speed, trainer, writing):
            patch.setattr(module, "time", clock)
        patch.setattr(batches, "BATCH_ROWS", 128)
        patch.setattr(run, "AT_ONCE", 8)
        patch.setattr(writing, "AT_ONCE", 8)
        patch.setattr(writing, "_HELD_OUT_ONE_IN", 2)
        patch.setattr(writing, "_HELD_OUT_A_RUN", 12)
        patch.setattr(writing, "_QUESTION_TOKENS", 8)
        patch.setattr(writing, "_ANSWER_TOKENS", (32,))
        yield clock


def train(model, seconds=SHORT, options=None, **arguments):
    with made_up_time():
        return run.train_drafter(str(model), EngineOptions(**OPTIONS | (options or {})), seconds, **arguments)
