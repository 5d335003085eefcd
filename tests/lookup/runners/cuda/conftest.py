import importlib.util

import pytest

from lookup import EngineOptions
from lookup.engine.engine import InternalEngine
from lookup.offline.replay import COST_CURVES
from lookup.spec_decode.costs import StepCosts
from tests.support.batches import open_runner

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def interpreted(monkeypatch):
    from tests.support.interpreter import interpret

    with interpret(monkeypatch):
        yield


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.triton), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this runs under the interpreter, and again on a GPU where there is one."""
    if request.param == "cpu":
        request.getfixturevalue("interpreted")
    return request.param


@pytest.fixture
def settings(device, monkeypatch):
    monkeypatch.setattr("lookup.models.checkpoint._OVERFLOW_FLOAT16", ())  # A tiny Gemma doesn't.
    dtype = "float16" if device == "cuda" else "float32"
    return {"device": device, "dtype": dtype, "max_num_seqs": 4, "kv_cache_gib": 0.002}


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the self-check, which takes the interpreter seconds and has tests of its own."""
    monkeypatch.setattr("lookup.runners.validation.cuda_self_check.check_kernels", lambda step: None)
    monkeypatch.setattr("lookup.runners.validation.cuda_self_check.check_graphs", lambda *arguments: None)
    for check in ("check_kernels", "check_graphs"):
        monkeypatch.setattr(f"lookup.runners.validation.cuda_drafter_checks.{check}", lambda *arguments: None)


@pytest.fixture
def start(tiny, settings, unchecked, monkeypatch):
    """Starts an engine on a GPU's cost curve, so that `auto` drafts as it would there."""
    costs = StepCosts.from_formula(COST_CURVES["gpu"], 2048)
    monkeypatch.setattr("lookup.engine.builder.measure_costs", lambda *arguments: costs)

    def engine(model="llama", on_step=None):
        return InternalEngine(tiny(model), EngineOptions(runner="cuda", speculation="off", **settings), on_step=on_step)

    return engine


@pytest.fixture
def runner(tiny, settings, unchecked):
    return open_runner(tiny(), "cuda", **settings)
