"""This process's part of the machine, when a server runs several models, each in its own process.

A step's threads spin while they wait for each other, so one that loses its core stalls them all. Busy models therefore
divide the cores, and together never run more threads than there are.
"""

import os
from collections.abc import MutableSequence
from dataclasses import dataclass

_POOLER_NICENESS = 5


@dataclass(frozen=True, kw_only=True)
class Share:
    cores: int  # of all the models together
    busy: MutableSequence[int]  # in shared memory: for each model, whether it has work for the cores
    place: int | None  # this model's in `busy`. None if it computes on another device.
    background: bool = False  # whether the server's own threads and the other models go first
    reserved_bytes: int = 0  # of its device's free memory, for what the other models have yet to take
    caches: int = 1  # the KV caches that divide the rest, its own included
    ranks: int = 1  # the processes that divide this model's cores

    def set_busy(self, busy: bool) -> None:
        if self.place is not None:
            self.busy[self.place] = busy

    def threads(self) -> int:
        """An equal part of the cores. Those that are left over go to the first models."""
        if self.place is None:
            return self.cores
        others = [place for place, busy in enumerate(self.busy) if busy and place != self.place]
        each, left_over = divmod(self.cores, len(others) + 1)
        ahead = sum(place < self.place for place in others)
        return max(1, each + (ahead < left_over))


_share: Share | None = None
_rank_threads: int | None = None


def adopt(share: Share) -> None:
    """Call it before the model loads, since only new threads inherit a priority."""
    global _share
    _share = share
    if share.background:
        os.nice(_POOLER_NICENESS)


def follow_rank_zero(threads: int) -> None:
    """The other ranks have no share of their own. Each step tells them how many threads rank 0 uses."""
    global _rank_threads
    _rank_threads = threads


def threads_now(threads: int) -> int:
    """How many of a model's `threads` may compute its next step or batch."""
    if _share is None:
        return min(threads, _rank_threads or threads)
    allowed = _share.threads()
    return threads if allowed == _share.cores else min(threads, max(1, allowed // _share.ranks))


def cache_room(free_bytes: int) -> int:
    """How much of a device's free memory this process may size its KV cache from."""
    if _share is None:
        return free_bytes
    return max(0, free_bytes - _share.reserved_bytes) // _share.caches
