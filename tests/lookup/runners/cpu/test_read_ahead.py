import numpy as np

from lookup.runners.cpu import read_ahead
from lookup.runners.cpu.program import Interpreter
from lookup.runners.cpu.read_ahead import NextWeights
from tests.support.batches import Driver, random_tokens
from tests.support.converted import converted
from tests.support.drafter_steps import drive, open_pair
from tests.support.drafters import Pair
from tests.support.training import FORMAT_1


def test_the_pieces_lie_within_the_arrays_and_stop_at_the_limit():
    small, large = np.empty(70_000, np.uint8), np.empty(2 * read_ahead.MAX_BYTES, np.uint8)
    pieces = NextWeights([small, large]).pieces
    assert pieces[:3].tolist() == [
        [small.ctypes.data, 65536],
        [small.ctypes.data + 65536, 4464],
        [large.ctypes.data, 65536],
    ]
    assert 0.99 * read_ahead.MAX_BYTES < pieces[:, 1].sum() <= read_ahead.MAX_BYTES


def test_a_drafters_weights_are_read_ahead_only_while_it_keeps_running(monkeypatch):
    runner = open_pair(Pair(converted("llama3"), FORMAT_1), "cpu", threads=2)
    own = runner.forward.first_weights
    after_steps = []
    run = Interpreter.run

    def record(interpreter, *arguments, then, **options):
        if interpreter is runner.forward.interpreter:
            after_steps.append("target" if then is own else "drafter")
        run(interpreter, *arguments, then=then, **options)

    monkeypatch.setattr(Interpreter, "run", record)
    drive(runner)
    for _ in range(2):
        Driver(runner).step(([], random_tokens(3)))
    assert after_steps == ["target", "target", "drafter", "drafter", "drafter", "target"]
