"""Packed weights and experts."""

import dataclasses

import numpy as np
import pytest
import torch

from lookup.models import spec
from lookup.models.matrix import Matrix
from lookup.models.quantized import Quantization
from lookup.runners.cuda.kernels.products import UNPACK_ABOVE, multiply, take_rows
from lookup.runners.cuda.kernels.routing import route
from lookup.runners.cuda.packing import DeviceMatrix
from lookup.runners.cuda.tiling import Limits
from lookup.runners.cuda.weights import Loader
from lookup.runners.validation import cuda_self_check, reference
from lookup.runners.validation.batches import SegmentSpec, make_batch, relative_error
from tests.support.plain_model import PlainModel
from tests.support.quantized import FORMATS, random_quantized
from tests.support.shapes import random_model, step_of

HALF = torch.float16
ROUNDING = 0.001  # of the weights and of the result, to fp16
ODD_SPAN = Quantization("spans of 96", 4, 96, HALF, zero=8)


def noise(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, HALF)


def routed(device, scores, top, real=None):
    """The routes of these scores, and each choice's expert. Nodes after the first `real` are padding."""
    experts = spec.MoE(scores.shape[1], top, router=None, experts=None)
    slots = torch.where(torch.arange(len(scores)) < (real or len(scores)), 0, -1).to(device, torch.int32)
    return route(experts, scores, slots), reference.route(experts, scores)[0].flatten().cpu()


