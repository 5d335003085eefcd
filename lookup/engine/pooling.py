"""Pooling: a request that samples nothing, and ends with a vector made of its prompt's hidden states."""

import dataclasses

import numpy as np

from lookup.engine.scheduler_output import LENGTH, NAN_LOGITS, SchedulerOutput
from lookup.runners.base import ForwardBatch


def with_pooled_nodes(batch: ForwardBatch, scheduled: SchedulerOutput) -> ForwardBatch:
    if not scheduled.pooling:
        return batch
    nodes = [node for index in scheduled.pooling for node in _pooled_nodes(batch, scheduled, index)]
    return dataclasses.replace(batch, pooled=np.array(nodes, np.int32)) if nodes else batch


def pool(scheduled: SchedulerOutput) -> None:
    """Add the step's hidden states to their requests' sums, and finish those whose prompt is complete."""
    row = 0
    for index in scheduled.pooling:
        sequence = scheduled.sequences[index]
        pooled = sequence.request.pooled
        if not (count := len(_pooled_nodes(scheduled.batch, scheduled, index))):
            continue
        assert pooled and scheduled.output.hidden is not None
        hidden = scheduled.output.hidden[row : row + count].astype(np.float64)
        row += count
        # The rows are added one by one, so the sum doesn't depend on the chunks. A preemption starts it again.
        if pooled.method == "mean" and sequence.computed:
            hidden[0] += pooled.total
        pooled.total = hidden.sum(axis=0)
        if sequence.num_scheduled == sequence.pending:
            scheduled.inputs.finish[index] = LENGTH if np.isfinite(pooled.total).all() else NAN_LOGITS


def _pooled_nodes(batch: ForwardBatch, scheduled: SchedulerOutput, index: int) -> range:
    segment = batch.segments[index]
    sequence = scheduled.sequences[index]
    assert sequence.request.pooled
    if sequence.request.pooled.method == "mean":
        return range(segment.start, segment.stop)
    return range(segment.stop - 1, segment.stop) if sequence.num_scheduled == sequence.pending else range(0)
