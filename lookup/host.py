"""What this machine offers the process: cores, memory and a place for caches."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Physical cores within the affinity mask and the cgroup's quota."""
    import joblib

    # A core's second hardware thread adds no arithmetic, but on a small machine it still hides memory latency.
    cores: int = min(joblib.cpu_count(), max(joblib.cpu_count(only_physical_cores=True), 4))
    for group in _cgroups("cpu"):  # joblib rounds a quota up, and threads that spin would then be throttled.
        if quota := _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def available_memory() -> int:
    """Bytes that this process can still take, within its cgroups' limits and beside their other members."""
    available = int(psutil.virtual_memory().available)
    for group in _cgroups("memory"):
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if limit := _numbers(group, file):
                available = min(available, limit[0] - max(_unreclaimable(group), resident_memory()))
    return max(available, 0)


def _unreclaimable(group: Path) -> int:
    """What a cgroup uses, but for cached files."""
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
