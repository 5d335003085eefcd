import pytest
import torch

from lookup.models.gguf.halves import join_halves
from lookup.models.matrix import Matrix
from lookup.models.spec import Linear
from lookup.models.transforms.fuse import fuse_linears
from tests.support.quantized import FORMATS, random_quantized


@pytest.mark.parametrize("run", [1, 3], ids=["alternating", "by expert"])
@pytest.mark.parametrize("formats", [["Q4_K"], ["Q4_K", "Q6_K"]], ids=str)
def test_gate_and_up_experts_keep_their_own_formats_and_values(formats, run):
    gate = Matrix.of(random_quantized(FORMATS[formats[0]], 2 * 3, 256, seed=1))
    up = Matrix.of(random_quantized(FORMATS[formats[-1]], 2 * 3, 256, seed=2))
    whole = join_halves(gate, up, run)
    expected = torch.stack([half.floats().view(-1, run, 256) for half in (gate, up)], 1).flatten(0, 2)
    assert torch.equal(whole.floats(), expected)
    assert torch.equal(whole.split(11, 1)[1].floats(), expected[-1:])
    halves = whole.split(run, run)
    for half, original in zip(halves, (gate, up), strict=True):
        assert half.format == original.format and torch.equal(half.floats(), original.floats())
    fused = fuse_linears([Linear(half) for half in halves], experts=2)
    assert [each.matrix.format.name for each in fused] == formats
