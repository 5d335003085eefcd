"""What this machine offers the process: cores, memory and a place for caches."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """How many threads to compute with: what the affinity mask and the CPU quota allow, or else the physical cores."""
    logical: int = psutil.cpu_count() or 1
    in_mask = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    allowed = min([in_mask, *_cpu_quotas()])
    if math.ceil(allowed) >= logical:
        # A core's second hardware thread adds no arithmetic, but on a small machine it still hides memory latency.
        physical: int = psutil.cpu_count(logical=False) or logical
        allowed = min(allowed, max(physical, 4))
    return max(1, math.floor(allowed))  # Rounding a quota up would get the threads that spin throttled.


def _cpu_quotas() -> Iterator[float]:
    """The limits of the process's cgroups, in cores."""
    for group in _cgroups("cpu"):
        if numbers := _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            quota, period = numbers
            yield quota / period


def available_memory() -> int:
    """Bytes that this process can still take, within its cgroups' limits and beside their other members."""
    available = int(psutil.virtual_memory().available)
    for group in _cgroups("memory"):
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if limit := _numbers(group, file):
                available = min(available, limit[0] - max(_unreclaimable(group), resident_memory()))
    return max(available, 0)


def _unreclaimable(group: Path) -> int:
    """The memory that a cgroup uses, not counting the page cache."""
    try:
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    cached = sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file"))
    return sum(_numbers(group, "memory.current") or _numbers(group, "memory.usage_in_bytes")) - cached


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "lookup"


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's cgroup (v1 or v2) and its ancestors: a limit on any of them binds."""
    try:
        lines = CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / part for part in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in a cgroup's files, or none where a file is missing or says "no limit"."""
    try:
        numbers = [int(word) for file in files for word in (group / file).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []
