import queue
from contextlib import closing

import numpy as np
import pytest

from lookup import EngineError
from lookup.pooling.backend import Job
from lookup.pooling.batching import Batcher, BatchLimits, JobQueue
from lookup.pooling.inputs import Input


def job_of(lengths, on_end=None):
    return Job([Input(np.zeros(length, np.int32)) for length in lengths], "", on_end)


def limits(padded=False):
    return BatchLimits(tokens=100, padded=padded, workers=1, wide_tokens=50)


def lengths_of_batches(waiting):
    batches = []
    while waiting:
        batches.append([len(entry.input.tokens) for entry in waiting.take()])
    return batches


@pytest.mark.parametrize(
    ("padded", "expected"), [(False, [[150], [10, 5, 60, 20]]), (True, [[150], [10, 5], [60], [20]])]
)
def test_requests_share_batches_within_the_limit(padded, expected):
    waiting = JobQueue(limits(padded))
    for lengths in ([20, 150, 60], [10], [5]):
        waiting.add(job_of(lengths))
    assert lengths_of_batches(waiting) == expected


def test_a_small_request_waits_for_one_batch_of_a_bulk_one():
    waiting = JobQueue(limits())
    waiting.add(job_of([50] * 20))
    waiting.take()
    waiting.add(job_of([7]))
    assert lengths_of_batches(waiting)[:3] == [[50, 50], [7, 50], [50, 50]]


def test_a_failed_batch_fails_only_its_own_requests():
    def compute(inputs):
        if len(inputs[0].tokens) == 99:
            raise MemoryError("out of memory")
        return np.array([[len(each.tokens)] for each in inputs])

    ended = queue.SimpleQueue()
    with closing(Batcher(compute, limits())) as batcher:
        batcher.start(job_of([99], ended.put))
        batcher.start(job_of([30, 90, 60], ended.put))
        failure = ended.get(timeout=60)
        assert isinstance(failure, EngineError)
        assert "out of memory" in str(failure)
        assert np.concatenate(ended.get(timeout=60)).tolist() == [30, 90, 60]
