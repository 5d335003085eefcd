"""A step's graphs: the layers by the bucket of its nodes, then the head and sampler by the bucket of its outputs."""

import functools
import gc
from dataclasses import dataclass

from lookup.progress import Progress
from lookup.runners.cuda.backend import Backend, Launch
from lookup.runners.cuda.feed import DRAW_ROWS
from lookup.runners.cuda.step import Step
from lookup.runners.sampler import VARIANTS, SamplerVariant


@dataclass(frozen=True)
class Graphs:
    forward: dict[int, Launch]
    draw: dict[tuple[int, SamplerVariant], Launch]


def capture_graphs(step: Step, backend: Backend, progress: Progress) -> Graphs:
    """The largest come first, so that the others fit in the memory that they leave."""
    gc.collect()  # An old graph that was collected in the middle of a capture would spoil it.
    step.feed.write_nothing()
    step.feed.upload()
    graphs, buckets = Graphs({}, {}), step.feed.limits.buckets[::-1]
    for done, bucket in enumerate(buckets):
        progress("Capturing graphs", done, len(buckets))
        graphs.forward[bucket] = backend.capture(functools.partial(step.forward, bucket))
        for variant in VARIANTS if bucket <= DRAW_ROWS else ():
            graphs.draw[bucket, variant] = backend.capture(functools.partial(step.draw, bucket, variant))
    backend.wait()
    return graphs
