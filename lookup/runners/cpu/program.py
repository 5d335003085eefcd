"""A forward pass as a table of operations, and the loop in which every thread runs it."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from lookup.jit import entry_point
from lookup.runners.cpu.buffers import BufferSpace, Count, zeros
from lookup.runners.cpu.operations import COUNTS, FIRST_BUFFER, SCRATCH, Encoded, Kernel
from lookup.runners.cpu.simd import I64, Emitter, Value, instruction
from lookup.runners.cpu.thread_pool import claim, finish, hold, new_counters, release
from lookup.sharing import threads_now


class _Phase(NamedTuple):
    """Tasks that may run in parallel: `multiple` for each unit of a `Count`. Kernels read it as a record of _PHASE."""

    count_index: int
    multiple: int
    first: int  # Each task runs the operations `first` to `last`.
    last: int


_PHASE = np.dtype([(name, np.int64) for name in _Phase._fields])


class Program:
    """Operations run in the order in which they were added."""

    def __init__(self) -> None:
        self.space = BufferSpace()
        self.operations: list[Encoded] = []
        self.phases: list[_Phase] = []
        self.collectives: dict[int, Callable[[], None]] = {}  # by phase
        self.persistent = 0  # the phases up to the last one that writes something for later steps
        self._open_rows: Count | None = None

    def add(self, run: Kernel, operation: Any, count: Count, multiple: int = 1) -> None:
        """Its tasks may read all that earlier operations wrote."""
        self.operations.append(Encoded(run, operation))
        last = len(self.operations)
        self.phases.append(_Phase(count.index, multiple, first=last - 1, last=last))
        self._open_rows = None

    def add_by_row(self, run: Kernel, operation: Any, rows: Count) -> None:
        """A task for each row, which touches only that row of whatever has these `rows`.

        So a run of such operations is one phase, and a row passes through them all while it is in the cache.
        """
        if self._open_rows == rows:
            self.extend(run, operation)
        else:
            self.add(run, operation, rows)
        self._open_rows = rows

    def extend(self, run: Kernel, operation: Any) -> None:
        """Each task of the last phase runs this too. Of that phase's results, a task may touch only its own."""
        self.operations.append(Encoded(run, operation))
        self.phases[-1] = self.phases[-1]._replace(last=len(self.operations))

    def add_collective(self, call: Callable[[], None]) -> None:
        """A phase in which the calling thread runs Python. The others wait where they are, so none has to be woken.

        Every rank must reach it, though a drafter may give one of them more to keep. So no run stops before it.
        """
        self.collectives[len(self.phases)] = call
        self.phases.append(_Phase(self.space.count(1).index, multiple=1, first=0, last=0))
        self._open_rows = None
        self.mark_persistent()

    def mark_persistent(self) -> None:
        """The latest operation writes something that later steps read."""
        self.persistent = len(self.phases)

    def end_section(self) -> int:
        """The number of the next operation's phase, at which a run may start or stop."""
        self._open_rows = None
        return len(self.phases)


class Interpreter:
    def __init__(self, program: Program, threads: int, beside: "Interpreter | None" = None) -> None:
        """It uses the worker threads of `beside`, if that is given. The two must not run at once."""
        self._program = program
        operations = program.operations
        self._phases = np.array(program.phases, _PHASE)
        self._words = np.zeros((len(operations), 1 + max(len(each.words) for each in operations)), np.int64)
        for row, each in zip(self._words, operations, strict=True):
            row[: 1 + len(each.words)] = [each.address, *each.words]
        self._scratch = [zeros((max(each.scratch_bytes for each in operations),), np.uint8) for _ in range(threads)]
        self._workers: ThreadPoolExecutor = (
            beside._workers if beside else ThreadPoolExecutor(max(1, threads - 1), "lookup-cpu")
        )

    def run(self, start: int = 0, stop: int | None = None, alone: bool = False) -> None:
        """Run the phases `start` to `stop`. A run `alone` skips the collectives, and is only good for timing."""
        space = self._program.space
        threads = threads_now(len(self._scratch))
        table = self._phases[start:stop]
        # A thread that outlives its step must not see the next one's counts.
        counts = space.counts.copy()
        addresses = space.addresses
        counters = new_counters(len(table), threads)
        bases = np.zeros((threads, FIRST_BUFFER + len(addresses)), np.int64)
        collectives = {} if alone else self._program.collectives
        calls = {phase - start: call for phase, call in collectives.items() if 0 <= phase - start < len(table)}
        if calls:
            hold(counters, list(calls))

        def work(thread: int, first: int = 0, last: int | None = None) -> None:
            part = slice(first, last)
            scratch = self._scratch[thread]
            _forward(table[part], self._words, counts, addresses, counters[part], thread, bases[thread], scratch)

        with contextlib.suppress(RuntimeError):  # Once the main thread has ended, this one does every task itself.
            for thread in range(1, threads):
                self._workers.submit(work, thread)
        first = 0
        try:
            for phase, call in calls.items():
                work(0, first, phase)
                first = phase
                call()
                release(counters, phase, phase + 1)
                first = phase + 1
        except BaseException:
            release(counters, first, len(table))  # Otherwise the other threads would spin forever.
            raise
        work(0, first)

    def close(self) -> None:
        self._workers.shutdown()


@entry_point
def _forward(
    phases: np.ndarray,
    words: np.ndarray,
    counts: np.ndarray,
    addresses: np.ndarray,
    phase_counters: np.ndarray,
    thread: int,
    bases: np.ndarray,
    scratch: np.ndarray,
) -> None:
    bases[COUNTS] = counts.ctypes.data
    bases[SCRATCH] = scratch.ctypes.data
    for buffer in range(len(addresses)):
        bases[FIRST_BUFFER + buffer] = addresses[buffer]
    for number in range(len(phases)):
        phase = phases[number]
        counters = phase_counters[number]
        tasks = counts[phase["count_index"]] * phase["multiple"]
        done = 0
        task = claim(counters, thread, tasks)
        while task >= 0:
            for operation in range(phase["first"], phase["last"]):
                _call(words[operation], bases, task)
            task = claim(counters, thread, tasks)
            done = done + 1
        finish(counters, done, tasks)


@instruction(types.void)
def _call(e: Emitter, row: Value, bases: Value, task: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [row.type, bases.type, I64])
    e.builder.call(e.builder.inttoptr(e.builder.load(row), signature.as_pointer()), [e.at(row, 1), bases, task])
