import pytest

from lookup.models.matrix import Matrix
from lookup.models.quantize import Q4_0, Q6_0
from lookup.models.spec import KeyValues, MoE
from lookup.models.transforms import requantize
from lookup.runners.validation.batches import relative_error
from tests.support.drafters import describe_pair, save_tiny_pair


@pytest.fixture(autouse=True)
def small_matrices_count(monkeypatch):
    monkeypatch.setattr(requantize, "_LEAST_WEIGHTS", 1)


@pytest.mark.parametrize("kind", ["draft model", "MTP with experts", "assistant"])
def test_only_a_drafters_layers_get_six_bits_and_it_still_shares_what_it_shared(tmp_path, kind):
    _, _, before = describe_pair(save_tiny_pair(tmp_path, kind))
    after = requantize.requantize_layers(before, requantize.guessing_format(before))
    kept = {before.model.embedding, before.model.head, *(moe.router.matrix for moe in before.model.find(MoE))}
    assert after.model.find(KeyValues) == before.model.find(KeyValues)
    for old, new in zip(before.model.find(Matrix), after.model.find(Matrix), strict=True):
        if old in kept:
            assert new is old
        else:
            assert new.format == Q6_0 and relative_error(new.floats(), old.floats()) < 0.04


def test_fewer_bits_are_left_as_they_are(tmp_path):
    _, _, before = describe_pair(save_tiny_pair(tmp_path, "draft model"), "q4_0")
    formats = [matrix.format for matrix in requantize.requantize_layers(before, Q6_0).model.find(Matrix)]
    assert Q4_0 in formats and Q6_0 not in formats
