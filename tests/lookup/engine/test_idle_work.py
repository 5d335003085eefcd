import itertools
import logging
import threading

import numpy as np
import pytest

from lookup.engine import neighbours, worker
from lookup.spec_decode.proposers.bigram_table import BigramTable
from lookup.spec_decode.proposers.recycling import RecyclingProposer
from tests.support.answers import answer
from tests.support.servers import wait_until


@pytest.fixture(autouse=True)
def idle_at_once(monkeypatch):
    monkeypatch.setattr(worker, "QUIET_SECONDS", 0)


def test_the_log_says_what_the_idle_engine_computes_and_how_to_stop_it(start_engine, monkeypatch, caplog):
    monkeypatch.setattr(worker, "REST_SECONDS", 0)
    with caplog.at_level(logging.INFO), start_engine():
        wait_until(lambda: "bigram table is complete" in caplog.text)
    assert caplog.text.count("--no-bigram-table") == 1


def test_with_the_bigram_table_off_an_idle_engine_computes_nothing(start_engine, monkeypatch):
    fills = []
    monkeypatch.setattr(BigramTable, "fill", lambda table: fills.append(table) or iter(()))
    with start_engine(bigram_table=False) as engine:
        assert answer(engine, [5], "auto").ids == answer(engine, [5]).ids
    assert not fills


def test_idle_work_rests_while_other_programs_need_the_cores_and_requests_go_on(start_engine, monkeypatch):
    asked = threading.Event()
    monkeypatch.setattr(worker, "REST_SECONDS", None)
    monkeypatch.setattr(neighbours.Neighbours, "need_the_cores", lambda self: asked.set() or True)
    with start_engine() as engine:
        assert asked.wait(60) and len(answer(engine, [5], "auto").ids) == 40
        assert engine.status().base_table_filled == 0


@pytest.mark.parametrize(("cores", "others", "needed"), [(4, 0.1, False), (4, 1, True), (2, 2, False), (2, 3, True)])
def test_other_programs_need_the_cores_once_they_use_more_than_are_spare(monkeypatch, cores, others, needed):
    with monkeypatch.context() as patch:
        patch.setattr(neighbours.os, "sched_getaffinity", lambda pid: {0, 1, 2, 3}, raising=False)
        patch.setattr(neighbours, "usable_cores", lambda: cores)
        patch.setattr(neighbours, "_others_seconds", lambda cpus, readings=iter([0, 10 * others]): next(readings))  # noqa: B008
        patch.setattr(neighbours, "time", type("Clock", (), {"monotonic": iter([0, 10]).__next__}))
        assert neighbours.Neighbours().need_the_cores() == needed


def test_a_server_that_has_computed_less_leaves_a_longer_cached_table_alone(start_engine, monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "QUIET_SECONDS", None)
    engine = start_engine()

    def table():
        rows = np.zeros_like(engine.speculator.proposer(RecyclingProposer).bigrams)
        return BigramTable(rows, tmp_path / "table.npy", [5], engine.runner, engine.kv_manager.pool)

    slow, quick = table(), table()
    list(itertools.islice(slow.fill(), 2))
    list(quick.fill())
    slow.save()
    assert 0 < slow.filled < 1 and table().complete
