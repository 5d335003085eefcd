"""What the graphs hold, run on tensors that have no data: anything that reads one, or meets the host's, raises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from lookup.runners.cuda import step as step_module
from lookup.runners.sampler import VARIANTS
from tests.support.shapes import make_step

pytestmark = pytest.mark.triton


def require_device(what, *values):
    if any(isinstance(value, torch.Tensor) and not value.is_meta and value.ndim for value in tree_leaves(values)):
        raise RuntimeError(f"{what} uses the host's memory")


class DeviceOnly(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        results = operation(*arguments, **(options or {}))
        require_device(operation, arguments, options, results)
        return results


@pytest.fixture
def capture(monkeypatch):
    """Runs one graph's work as a capture does, after a warm-up, and returns its kernel launches."""
    launches = []

    def launch(kernel, *arguments, grid, **options):
        require_device(kernel, arguments)
        launches.append(kernel.__name__)

    def run(work, *arguments):
        work(*arguments)
        launches.clear()
        with DeviceOnly():
            work(*arguments)
        return launches

    monkeypatch.setattr(JITFunction, "run", launch)
    return run


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "phi3"])
def test_the_layers_never_wait_for_the_host(capture, kind):
    step = make_step(kind, torch.bfloat16, "meta")
    for bucket in step.feed.limits.buckets:
        assert set(capture(step.forward, bucket)) >= {"_add_norm", "_place_heads", "_attend", "_gate"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_sampler_never_waits_for_the_host(capture, variant):
    assert capture(make_step("llama", torch.bfloat16, "meta").draw, 8, variant) == []


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda x: x.max().item(), id="item"),
        pytest.param(lambda x: x.cpu(), id="read-back"),
        pytest.param(lambda x: 1 if x.isnan().any() else 0, id="branch"),
        pytest.param(lambda x: x[x > 0], id="boolean index"),
        pytest.param(lambda x: x.nonzero(), id="nonzero"),
        pytest.param(lambda x: torch.arange(3).to(x.device), id="upload"),
    ],
)
def test_an_added_sync_or_data_dependent_shape_is_caught(capture, monkeypatch, fault):
    gate = step_module.gate
    monkeypatch.setattr(step_module, "gate", lambda x: (fault(x), gate(x))[1])
    with pytest.raises(RuntimeError, match=r"(?i)meta|data-independent|host's memory"):
        capture(make_step("llama", torch.bfloat16, "meta").forward, 8)
