"""What the graphs hold, run on tensors that have no data: anything that reads one, or meets the host's, raises."""

from typing import get_args

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from lookup.models.drafters.spec import Kind
from lookup.runners.cuda import parts
from tests.support.quantized import FORMATS
from tests.support.shapes import make_step, random_model, step_of, steps_with_drafter, with_adapters, with_images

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
        require_device(kernel, arguments, options)
        launches.append(kernel.__name__)

    def run(work, *arguments):
        work(*arguments)
        launches.clear()
        with DeviceOnly():
            work(*arguments)
        return launches

    monkeypatch.setattr(JITFunction, "run", launch)
    return run


@pytest.mark.parametrize(
    ("name", "format", "kernels"),
    [
        ("phi3", None, {"_normalize", "_place_heads", "_attend", "_gate"}),
        ("gemma3-text", "Q4_K", {"_unpack"}),
        ("gemma4", "FP8", {"_unpack"}),
        ("gemma4-moe", None, {"_route", "_multiply", "_combine"}),
        ("qwen3.5-moe", "AWQ", {"_convolve", "_keep", "_gates", "_solve", "_scan", "_multiply"}),
        ("lfm2", None, {"_convolve", "_keep"}),
        ("nemotron-h-moe", None, {"_step_sizes", "_selective_scan", "_gated_norm", "_route", "_squared_relu"}),
    ],
)
def test_the_layers_and_the_head_never_wait_for_the_host(capture, name, format, kernels):
    step = make_step(name, torch.bfloat16, "meta", quantization=FORMATS.get(format), hidden_size=768)
    for bucket in (1, 64, 2048):
        assert set(capture(step.forward, bucket)) >= kernels
    assert capture(step.logits, 0, 8) == ["_multiply"] * bool(format)


def test_images_and_adapters_never_wait_for_the_host_and_launch_nothing_in_a_model_without_them(capture):
    model = random_model("gemma4", FORMATS["Q4_K"], meta=True, hidden_size=768)
    plain = step_of(model, torch.bfloat16, "meta")
    full = step_of(with_images(with_adapters(model, [8, 24])), torch.bfloat16, "meta")
    for bucket in (1, 2048):
        without = set(capture(plain.forward, bucket))
        assert set(capture(full.forward, bucket)) - without == {"_add_features", "_shrink", "_expand"}


@pytest.mark.parametrize("kind", get_args(Kind))
def test_the_taps_and_a_drafters_passes_never_wait_for_the_host(capture, kind):
    target, step = steps_with_drafter(random_model("qwen3.5-moe", meta=True), kind, torch.bfloat16, "meta")
    stores = int(kind != "draft model")
    for bucket in (1, 2048):
        assert capture(target.forward, bucket).count("_store_rows") == stores
        launches = capture(step.forward, bucket)
        assert "_attend" in launches and launches.count("_store_rows") == stores
        assert ("_route" in launches) == (kind == "MTP")
        assert set(capture(step.sample, bucket)) == {"_reduce_blocks", "_sample"}
        if step.drafter.block:
            assert capture(step.project_context, bucket) == ["_place_keys"]


@pytest.mark.parametrize(("rows", "parts"), [(8, 1), (640, 3)])
def test_the_sampler_is_two_launches_for_each_part_of_the_rows_and_never_waits_for_the_host(capture, rows, parts):
    assert capture(make_step("llama", torch.bfloat16, "meta").sample, rows) == [
        "_count",
        *["_reduce_blocks", "_sample"] * parts,
    ]


@pytest.mark.parametrize("format", [None, "Q4_K"])
def test_logits_are_never_rounded_to_the_models_type(capture, format):
    step = make_step("llama", torch.bfloat16, "meta", quantization=FORMATS.get(format), hidden_size=768)
    results = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **(options or {}))
            results.add((result.shape, result.dtype))
            return result

    with Watch():
        step.logits(0, 8)
    assert {dtype for shape, dtype in results if shape == (8, step.model.vocab_size)} == {torch.float32}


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
    gate = parts.gate
    monkeypatch.setattr(parts, "gate", lambda x, *rest: (fault(x), gate(x, *rest))[1])
    with pytest.raises(RuntimeError, match=r"(?i)meta|data-independent|host's memory"):
        capture(make_step("llama", torch.bfloat16, "meta").forward, 8)
