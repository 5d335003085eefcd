import functools

import pytest
import torch
from hypothesis import settings

from lookup import EngineOptions
from lookup.engine import worker
from lookup.engine.engine import InternalEngine
from lookup.offline.replay import COST_CURVES
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.proposers import bigram_table
from tests.support.models import save_tiny_model

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def no_bigram_table(tmp_path_factory):
    """An engine in this process neither fills a bigram table nor finds one cached, unless its test asks for that.

    Idle work starts on a timer. It would run inside a later test, and through whatever that test has patched.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "QUIET_SECONDS", None)
        patch.setattr(bigram_table, "cache_folder", lambda: tmp_path_factory.mktemp("cache"))
        yield


def with_cheap_nodes(engine):
    """A fixed cost curve, so that `auto` drafts large trees, and the same ones however busy the machine is."""
    engine.drafting.costs = StepCosts.from_formula(COST_CURVES["gpu"], 1024)
    return engine


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by its name in `tests.support.models`."""

    @functools.cache
    def folder(name="llama", dtype=torch.bfloat16):
        return save_tiny_model(tmp_path_factory.mktemp(name), name, dtype)

    return folder


@pytest.fixture
def start_engine(tiny):
    """Starts engines on the CPU, and closes them after the test."""
    engines = []

    def start(model="llama", on_step=None, **options):
        folder = tiny(model) if isinstance(model, str) else model
        engines.append(InternalEngine(folder, EngineOptions(device="cpu", **options), on_step=on_step))
        return with_cheap_nodes(engines[-1])

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture(scope="session")
def engine(tiny):
    with InternalEngine(tiny(), EngineOptions(device="cpu", bigram_table=False)) as shared:
        yield with_cheap_nodes(shared)
