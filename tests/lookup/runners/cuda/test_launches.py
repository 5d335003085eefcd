"""How many programs the kernels launch on an H100, in the shapes of published models."""

import math

import pytest
import torch
from triton.runtime.jit import JITFunction

from tests.support.compiler import SHAPES
from tests.support.quantized import FORMATS
from tests.support.shapes import H100, make_step

pytestmark = pytest.mark.triton


@pytest.fixture
def launches(monkeypatch):
    def record(shape, bucket, format=None, **changes):
        """Each launch of a step: its kernel's name and its programs."""
        name, sizes = SHAPES[shape]
        step = make_step(name, torch.bfloat16, "meta", H100, FORMATS.get(format), **{**sizes, **changes})
        found = []

        def run(kernel, *, grid, **options):
            found.append((kernel.__name__, math.prod(grid)))

        monkeypatch.setattr(JITFunction, "run", run)
        step.forward(bucket)
        return found

    return record


@pytest.mark.parametrize(("bucket", "programs"), [(1, [384, 512, 896, 512]), (32, [192, 256, 448, 256])])
@pytest.mark.parametrize("format", ["FP8", "AWQ"])
def test_every_quantized_product_of_an_8b_model_has_programs_for_all_132_processors(launches, format, bucket, programs):
    found = launches("ministral-3-8b", bucket, format, intermediate_size=14336, num_hidden_layers=1)
    assert [count for name, count in found if name == "_multiply"] == programs  # QKV, output, gate and up, down
    assert [name for name, _ in found].count("_add_splits") == 3


@pytest.mark.parametrize("heads", [32, 48])
@pytest.mark.parametrize("bucket", [1, 16, 2048])
def test_the_delta_rule_launches_one_nearly_full_wave(launches, bucket, heads):
    found = launches("qwen3.5-35b", bucket, linear_num_value_heads=heads, num_experts=8)
    programs = dict(found)
    assert programs["_solve"] == min(H100.programs, bucket * heads)
    assert programs["_scan"] == (H100.programs if bucket > 1 else {32: 256, 48: 192}[heads])
