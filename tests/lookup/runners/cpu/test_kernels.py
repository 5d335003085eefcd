"""Each kernel beside a reference implementation."""

import numba
import numpy as np
import pytest
import torch

from lookup.models import spec
from lookup.models.matrix import Matrix
from lookup.runners.base import ForwardBatch, KVCacheSpec, PoolSize, RunnerOptions, Segment
from lookup.runners.cpu import experts, simd
from lookup.runners.cpu.attention import SPAN
from lookup.runners.cpu.attention_layers import AttentionLayers
from lookup.runners.cpu.buffers import Scratch
from lookup.runners.cpu.products import GROUP
from lookup.runners.cpu.ranking import rank
from lookup.runners.cpu.rows import GateHeads, gate_heads
from tests.support import plain_model
from tests.support.batches import path_to
from tests.support.operations import Bench

rng = np.random.default_rng(0)


def noise(*shape):
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def on_arrays(function):
    @numba.njit
    def in_place(x):
        for i in range(0, len(x), simd.LANES):
            simd.store(x, i, function(simd.load(x, i)))
        return x

    return in_place


def test_exp_is_accurate_and_vanishes_exactly():
    exp = on_arrays(simd.exp)
    x = np.linspace(-59, 87, 4096, dtype=np.float32)
    np.testing.assert_allclose(exp(x.copy()), np.exp(x.astype(np.float64)), rtol=2e-7)
    assert not exp(np.array([-np.inf, -61, -1e30, -200] * 4, np.float32)).any()


def test_exp2_is_accurate_vanishes_exactly_and_keeps_nan():
    exp2 = on_arrays(simd.exp2)
    x = np.linspace(-85, 0, 4096, dtype=np.float32)
    np.testing.assert_allclose(exp2(x.copy()), np.exp2(x.astype(np.float64)), rtol=3e-7)
    np.testing.assert_equal(exp2(np.array([-np.inf, -87, 0, np.nan] * 4, np.float32)), [0, 0, 1, np.nan] * 4)


@pytest.mark.parametrize("size", [8, 256, 1000])
def test_rank_is_the_top_of_the_log_softmax(size):
    logits = 5 * noise(3, size).numpy()
    tokens = np.empty((3, 8), np.int64)
    logprobs = np.empty((3, 8), np.float32)
    rank(logits, tokens, logprobs)
    expected = torch.from_numpy(logits).log_softmax(-1).topk(8)
    assert tokens.tolist() == expected.indices.tolist()
    np.testing.assert_allclose(logprobs, expected.values, atol=1e-5)


def test_a_norm_works_on_each_part_of_a_row():
    x = noise(3, 80)
    norm = spec.Norm(noise(37), 0.01)
    bench = Bench(3)
    normed = bench.result(bench.builder.norm("y", bench.given(x), norm, parts=2, apart=40), 74)
    torch.testing.assert_close(normed, plain_model.norm(x.view(3, 2, 40)[..., :37], norm).flatten(1))


@pytest.mark.parametrize("activation", [spec.SILU, spec.GELU, spec.Activation(slope=1.702, limit=7.0, shift=1.0)])
def test_activations(activation):
    gate = 8 * noise(3, 37)
    up = 8 * noise(3, 37)
    bench = Bench(3)
    result = bench.result(bench.builder.activate(bench.given(gate), bench.given(up), 37, activation), 37)
    torch.testing.assert_close(result, plain_model.activate(activation, gate, up))


def test_a_head_of_any_size_can_have_one_gate():
    x = noise(3, 4 * 11)
    gates = 40 * noise(3, 4)
    bench = Bench(3)
    gated = bench.builder.by_row(gate_heads, GateHeads(bench.given(x), bench.given(gates), heads=4, head_dim=11))
    torch.testing.assert_close(bench.result(gated, 44), x * gates.sigmoid().repeat_interleave(11, dim=1))


@pytest.mark.parametrize(("groups", "top_groups", "normalized"), [(1, 1, True), (4, 2, True), (6, 2, False)])
def test_the_sigmoid_router_chooses_within_the_best_groups(groups, top_groups, normalized):
    scores = 2 * noise(50, 12)
    routing = spec.SigmoidRouting(noise(12) - 2, groups, top_groups)  # No masked expert may beat a negative score.
    moe = spec.MoE(12, 3, None, None, normalized, scales=noise(12), sigmoid=routing)
    bench = Bench(50)
    chosen = bench.space.buffer(bench.rows, 3, dtype=np.int32)
    weights = bench.space.buffer(bench.rows, 3)
    route = experts.Route(chosen, weights, bench.given(scores), moe.scales.numpy(), normalized)
    operation = experts.RouteBySigmoid.of(route, routing)
    bench.builder.program.add_by_row(experts.route_by_sigmoid, operation, bench.rows)
    expected_chosen, expected_weights = plain_model.route(moe, scores)
    torch.testing.assert_close(bench.result(weights, 3), expected_weights)
    assert bench.space.read(chosen).tolist() == expected_chosen.tolist()


