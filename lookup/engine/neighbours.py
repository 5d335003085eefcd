"""Tells idle work when to give way to other programs.

A lower priority would not do. The work runs on the threads that serve requests, and a process without privileges
can't raise a thread's priority again.
"""

import os
import time

import psutil

from lookup.host import usable_cores

_WINDOW_SECONDS = 0.25
_NOISE_CORES = 0.3


def _others_seconds(cpus: list[int]) -> float:
    """The processor time that other processes have had on these CPUs, from some fixed moment."""
    times = psutil.cpu_times(percpu=True)
    busy = sum(times[cpu].user + times[cpu].system for cpu in cpus if cpu < len(times))
    return float(busy - time.process_time())


class Neighbours:
    def __init__(self) -> None:
        restricted = hasattr(os, "sched_getaffinity")
        self._cpus = list(os.sched_getaffinity(0) if restricted else range(os.cpu_count() or 1))
        self._spare_cores = len(self._cpus) - usable_cores()
        self._since = time.monotonic()
        self._seconds = _others_seconds(self._cpus)

    def need_the_cores(self) -> bool:
        """Whether they have lately used more than the engine leaves free. It looks a few times a second."""
        now = time.monotonic()
        if now - self._since < _WINDOW_SECONDS:
            return False
        seconds = _others_seconds(self._cpus)
        cores = (seconds - self._seconds) / (now - self._since)
        self._since = now
        self._seconds = seconds
        return cores > self._spare_cores + _NOISE_CORES
