"""CUDA graphs. A step replays two: the layers, padded by its nodes, then the head and sampler, by its outputs."""

import functools
import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from lookup.progress import Progress
from lookup.runners.cuda.backend import Backend, Launch
from lookup.runners.cuda.step import BaseStep


@dataclass(frozen=True)
class Graphs:
    """By bucket. The mappings are read-only, since freeing one graph can free the cuBLAS workspace that all share."""

    forward: Mapping[int, Launch]
    sample: Mapping[int, Launch]
    project_context: Mapping[int, Launch]  # empty, except for a block drafter


def capture_graphs(
    step: BaseStep, backend: Backend, progress: Progress, project_context: Callable[[int], None] | None = None
) -> Graphs:
    """The largest come first, so that the others fit in the memory that they leave."""
    gc.collect()  # An old graph that was collected in the middle of a capture would invalidate it.
    step.input_buffers.write_padding()
    step.input_buffers.upload()
    forward = {}
    sample = {}
    projections = {}
    buckets = step.input_buffers.limits.buckets[::-1]
    for done, bucket in enumerate(buckets):
        progress("Capturing graphs", done, len(buckets))
        forward[bucket] = backend.capture(functools.partial(step.forward, bucket))
        sample[bucket] = backend.capture(functools.partial(step.sample, bucket))
        if project_context:
            projections[bucket] = backend.capture(functools.partial(project_context, bucket))
    backend.wait()
    return Graphs(MappingProxyType(forward), MappingProxyType(sample), MappingProxyType(projections))
