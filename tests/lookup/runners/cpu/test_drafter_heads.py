import functools

import numpy as np
import pytest
import torch

from lookup.models.spec import KeyValues
from lookup.runners.cpu import builder, shortlist
from lookup.runners.cpu.pool import slot_bytes
from lookup.runners.memory import drafter_weight_bytes
from lookup.runners.validation.batches import relative_error
from tests.support.batches import open_runner
from tests.support.drafter_steps import check_against_reference, drive, open_pair
from tests.support.drafters import KINDS, VARIANTS, describe_pair, save_tiny_pair
from tests.support.models import VOCAB_SIZE
from tests.support.oracles import HIDDEN


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return functools.cache(lambda kind: save_tiny_pair(tmp_path_factory.mktemp("pair"), kind))


@pytest.mark.parametrize("kind", [*KINDS, *VARIANTS])
def test_a_drafter_matches_its_reference_and_changes_no_bit_of_its_target(pairs, kind):
    pair = pairs(kind)
    trace = check_against_reference(open_pair(pair, "cpu"), pair)
    assert torch.equal(trace.target_logits, drive(open_runner(pair.target, "cpu")).target_logits)


@pytest.mark.parametrize("kind", ["gated DSpark", "EAGLE-3"])
def test_a_quantized_target_is_bit_identical_too_and_its_head_stays_close(pairs, kind):
    pair = pairs(kind)
    trace = drive(open_pair(pair, "cpu", quantization="q8_0"))
    assert torch.equal(trace.target_logits, drive(open_runner(pair.target, "cpu", quantization="q8_0")).target_logits)
    exact = drive(open_pair(pair, "cpu"))
    guessed, exactly = (torch.stack([guess.logits for guess in each.guesses]) for each in (trace, exact))
    assert relative_error(guessed, exactly) < 0.1


@pytest.mark.parametrize("kind", ["MTP", "DSpark"])
def test_with_every_other_token_as_rare_a_shortlist_ranks_as_the_full_head_does(pairs, kind, monkeypatch):
    exact_guesses = drive(open_pair(pairs(kind), "cpu")).guesses
    monkeypatch.setattr(shortlist, "FREQUENT_ROWS", 40)
    monkeypatch.setattr(shortlist, "SPECIAL_ROWS", 8)
    monkeypatch.setattr(shortlist, "LEAST_HEAD_SHARE", 0)
    runner = open_pair(pairs(kind), "cpu")
    assert runner.drafter.shortlist.shape == (VOCAB_SIZE,) and runner.drafter.shortlist.sum() == 48
    guesses = drive(runner, rare_tokens=np.flatnonzero(~runner.drafter.shortlist)).guesses
    for guess, exact in zip(guesses, exact_guesses, strict=True):
        assert guess.logits.shape == (48,) and guess.tokens.tolist() == exact.tokens.tolist()
        np.testing.assert_allclose(guess.logprobs, exact.logprobs, atol=0.03)


@pytest.mark.parametrize("kind", ["MTP with experts", "assistant", "gated DSpark", "EAGLE-3"])
def test_all_of_a_heads_memory_is_counted_and_nothing_is_packed_twice(pairs, kind, monkeypatch):
    _, target, drafter = describe_pair(pairs(kind))
    packed = []
    pack = builder.pack
    monkeypatch.setattr(builder, "pack", lambda matrix, *more: packed.append(matrix) or pack(matrix, *more))
    alone = open_runner(pairs(kind).target, "cpu")
    targets_bytes = sum(matrix.bytes(torch.bfloat16) for matrix in packed)
    packed.clear()
    runner = open_pair(pairs(kind), "cpu")
    added = sum(matrix.bytes(torch.bfloat16) for matrix in packed) - targets_bytes
    assert added == drafter_weight_bytes(drafter, target, torch.bfloat16)
    own = [] if kind == "assistant" else drafter.model.find(KeyValues)
    assert runner.slot_bytes - alone.slot_bytes == 4 * HIDDEN + sum(slot_bytes(kv, torch.float32) for kv in own)
