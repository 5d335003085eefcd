"""Leaves looping answers out of the benchmarks that run an engine directly."""

from collections.abc import Sequence

from lookup import Engine
from lookup_server.bench.loops import answer_loops
from lookup_server.bench.tasks import Task


def left_out(engine: Engine, task: Task, answer: Sequence[int]) -> bool:
    """By the rule of `lookup bench`. It says so when it leaves one out."""
    if loops := answer_loops(engine.decode(answer), task.messages):
        print(f"Left out because its answer loops: {task.id}", flush=True)
    return loops