def test_each_active_expert_is_one_group_with_all_its_rows():
    chosen = np.array([[4, 1], [1, 6], [4, 1]], np.int32)
    bench = Bench(3)
    groups = np.zeros(8, GROUP)
    rows = np.zeros(6, np.int32)
    pairs = np.zeros_like(chosen)
    active = np.zeros(1, np.int64)
    operation = experts.Sort(groups, active, rows, pairs, chosen, Scratch((8,), np.int64))
    bench.builder.program.add(experts.sort, operation, bench.space.count(1))
    bench.result(bench.given(noise(3, 1)), 1)
    assert groups[: active[0]].tolist() == [(1, 0, 3), (4, 3, 5), (6, 5, 6)]
    assert rows.tolist() == [0, 1, 2, 0, 2, 1]
    assert pairs.tolist() == [[3, 0], [1, 5], [4, 2]]


def as_stored(heads, dtype):
    if dtype != torch.int8:
        return heads.to(dtype).float()
    scales = heads.abs().amax(-1, keepdim=True) / 127
    return (heads / scales).round() * scales


def attend(x, known, parents, window, dtype, causal=True):
    """Three heads on one KV head of 44. x is the queries, keys and values. The last nodes are a tree."""
    query, key, value = map(spec.Linear, Matrix.of(torch.eye(220)).split(132, 44, 44))
    part = spec.Attention(3, spec.KeyValues(1, 44, window), 0.2, query, key, value, query, None, causal=causal)
    model = spec.Model(None, (spec.Layer((spec.Block((spec.Branch(None, part),)),)),), None, None)
    options = RunnerOptions(torch.device("cpu"), None, 1, 999, 1, None)
    size = PoolSize(KVCacheSpec(1), 999, 999)
    bench = Bench(len(x))
    links = bench.space.buffer(bench.rows, dtype=np.int32)
    layers = AttentionLayers(bench.builder, links, model, size, options, dtype)
    inputs = bench.given(x)
    out = layers.add(part, inputs)
    slots = rng.permutation(999)[: len(x)]
    for first, new, trunk in [(0, list(range(-1, known - 1)), known), (known, parents, 2 if causal else len(parents))][
        not known :
    ]:
        positions = np.array([first - 1 + len(path_to(node, new, new)) for node in range(len(new))])
        segment = Segment(0, slots[:first], 0, len(new), trunk)
        bench.space.fill(links, new)
        bench.space.read(inputs)[:, :220] = x[first : first + len(new)]
        layers.set_inputs(ForwardBatch(None, positions, slots[first : first + len(new)], None, (segment,), None))
        result = bench.result(out, 132)
    return result


@pytest.mark.parametrize(
    ("window", "dtype"),
    [(3, torch.float32), (40, torch.bfloat16), (None, torch.float32), (None, torch.float16), (None, torch.int8)],
)
@pytest.mark.parametrize("known", [0, 70, SPAN - 4, SPAN - 1, SPAN, 2 * SPAN + 9])
def test_attention_is_softmax_over_the_context_and_the_ancestors_within_the_window(known, window, dtype):
    parents = [-1, 0, 1, 1, 2, 3, 1, 6, 5, 8, 9, 10, 4]
    x = noise(known + len(parents), 220)
    for node, attended in enumerate(attend(x, known, parents, window, dtype)):
        seen = [*range(known), *path_to(node, range(known, len(x)), parents)][-(window or len(x)) :]
        keys, values = (as_stored(each, dtype) for each in x[seen, 132:].chunk(2, 1))
        weights = (0.2 * x[known + node, :132].view(3, 44) @ keys.T).softmax(-1)
        torch.testing.assert_close(attended, (weights @ values).ravel())


@pytest.mark.parametrize("window", [3, 40, None])
@pytest.mark.parametrize("known", [0, 70, SPAN - 4, SPAN, 2 * SPAN + 9])
def test_a_node_of_a_block_sees_the_whole_block_and_the_context_within_its_window(known, window):
    size = 20  # more than one task's queries
    x = noise(known + size, 220)
    for node, attended in enumerate(attend(x, known, list(range(-1, size - 1)), window, torch.float32, causal=False)):
        oldest = min(max(known + node + 1 - (window or len(x)), 0), known)
        keys, values = x[oldest:, 132:].chunk(2, 1)
        weights = (0.2 * x[known + node, :132].view(3, 44) @ keys.T).softmax(-1)
        torch.testing.assert_close(attended, (weights @ values).ravel())


def test_a_value_too_large_for_float16_is_kept_as_the_largest():
    x = torch.cat([torch.zeros(2, 176), torch.full((2, 22), 1e6), torch.full((2, 22), -1e6)], dim=1)
    assert attend(x, 0, [-1, 0], None, torch.float16)[1, :44].tolist() == [65504] * 22 + [-65504] * 22
