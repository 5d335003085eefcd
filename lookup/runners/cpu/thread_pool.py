"""How threads share a step: phases of independent tasks, claimed through atomic counters, with work stealing.

A phase ends when its tasks are done, not when every thread has arrived. So a thread that starts late, or never,
delays nobody, and one that outlives its step finds nothing left to do.
"""

import numpy as np
from llvmlite import ir
from numba import types

from lookup.jit import entry_point, kernel
from lookup.runners.cpu.simd import I32, IS_X86, Emitter, Value, instruction

SPINS_BEFORE_YIELDING = 500
_ALL_TASKS = 2**40  # more than any phase has


def new_counters(phases: int, threads: int) -> np.ndarray:
    """For each phase, the tasks claimed from each thread's share and then the tasks done, a cache line apart."""
    return np.zeros((phases, threads + 1, 8), np.int64)


def hold(counters: np.ndarray, phases: list[int]) -> None:
    """Before any thread starts: nobody can claim these phases' tasks, so all wait at each until its `release`."""
    counters[phases, :-1, 0] = _ALL_TASKS


@entry_point
def release(counters: np.ndarray, first: int, last: int) -> None:
    """Count the phases `first` to `last` as done. No thread may be past the first, which is therefore opened last."""
    for phase in range(last - 1, first - 1, -1):
        for counter in range(counters.shape[1]):
            _add(counters[phase, counter], _ALL_TASKS)


@kernel
def claim(counters: np.ndarray, thread: int, tasks: int) -> int:
    """A task of this phase, or -1. A thread takes its own contiguous share first, and then steals from the others."""
    threads = len(counters) - 1
    for turn in range(threads):
        owner = (thread + turn) % threads
        first = tasks * owner // threads
        last = tasks * (owner + 1) // threads
        if first + _read(counters[owner]) < last:
            task: int = first + _add(counters[owner], 1)
            if task < last:
                return task
    return -1


@kernel
def finish(counters: np.ndarray, done: int, tasks: int) -> None:
    """Report `done` tasks, and wait for the rest of the phase."""
    total = counters[len(counters) - 1]
    if done:
        _add(total, done)
    spins = 0
    while _read(total) < tasks:
        spins += 1
        if spins < SPINS_BEFORE_YIELDING:
            _pause()
        else:
            _yield_core()


@instruction(types.int64)
def _add(e: Emitter, counter: Value, amount: Value) -> Value:
    return e.builder.atomic_rmw("add", counter, amount, "acq_rel")


@instruction(types.int64)
def _read(e: Emitter, counter: Value) -> Value:
    return e.builder.load_atomic(counter, "acquire", 8)


@instruction(types.void)
def _pause(e: Emitter) -> None:
    if IS_X86:
        e.call("llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void)
def _yield_core(e: Emitter) -> None:
    e.call("sched_yield", I32)
