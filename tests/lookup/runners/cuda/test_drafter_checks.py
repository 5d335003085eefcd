"""The self-check of a drafter: on right kernels, on wrong ones, and on weights that give NaN."""

import dataclasses

import numpy as np
import pytest
import torch

from lookup.models import spec
from lookup.progress import silent
from lookup.runners.cuda import drafter_step, hidden_states
from lookup.runners.cuda.backend import open_backend
from lookup.runners.cuda.graphs import capture_graphs
from lookup.runners.cuda.tiling import Limits
from lookup.runners.validation import cuda_drafter_checks, cuda_kernel_checks, cuda_self_check
from lookup.runners.validation.batches import SegmentSpec, make_batch
from lookup.runners.validation.cuda_drafter_checks import DrafterKernelChecks
from lookup.runners.validation.cuda_kernel_checks import SelfCheckError
from tests.support.shapes import random_model, steps_with_drafter, with_adapters, with_images

SLOTS = np.random.default_rng(0).permutation(800)
LIMITS = Limits(nodes=64, segments=4, context=300, programs=4)


def steps(device, kind, **more):
    model = random_model("llama", num_hidden_layers=1, num_key_value_heads=1)
    return steps_with_drafter(model, kind, torch.float16, device, LIMITS, **more)


def check_kernels(step, parts=((70, 5), (0, 2))):
    batch = make_batch([SegmentSpec(SLOTS[::-1][:context], trunk) for context, trunk in parts], SLOTS, 50)
    cuda_self_check.check_batches(step, [batch], DrafterKernelChecks(step, window=1000))


def check_graphs(step):
    backend = open_backend(step.hidden.device)
    graphs = capture_graphs(step, backend, silent, step.project_context if step.drafter.block else None)
    cuda_drafter_checks.check_graphs(step, graphs, backend)


def with_attention(**changes):
    def change(drafter):
        [layer] = drafter.model.layers[:1]
        [branch] = layer.blocks[0].branches
        block = spec.Block((dataclasses.replace(branch, part=dataclasses.replace(branch.part, **changes)),))
        model = dataclasses.replace(drafter.model, layers=(spec.Layer((block, *layer.blocks[1:])),))
        return dataclasses.replace(drafter, model=model)

    return change


@pytest.mark.parametrize("kind", ["draft model", "assistant", "DSpark", "EAGLE-3"])
def test_right_kernels_and_graphs_pass(device, kind):
    _, step = steps(device, kind, change=with_attention())
    check_kernels(step)
    check_graphs(step)


@pytest.mark.parametrize("kind", ["MTP", "DFlash"])
def test_a_drafter_takes_three_rope_axes_and_neither_images_nor_adapters(device, kind):
    model = with_images(with_adapters(random_model("llama", num_hidden_layers=1, num_key_value_heads=1), [3]))
    target, step = steps_with_drafter(model, kind, torch.float16, device, LIMITS)
    batch = make_batch([SegmentSpec(SLOTS[-9:], 6)], SLOTS, 50)
    batch = dataclasses.replace(cuda_self_check.with_optional_inputs(batch, target.model), images=None)
    assert batch.rope_positions.shape == (3, 6) and batch.segments[0].adapter == 0
    cuda_self_check.check_batches(step, [batch], DrafterKernelChecks(step, window=1000))
    assert not any(product.low_ranks for product in step.decoder.products)


@pytest.mark.parametrize("window", [None, 3, 70])
def test_a_block_sees_all_of_itself_across_tiles_and_splits_and_the_context_in_its_window(device, window):
    _, step = steps(device, "DFlash", change=with_attention(narrower_window=window))
    check_kernels(step, [(290, 3), (120, 20)])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_weights_that_give_nan_pass(device):
    def poisoned(drafter):
        drafter.model.norm.weight.fill_(torch.nan)
        drafter.taps.output_norm.weight.fill_(torch.nan)
        return drafter

    _, step = steps(device, "DFlash", change=poisoned)
    check_kernels(step)
    check_graphs(step)


def causal(attend):
    return lambda a, *rest: attend(dataclasses.replace(a, causal=True), *rest)


def unrotated(place_keys):
    return lambda a, projected, rotations, *rest: place_keys(a, projected, None, *rest)


def storing_padding(store_rows):
    return lambda x, norm, store, slots: store_rows(x, norm, store, slots.where(slots >= 0, 801))


@pytest.mark.parametrize(
    ("module", "name", "corrupt", "message"),
    [
        (cuda_kernel_checks, "attend", causal, "drafter's attention kernel differs"),
        (cuda_drafter_checks, "place_keys", unrotated, "context's RoPE kernel differs"),
        (cuda_drafter_checks, "store_rows", storing_padding, "slots that are not its nodes'"),
    ],
)
def test_a_wrong_kernel_is_caught(device, monkeypatch, module, name, corrupt, message):
    monkeypatch.setattr(module, name, corrupt(getattr(module, name)))
    with pytest.raises(SelfCheckError, match=message):
        check_kernels(steps(device, "DFlash")[1])


def test_a_graph_that_froze_a_value_of_the_host_is_caught(device, monkeypatch):
    calls = iter(range(1, 10**6))
    store_rows = hidden_states.store_rows
    monkeypatch.setattr(hidden_states, "store_rows", lambda x, norm, *rest: store_rows(x * next(calls), None, *rest))
    with pytest.raises(SelfCheckError, match="drafter's graph for 1 tokens differs"):
        check_graphs(steps(device, "MTP")[1])


def test_a_wrong_ranking_is_caught(device, monkeypatch):
    sample_from = drafter_step.DrafterStep._sample_from
    monkeypatch.setattr(
        drafter_step.DrafterStep,
        "_sample_from",
        lambda step, logits, first: sample_from(step, logits.roll(1, 1), first),
    )
    with pytest.raises(SelfCheckError, match="ranking of 1 rows differs"):
        check_graphs(steps(device, "EAGLE-3")[1])


def test_the_targets_graph_must_write_the_hidden_states_in_the_pools_last_slots(device, monkeypatch):
    store_rows = hidden_states.store_rows
    batches = cuda_self_check._batches
    monkeypatch.setattr(cuda_self_check, "_batches", lambda step, in_place: list(batches(step, in_place))[:1])
    monkeypatch.setattr(hidden_states, "store_rows", lambda *inputs: store_rows(*inputs[:3], inputs[3].clamp(max=999)))
    target, _ = steps(device, "MTP")
    target.pools.allocate(slots=2000, window_slots=0, states=0)
    backend = open_backend(target.hidden.device)
    with pytest.raises(SelfCheckError, match="A hidden state from the graph"):
        cuda_self_check.check_graphs(target, capture_graphs(target, backend, silent), backend)
