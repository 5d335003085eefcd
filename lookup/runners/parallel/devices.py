"""Gives each rank a GPU, or a part of the cores."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from lookup.errors import LoadError
from lookup.host import usable_cores

CPUS = Path("/sys/devices/system/cpu")

Core = tuple[int, ...]  # its hardware threads
Item = TypeVar("Item")


@dataclass(frozen=True)
class Place:
    device: torch.device
    threads: int
    cpus: frozenset[int] | None = None  # that its threads are pinned to


def place_ranks(device: torch.device, threads: int, size: int, working_sizes: Sequence[int]) -> list[Place]:
    """`device` is rank 0's, and `threads` are those of all the ranks together. Raises LoadError."""
    each = max(1, threads // size)
    if device.type == "cpu":
        cores = max(threads, usable_cores())
        _require_devices(size, cores, "cores", working_sizes)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        if len(allowed) < size:
            return [Place(device, each)] * size
        return [Place(device, min(each, len(cpus)), cpus) for cpus in divide_cpus(allowed, size)]
    first = device.index or 0
    gpus = f"GPUs from {device} on" if first else "GPUs"
    _require_devices(size, torch.accelerator.device_count() - first, gpus, working_sizes)
    return [Place(torch.device(device.type, first + rank), each) for rank in range(size)]


def require_devices_before_download(model: str, device: torch.device, threads: int | None, size: int) -> None:
    """Which sizes divide the heads is not known yet."""
    if size > 1 and not os.path.exists(model):
        place_ranks(device, threads or 1, size, working_sizes=())


def _require_devices(size: int, available: int, devices: str, working_sizes: Sequence[int]) -> None:
    if size > available:
        sizes = ", ".join(str(each) for each in working_sizes if each <= available)
        advice = f" The sizes that work here: {sizes}." if sizes else ""
        raise LoadError(
            f"--tensor-parallel-size {size} needs {size} {devices}, and this process can use {available}.{advice}"
        )


def divide_cpus(allowed: set[int], size: int) -> list[frozenset[int]]:
    """Where the numbers allow it, ranks share no core, and each has whole NUMA nodes or lies within one."""
    nodes = _cores_by_node(allowed)
    cores = list(itertools.chain(*nodes))
    if len(nodes) % size == 0:
        parts = [list(itertools.chain(*run)) for run in _runs(nodes, size)]
    elif size % len(nodes) == 0 and min(map(len, nodes)) >= size // len(nodes):
        parts = [run for node in nodes for run in _runs(node, size // len(nodes))]
    elif len(cores) >= size:
        parts = _runs(cores, size)
    else:
        parts = _runs([(cpu,) for core in cores for cpu in core], size)
    return [frozenset(itertools.chain(*part)) for part in parts]


def _runs(items: list[Item], count: int) -> list[list[Item]]:
    return [items[len(items) * run // count : len(items) * (run + 1) // count] for run in range(count)]


def _cores_by_node(allowed: set[int]) -> list[list[Core]]:
    nodes: dict[str, dict[str, Core]] = {}
    for cpu in sorted(allowed):
        folder = CPUS / f"cpu{cpu}"
        node = next((link.name for link in folder.glob("node*")), "")
        siblings = folder / "topology/thread_siblings_list"
        core = siblings.read_text() if siblings.exists() else folder.name
        cores = nodes.setdefault(node, {})
        cores[core] = (*cores.get(core, ()), cpu)
    return [list(cores.values()) for cores in nodes.values()]


def pin_thread(cpus: frozenset[int] | None) -> None:
    """The threads and processes that it starts inherit this, and the memory that they first touch lies on its node."""
    if cpus:
        os.sched_setaffinity(0, cpus)


def current_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0))


@contextlib.contextmanager
def pinned(cpus: frozenset[int] | None) -> Iterator[None]:
    before = current_cpus() if cpus else None
    pin_thread(cpus)
    try:
        yield
    finally:
        pin_thread(before)
