"""A step's graphs: the layers by the bucket of its nodes, then the head and sampler by the bucket of its outputs."""

import functools
import gc
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from lookup.progress import Progress
from lookup.runners.cuda.backend import Backend, Launch
from lookup.runners.cuda.step import Step


@dataclass(frozen=True)
class Graphs:
    """They are dropped together or not at all: freeing one can free the cuBLAS workspace that the others share."""

    forward: Mapping[int, Launch]
    draw: Mapping[int, Launch]


def capture_graphs(step: Step, backend: Backend, progress: Progress) -> Graphs:
    """The largest come first, so that the others fit in the memory that they leave."""
    gc.collect()  # An old graph that was collected in the middle of a capture would spoil it.
    step.feed.write_nothing()
    step.feed.upload()
    forward, draw, buckets = {}, {}, step.feed.limits.buckets[::-1]
    for done, bucket in enumerate(buckets):
        progress("Capturing graphs", done, len(buckets))
        forward[bucket] = backend.capture(functools.partial(step.forward, bucket))
        draw[bucket] = backend.capture(functools.partial(step.draw, bucket))
    backend.wait()
    return Graphs(MappingProxyType(forward), MappingProxyType(draw))