@pytest.mark.parametrize("format", [*FORMATS.values(), ODD_SPAN], ids=lambda format: format.name)
def test_every_format_stays_packed_unpacks_exactly_and_multiplies_alone_and_as_experts(device, format):
    source = Matrix.of(random_quantized(format, 3 * 10, 256 // format.span * format.span + max(32, format.span)))
    matrix = DeviceMatrix.load(source, HALF, device)
    weights = source.floats()
    assert matrix.nbytes == source.bytes(HALF) + 4 * source.rows * format.row_scales
    rows = torch.tensor([29, 0, 7], dtype=torch.int32)
    torch.testing.assert_close(
        take_rows(matrix, rows.to(device), torch.float32).cpu(), weights[rows], rtol=0, atol=1e-7
    )

    x = noise(device, 17, source.columns)
    bias = noise(device, source.rows)
    expected = x.cpu().float() @ weights.T + bias.cpu()
    assert relative_error(multiply(x[:2], matrix, bias).cpu(), expected[:2]) < ROUNDING
    routes, chosen = routed(device, noise(device, 17, 3), top=2)
    expected = expected.view(17, 3, 10)[torch.arange(34) // 2, chosen]
    assert relative_error(multiply(x, matrix, bias, routes).cpu(), expected) < ROUNDING


@pytest.mark.parametrize("rows", [1, UNPACK_ABOVE + 1])
def test_columns_that_the_file_keeps_in_another_order_meet_their_inputs(device, rows):
    order = tuple(np.random.default_rng(0).permutation(128).tolist())
    source = dataclasses.replace(Matrix.of(random_quantized(FORMATS["GPTQ-64"], 40, 128)), order=order)
    matrix = DeviceMatrix.load(source, HALF, device)
    x = noise(device, rows, 128)
    assert relative_error(multiply(x, matrix).cpu(), x.cpu().float() @ source.floats().T) < ROUNDING
    assert torch.equal(take_rows(matrix, torch.arange(40, device=device), torch.float32).cpu(), source.floats())


@pytest.mark.parametrize("rows", [20, 40], ids=["a row for each node", "a row for each choice"])
def test_each_expert_may_have_its_own_order_of_columns(device, rows):
    experts = [Matrix.of(random_quantized(FORMATS["GPTQ-64"], 10, 192, seed)) for seed in range(3)]
    experts = [dataclasses.replace(each, order=tuple(torch.randperm(192).tolist())) for each in experts]
    matrix = DeviceMatrix.load(Matrix.stack_experts(experts), HALF, device)
    x = noise(device, rows, 192)
    routes, chosen = routed(device, noise(device, 20, 3), top=2, real=19)
    every = torch.stack([x.cpu().float() @ each.floats().T for each in experts], 1)
    expected = every[torch.arange(40) * rows // 40, chosen]
    assert relative_error(multiply(x, matrix, None, routes)[:38].cpu(), expected[:38]) < ROUNDING


@pytest.mark.parametrize("format", ["Q4_K", "NVFP4", "FP8"])
def test_a_product_that_is_split_over_its_columns_takes_its_bias_once_and_always_gives_the_same(device, format):
    source = Matrix.of(random_quantized(FORMATS[format], 2 * 35, 13 * 256))  # The last split is the shortest.
    matrix = DeviceMatrix.load(source, HALF, device)
    x = noise(device, 2, source.columns)
    bias = 5 * noise(device, source.rows)
    expected = x.cpu().float() @ source.floats().T + bias.cpu()
    actual = multiply(x, matrix, bias, programs=264)
    assert relative_error(actual.cpu(), expected) < ROUNDING
    assert torch.equal(multiply(x[1:], matrix, bias, programs=264), actual[1:])
    routes, chosen = routed(device, noise(device, 2, 2), top=1)
    expected = expected.view(2, 2, 35)[torch.arange(2), chosen]
    assert relative_error(multiply(x, matrix, bias, routes, programs=264).cpu(), expected) < ROUNDING


def test_scales_are_found_in_a_view_that_starts_inside_a_word(device):
    source = Matrix.of(random_quantized(FORMATS["Q4_0"], 4, 32))
    matrix = DeviceMatrix.load(source, HALF, device).rows_from(1, source.rows - 1)
    assert torch.equal(take_rows(matrix, torch.arange(3, device=device), torch.float32).cpu(), source.floats()[1:])


def test_linears_are_fused_only_where_their_formats_agree(device):
    matrices = [Matrix.of(random_quantized(FORMATS[name], 16, 256, seed)) for seed, name in enumerate(["Q4_K"] * 2)]
    matrices += [Matrix.of(random_quantized(FORMATS["Q6_K"], 16, 256)), Matrix.of(noise("cpu", 8, 256))]
    projection = Loader(HALF, device).projection(*map(spec.Linear, matrices))
    x = noise(device, 2, 256)
    assert [product.sizes for product in projection.products] == [[16, 16], [16], [8]]
    for result, matrix in zip(projection(x), matrices, strict=True):
        assert relative_error(result.cpu(), x.cpu().float() @ matrix.floats().T) < ROUNDING


def test_each_chosen_expert_is_listed_as_active_once_and_padding_activates_none(device):
    scores = -torch.arange(8.0).repeat(150, 1)
    scores[:5, 6] = 1
    scores[140:, 7] = 1
    routes, chosen = routed(device, scores.to(device, HALF), top=2, real=140)
    assert routes.counts.tolist() == [3, 140, 135, 0, 0, 0, 0, 5, 0]
    assert sorted(routes.active[:3].tolist()) == [0, 1, 6]
    # These experts have far more rows than an even share, so their programs take several tiles.
    weights = noise("cpu", 8 * 20, 32)
    x = noise(device, 300, 32)
    expected = (x.cpu().float() @ weights.float().T).view(300, 8, 20)[torch.arange(300), chosen]
    actual = multiply(x, DeviceMatrix.load(Matrix.of(weights), HALF, device), None, routes)
    assert relative_error(actual[:280].cpu(), expected[:280]) < ROUNDING


def test_scores_that_overflowed_still_choose_distinct_experts_that_exist(device):
    scores = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5, [torch.inf] * 5])
    routes, _ = routed(device, scores.to(device, HALF), top=3)
    assert routes.counts.tolist() == [3, 3, 3, 3, 0, 0]


@pytest.mark.parametrize(("name", "format"), [("gpt-oss", "MXFP4"), ("gemma4", "Q5_0")])
def test_a_quantized_model_passes_the_self_check_and_matches_the_reference(device, name, format):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 32}
    entries = {"hidden_size_per_layer_input": 8} if name == "gemma4" else {}
    model = random_model(name, FORMATS[format], **sizes, **entries)
    dtype = HALF if device == "cuda" else torch.float32
    step = step_of(model, dtype, device, Limits(16, 4, 300, 16))
    batch = make_batch([SegmentSpec([], 12)], range(12), 32)
    cuda_self_check.check_batches(step, [batch])
    step.forward(16)
    expected = PlainModel(model).logits(batch.tokens)
    assert relative_error(step.logits(0, 12).cpu(), expected) < (0.04 if device == "cuda" else 1e-4)
