"""The collectives, the messages and the ranks' places, with no second process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lookup import EngineError, LoadError
from lookup.runners.base import ForwardBatch, Segment
from lookup.runners.parallel import devices
from lookup.runners.parallel.group import RankGroup
from lookup.runners.parallel.messages import ContextCodec


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


@pytest.fixture
def groups(tmp_path):
    ranks = on_each(lambda rank: RankGroup(rank, 3, tmp_path), range(3))
    yield ranks
    for group in ranks:
        group.close()


def test_every_element_is_summed_in_rank_order_whatever_the_shape(groups):
    parts = torch.randn(3, 300, 70, generator=torch.Generator().manual_seed(0))
    for rows in (0, 1, 300):

        @torch.inference_mode()
        def reduce(group, rows=rows):
            strided = parts[group.rank].clone()[:rows, :64]
            group.all_reduce(strided)
            return strided

        expected = (parts[0] + parts[1] + parts[2])[:rows, :64]
        assert all(torch.equal(total, expected) for total in on_each(reduce, groups))


def test_all_gather_and_minimum(groups):
    gathered = on_each(lambda group: group.all_gather(torch.full((2,), group.rank)).tolist(), groups)
    assert gathered == [[[0, 0], [1, 1], [2, 2]]] * 3
    assert on_each(lambda group: group.minimum(2**40 - group.rank), groups) == [2**40 - 2] * 3


def test_a_lost_rank_is_an_error(groups):
    groups[1].close()
    groups[2].close()
    with pytest.raises(EngineError, match="lost its connection"):
        groups[0].minimum(1)
    assert groups[0].is_broken


def test_only_the_slots_that_a_context_has_gained_are_sent():
    sender = ContextCodec()
    receiver = ContextCodec()

    def slots_sent(slots):
        context = np.array(slots, np.int32)
        segment = Segment(7, context, 0, 1, 1, window_context=context + 1)
        encoded = sender.encode(ForwardBatch(context, context, context, context, (segment,), context))
        [received] = receiver.decode(encoded).segments
        assert received.context.tolist() == slots and received.context.flags.writeable
        assert received.window_context.tolist() == [slot + 1 for slot in slots]
        return len(encoded.segments[0].context[1]) // 4

    assert [slots_sent(each) for each in ([], [1, 2], [1, 2, 3], [1, 5, 3, 4], [1, 5])] == [0, 2, 1, 4, 2]
    sender.release(7)
    receiver.release(7)
    assert slots_sent([1, 5, 6]) == 3


@pytest.mark.parametrize(
    ("allowed", "size", "expected"),
    [
        (range(8), 2, [{0, 2, 4, 6}, {1, 3, 5, 7}]),
        (range(8), 4, [{0, 4}, {2, 6}, {1, 5}, {3, 7}]),
        (range(8), 3, [{0, 4}, {2, 6}, {1, 3, 5, 7}]),
        ([0, 1, 2, 4], 2, [{0, 2, 4}, {1}]),
        ([0, 2, 4, 6], 2, [{0, 4}, {2, 6}]),
        ([0, 4], 2, [{0}, {4}]),
    ],
)
def test_ranks_get_whole_nodes_or_else_whole_cores(tmp_path, monkeypatch, allowed, size, expected):
    """Two sockets with alternating numbers, each with two cores of two hardware threads."""
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(devices, "CPUS", tmp_path)
    assert devices.divide_cpus(set(allowed), size) == expected


def test_ranks_take_the_gpus_from_the_named_one_on(monkeypatch):
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 4)
    places = devices.place_ranks(torch.device("cuda:2"), 8, 2, [1, 2, 4])
    assert [str(place.device) for place in places] == ["cuda:2", "cuda:3"]
    with pytest.raises(LoadError, match=r"needs 4 GPUs from cuda:1 on, and this process can use 3\. .*: 1, 2\."):
        devices.place_ranks(torch.device("cuda:1"), 8, 4, [1, 2, 4])
