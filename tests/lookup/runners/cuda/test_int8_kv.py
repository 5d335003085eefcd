"""A KV cache in int8, with a scale for each token and head."""

import dataclasses

import numpy as np
import pytest
import torch

from lookup.models import spec
from lookup.progress import silent
from lookup.runners.base import KVCacheSpec
from lookup.runners.cuda.backend import open_backend
from lookup.runners.cuda.graphs import capture_graphs
from lookup.runners.cuda.kernels import kv_rows
from lookup.runners.cuda.kernels.heads import place_keys
from lookup.runners.cuda.tiling import Limits
from lookup.runners.validation import cuda_drafter_checks, cuda_kernel_checks, cuda_self_check
from lookup.runners.validation.batches import SegmentSpec, bushy_draft, make_batch
from lookup.runners.validation.comparison import compare, trace
from lookup.runners.validation.cuda_drafter_checks import DrafterKernelChecks
from lookup.runners.validation.cuda_kernel_checks import SelfCheckError
from tests.support.batches import open_runner
from tests.support.models import WINDOW, reference_model
from tests.support.shapes import random_model, step_of, steps_with_drafter

SLOTS = np.random.default_rng(0).permutation(800)
LIMITS = Limits(nodes=16, segments=4, context=300, programs=8)


def int8_step(device, name="llama", **settings):
    return step_of(random_model(name, num_hidden_layers=1, **settings), torch.float16, device, LIMITS, torch.int8)


def tree_and_prompt():
    return make_batch([SegmentSpec(SLOTS[::-1][:280], 1, bushy_draft(5)), SegmentSpec([], 3)], SLOTS, 50)


def test_each_row_is_rounded_to_its_own_scale_and_padding_writes_nothing(device):
    step = int8_step(device, head_dim=12, num_key_value_heads=2)
    [a] = step.model.find(spec.Attention)
    [pool] = step.pools.tensors()
    rows = torch.randn(2, 3, 2, 12, generator=torch.Generator().manual_seed(0)).half()
    rows[:, 0, 0] *= 1000
    rows[:, 0, 1] = 0
    slots = torch.tensor([7, -1, 2], dtype=torch.int32, device=device)
    place_keys(a, list(rows.flatten(2).to(device)), None, slots, pool)
    written = rows[:, [0, 2]].float()
    scales = written.abs().amax(-1, keepdim=True) / 127
    expected = torch.zeros(2, 800, 2, 12)
    expected[:, [7, 2]] = (written / scales).nan_to_num().round() * scales
    torch.testing.assert_close(kv_rows.as_floats(a.kv, pool).cpu(), expected)


def test_an_8b_models_slot_takes_little_more_than_half():
    step = int8_step("meta", head_dim=128, num_attention_heads=8, num_key_value_heads=8, hidden_size=64)
    assert step.pools.kv_cache_spec.slot_bytes == 2 * 8 * (128 + 4) == step.pools.tensors()[0].nbytes // 800


@pytest.mark.parametrize(("name", "head_dim"), [("llama", 128), ("mistral", 10)])
def test_the_kernels_match_the_reference_in_splits_and_windows(device, name, head_dim):
    cuda_self_check.check_batches(int8_step(device, name, head_dim=head_dim), [tree_and_prompt()])


@pytest.mark.parametrize(("kernel", "blamed"), [("place_heads", "RoPE"), ("attend", "attention")])
def test_the_self_check_catches_a_wrong_level_or_scale(device, monkeypatch, kernel, blamed):
    step = int8_step(device)
    [pool] = step.pools.tensors()
    right = getattr(cuda_kernel_checks, kernel)

    def with_levels_two_off(*arguments):
        queries = right(*arguments)
        pool[..., :8] ^= 2
        return queries

    def with_other_slots_scales(*arguments):
        pool[..., -4:] = pool[..., -4:].roll(1, 1)
        return right(*arguments)

    wrong = with_levels_two_off if kernel == "place_heads" else with_other_slots_scales
    monkeypatch.setattr(cuda_kernel_checks, kernel, wrong)
    with pytest.raises(SelfCheckError, match=f"The {blamed} kernel differs"):
        cuda_self_check.check_batches(step, [make_batch([SegmentSpec(SLOTS[::-1][:20], 2)], SLOTS, 50)])


def test_the_graphs_pass_the_self_check_and_leave_the_pool_empty(device):
    step = int8_step(device, num_key_value_heads=1)
    backend = open_backend(step.hidden.device)
    cuda_self_check.check_graphs(step, capture_graphs(step, backend, silent), backend)
    assert not step.pools.tensors()[0].any()


@pytest.mark.parametrize("kind", ["assistant", "DFlash"])
def test_a_drafter_passes_the_self_check(device, kind):
    model = random_model("llama", num_hidden_layers=1, num_key_value_heads=1)
    limits = dataclasses.replace(LIMITS, programs=2)
    _, step = steps_with_drafter(model, kind, torch.float16, device, limits, kv_dtype=torch.int8)
    assert {step.pools.kv[kv].dtype for kv in step.model.find(spec.KeyValues)} == {torch.int8}
    batch = make_batch([SegmentSpec(SLOTS[::-1][:70], 3)], SLOTS, 50)
    cuda_self_check.check_batches(step, [batch], DrafterKernelChecks(step, window=1000))
    backend = open_backend(step.hidden.device)
    graphs = capture_graphs(step, backend, silent, step.project_context if step.drafter.block else None)
    cuda_drafter_checks.check_graphs(step, graphs, backend)


def test_a_model_with_window_slots_stays_near_transformers(tiny, settings, unchecked):
    runner = open_runner(tiny("gemma4"), "cuda", kv_cache_dtype="int8", **settings)
    assert runner.pool_size.kv_cache_spec == KVCacheSpec(2 * 48, 2 * 32, WINDOW)  # two heads of 16, and two of 8
    result = compare(trace(runner), reference_model(tiny("gemma4")), torch.bfloat16)  # which has 8 bits too
    assert result.passed, result
