"""The self-check's comparisons, in shapes that its own batches don't reach, and on kernels that were made wrong."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lookup.models import spec
from lookup.models.matrix import Matrix
from lookup.runners.base import NO_STATE, StateMove
from lookup.runners.cuda import input_buffers, packing, recurrence
from lookup.runners.cuda.input_buffers import SEGMENT_COLUMNS
from lookup.runners.cuda.kernels.attention import attend
from lookup.runners.cuda.kernels.heads import place_heads
from lookup.runners.cuda.kernels.routing import route
from lookup.runners.cuda.tiling import AttentionShape, Limits, Tiling, programs_at_once
from lookup.runners.validation import cuda_kernel_checks, cuda_self_check
from lookup.runners.validation.batches import SegmentSpec, bushy_draft, make_batch
from lookup.runners.validation.cuda_kernel_checks import KernelChecks, SelfCheckError
from tests.support.models import DENSE
from tests.support.quantized import FORMATS
from tests.support.shapes import H100, make_step, random_model, replacing, step_of, with_adapters, with_images

SLOTS = np.random.default_rng(0).permutation(800)
LIMITS = Limits(nodes=640, segments=4, context=300, programs=16)
SHORT = dataclasses.replace(LIMITS, nodes=128)  # leaves out the self-check's long prompt
ONE_LAYER = {"num_hidden_layers": 1}
DELTA_LAYER = {"layer_types": ["linear_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2, **ONE_LAYER}
MAMBA_LAYER = {"hybrid_override_pattern": "M", "mamba_num_heads": 2, "mamba_head_dim": 24, "n_groups": 2}
SIGMOID_LAYER = {"hybrid_override_pattern": "E", "n_routed_experts": 9, "n_group": 3, "topk_group": 2}
HEAD_GATE = spec.Linear(Matrix.of(torch.zeros(DENSE["num_attention_heads"], DENSE["hidden_size"])))


def small_step(device, heads, kv_heads, head_dim, name):
    shape = {"hidden_size": 8 * heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    layers = {"layer_types": ["sliding_attention"]} if name == "gpt-oss" else {}
    return make_step(name, torch.float16, device, LIMITS, head_dim=head_dim, **shape, **layers, **ONE_LAYER)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "name", "parts"),
    [
        pytest.param(4, 1, 128, "llama", [(300, 1, 0)], id="one token, split"),
        pytest.param(1, 1, 96, "llama", [(130, 1, 64)], id="the largest tree, split"),
        pytest.param(7, 1, 64, "mistral", [(127, 3, 40), (0, 1, 0), (64, 1, 2)], id="ragged, in a window"),
        pytest.param(2, 1, 64, "gpt-oss", [(130, 1, 3)], id="sinks, split"),
        pytest.param(1, 1, 16, "llama", [(70, 480, 0), (9, 1, 0)], id="a prompt"),
        pytest.param(1, 1, 16, "mistral", [(0, 520, 0)], id="a prompt in a window"),
        pytest.param(20, 1, 256, "llama", [(40, 1, 0)], id="many wide heads"),
        pytest.param(8, 1, 512, "llama", [(40, 1, 5)], id="the widest heads"),
    ],
)
def test_attention_matches_the_reference(device, heads, kv_heads, head_dim, name, parts):
    parts = [SegmentSpec(SLOTS[::-1][:context], trunk, bushy_draft(draft)) for context, trunk, draft in parts]
    cuda_self_check.check_batches(small_step(device, heads, kv_heads, head_dim, name), [make_batch(parts, SLOTS, 50)])


def test_what_lies_before_the_window_is_never_read(device):
    """Those window slots may be another sequence's by now."""
    step = small_step(device, 2, 1, 16, "mistral")
    [a] = step.model.find(spec.Attention)
    [kv] = step.pools.tensors()
    step.input_buffers.write_batch(make_batch([SegmentSpec(np.arange(130), 1)], np.array([130]), 50))
    step.input_buffers.upload()
    step.write_tables(1)
    kv.fill_(torch.nan)[:, 131 - a.kv.window : 131] = 1
    assert attend(a, step.input_buffers, torch.ones(1, 32).to(kv), kv, a.kv.window).unique().tolist() == [1]


def recurrent_batches():
    """Accepted paths that go token by token, and that fill a chunk. Two segments read one state."""
    chain = list(range(-1, 63))
    tree = bushy_draft(9)
    empty = SLOTS[:0]
    steps = [
        [SegmentSpec(empty, 2, chain, StateMove(NO_STATE, 0)), SegmentSpec(empty, 130, tree, StateMove(NO_STATE, 1))],
        [
            SegmentSpec(SLOTS[:132], 1, tree, StateMove(1, 2, (196, 199))),
            SegmentSpec(SLOTS[:66], 3, tree, StateMove(0, 0, tuple(range(2, 66)))),
            SegmentSpec(SLOTS[:130], 1, (), StateMove(1, NO_STATE)),
        ],
        [SegmentSpec(SLOTS[:70], 1, (), StateMove(0, 0, (14,))), SegmentSpec(SLOTS[:133], 1, (), StateMove(2, 3))],
        [SegmentSpec(SLOTS[:71], 1, (), StateMove(0, 0)), SegmentSpec(SLOTS[:134], 1, (), StateMove(3, 3))],
    ]
    return [make_batch(parts, SLOTS[300:], 50) for parts in steps]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3.5", {**DELTA_LAYER, "linear_key_head_dim": 24, "linear_value_head_dim": 40}),
        ("lfm2", {"layer_types": ["conv"], **ONE_LAYER}),
        ("nemotron-h", MAMBA_LAYER),
    ],
)
def test_states_follow_accepted_paths_in_place_and_elsewhere(device, name, settings):
    cuda_self_check.check_batches(make_step(name, torch.float16, device, LIMITS, **settings), recurrent_batches())


def test_the_delta_rules_chunks_stay_exact_when_one_token_repeats(device, monkeypatch):
    """Equal keys make the terms of a chunk's inverse cancel the most."""
    step = make_step("qwen3.5", torch.float16, device, LIMITS, **DELTA_LAYER)
    noise = KernelChecks._noise
    monkeypatch.setattr(KernelChecks, "_noise", lambda checks, *shape: 1 + noise(checks, *shape) / 20)
    cuda_self_check.check_batches(step, recurrent_batches()[:1])


@pytest.mark.parametrize(
    ("name", "settings", "kind", "fields"),
    [
        pytest.param("nemotron-h", MAMBA_LAYER, spec.Mamba2, {"norm_width": 120}, id="a norm that spans ranks"),
        pytest.param("nemotron-h-moe", SIGMOID_LAYER, spec.MoE, {}, id="ungated latent experts in groups"),
        pytest.param("nemotron-h-moe", SIGMOID_LAYER, spec.MoE, {"normalized": False}, id="plain sigmoids"),
        pytest.param("llama", ONE_LAYER, spec.Attention, {"gate": HEAD_GATE}, id="a gate for each head"),
    ],
)
def test_the_variants_of_parts_match_the_reference(device, name, settings, kind, fields):
    model = replacing(random_model(name, **settings), kind, lambda part: dataclasses.replace(part, **fields))
    batch = make_batch([SegmentSpec([], 9, bushy_draft(4))], SLOTS, 50)
    cuda_self_check.check_batches(step_of(model, torch.float16, device, SHORT), [batch])


@pytest.mark.parametrize("score", [torch.nan, torch.inf, -torch.inf])
def test_a_sigmoid_router_chooses_distinct_experts_whatever_its_scores(device, score):
    [e] = make_step("nemotron-h-moe", torch.float16, device, SHORT, **SIGMOID_LAYER).model.find(spec.MoE)
    routes = route(e, torch.full((1, e.count), score, device=device), torch.zeros(1, dtype=torch.int32, device=device))
    active, *members = routes.counts.tolist()
    assert active == sum(members) == e.top


def with_inputs_changed(field, value):
    def corrupt(kernel):
        return lambda part, buffers, *rest: (getattr(buffers.device, field).fill_(value), kernel(part, buffers, *rest))[
            1
        ]

    return corrupt


def with_part_changed(**fields):
    return lambda kernel: lambda part, *rest: kernel(dataclasses.replace(part, **fields), *rest)


def without_groups(kernel):
    return lambda e, *rest: kernel(dataclasses.replace(e, sigmoid=spec.SigmoidRouting(e.sigmoid.bias)), *rest)


def with_taps_sorted(kernel):
    def write(self, host, batch, bucket):
        kernel(self, host, batch, bucket)
        host.taps.sort(axis=1)

    return write


@pytest.mark.parametrize(
    ("name", "settings", "target", "corrupt", "blamed"),
    [
        ("llama", {}, (cuda_kernel_checks, "attend"), with_inputs_changed("ancestors", -1), "attention"),
        ("gpt-oss", {}, (cuda_kernel_checks, "attend"), with_part_changed(sinks=None), "attention"),
        ("ministral3", {}, (cuda_kernel_checks, "place_heads"), with_part_changed(growth=None), "RoPE"),
        ("mixtral", {}, (cuda_kernel_checks, "route"), with_part_changed(normalized=False), "routing"),
        (
            "qwen3.5",
            DELTA_LAYER,
            (cuda_kernel_checks, "delta_rule"),
            with_inputs_changed("ancestors", -1),
            "delta rule",
        ),
        ("qwen3.5", DELTA_LAYER, (cuda_kernel_checks, "gates_of"), with_inputs_changed("records", -1), "delta rule"),
        ("lfm2", {}, (recurrence.Recurrence, "write"), with_taps_sorted, "convolution"),
        (
            "nemotron-h",
            MAMBA_LAYER,
            (cuda_kernel_checks, "selective_scan"),
            with_inputs_changed("ancestors", -1),
            "Mamba-2",
        ),
        ("nemotron-h", MAMBA_LAYER, (cuda_kernel_checks, "step_sizes"), with_inputs_changed("records", -1), "Mamba-2"),
        ("nemotron-h", MAMBA_LAYER, (cuda_kernel_checks, "gated_norm"), with_part_changed(norm_width=48), "gated norm"),
        ("nemotron-h-moe", SIGMOID_LAYER, (cuda_kernel_checks, "route"), without_groups, "routing"),
    ],
)
def test_the_self_check_catches_a_wrong_kernel(device, monkeypatch, name, settings, target, corrupt, blamed):
    monkeypatch.setattr(*target, corrupt(getattr(*target)))
    with pytest.raises(SelfCheckError, match=f"The {blamed} kernel differs"):
        cuda_self_check.check_kernels(make_step(name, torch.float16, device, SHORT, **settings))


@pytest.mark.parametrize("name", ["llama", "mistral"], ids=["full", "in a window"])
def test_attention_over_whole_images_that_span_tiles_and_splits(device, name):
    model = with_images(random_model(name, num_attention_heads=2, num_key_value_heads=1, **ONE_LAYER))
    step = step_of(model, torch.float16, device, LIMITS)
    parts = [SegmentSpec(SLOTS[:5], 1), SegmentSpec(SLOTS[-250:], 140, bushy_draft(3))]
    batch = cuda_self_check.with_optional_inputs(make_batch(parts, SLOTS[5:], 50), model)
    cuda_self_check.check_batches(step, [batch])
    assert len(batch.images.nodes) == 138
    assert step.input_buffers.host.segments[0, 1, SEGMENT_COLUMNS.index("splits")] > 1 or name == "mistral"


@pytest.mark.parametrize("trunk", [4, 66], ids=["split", "whole"])
def test_low_ranks_of_several_blocks_and_tiles_match_the_reference(device, trunk):
    model = with_adapters(random_model("llama", intermediate_size=150, **ONE_LAYER), [20, 3])
    parts = [SegmentSpec(SLOTS[:0], size) for size in (trunk, 1, 2, 14)]
    batch = cuda_self_check.with_optional_inputs(make_batch(parts, SLOTS, 50), model)
    assert [segment.adapter for segment in batch.segments] == [0, 1, -1, 0]
    cuda_self_check.check_batches(step_of(model, torch.float16, device, LIMITS), [batch])


def with_adapters_swapped(write):
    return lambda segments, *rest: write([each._replace(adapter=1 - each.adapter % 2) for each in segments], *rest)


def with_first_axis_only(write):
    return lambda buffers, positions: write(buffers, positions[0])


def with_features_reversed(kernel):
    return lambda residual, features, *rest: kernel(residual, features.flip(1), *rest)


@pytest.mark.parametrize(
    ("target", "corrupt", "blamed"),
    [
        ((cuda_kernel_checks, "attend"), with_part_changed(sees_whole_images=False), "attention"),
        ((input_buffers.InputBuffers, "write_rope_positions"), with_first_axis_only, "RoPE"),
        ((input_buffers, "write_tiles"), with_adapters_swapped, "LoRA"),
        ((cuda_kernel_checks, "add_features"), with_features_reversed, "image feature"),
    ],
)
def test_the_self_check_catches_wrong_images_and_adapters(device, monkeypatch, target, corrupt, blamed):
    model = with_images(with_adapters(random_model("llama", **ONE_LAYER), [3, 20]))
    monkeypatch.setattr(*target, corrupt(getattr(*target)))
    with pytest.raises(SelfCheckError, match=f"The {blamed} kernel differs"):
        cuda_self_check.check_kernels(step_of(model, torch.float16, device, SHORT))


def test_the_self_check_catches_wrongly_packed_weights(device, monkeypatch):
    pack = packing._into_bytes
    monkeypatch.setattr(packing, "_into_bytes", lambda fields, bits: pack(fields.roll(1, 1), bits))
    with pytest.raises(SelfCheckError, match="The product kernel differs"):
        cuda_self_check.check_kernels(
            make_step("llama", torch.float16, device, SHORT, FORMATS["Q4_0"], intermediate_size=64)
        )


def test_slots_beyond_two_to_the_31_elements_are_addressed(device):
    step = small_step(device, 1, 1, 128, "llama")
    slot = 2**24 + 1
    pool = torch.empty(slot + 2, 1, 128, dtype=torch.float16, device=device)  # The host touches only two slots of it.
    kv = (pool[:-1], pool[1:])
    inputs = step.input_buffers.device
    a = step.model.find(spec.Attention)[0]
    step.input_buffers.write_batch(make_batch([SegmentSpec([], 1)], np.array([slot]), 50))
    step.input_buffers.upload()
    step.write_tables(1)
    qkv = torch.randn(1, 3 * 128).to(pool)
    queries = place_heads(a, qkv.chunk(3, 1), None, inputs.positions, inputs.slots[0], kv)
    assert torch.equal(pool[slot:].flatten(), qkv[0, 128:])
    assert torch.equal(attend(a, step.input_buffers, queries, kv, None)[0], qkv[0, 256:])


@pytest.mark.triton
@settings(max_examples=500)
@given(
    st.sampled_from(
        [(32, 8, 128, None), (32, 32, 96, 2047), (28, 4, 128, None), (32, 1, 256, None), (16, 2, 512, 512)]
    ),
    st.sampled_from([(58, 100), (108, 164), (132, 228)]),  # the processors and shared KiB of an L4, an A100 and an H100
    st.lists(st.tuples(st.integers(0, 4000) | st.integers(0, 200_000), st.sampled_from([1, 2, 17])), max_size=63),
    st.tuples(st.integers(0, 100_000), st.integers(1, 900)),
)
@example((32, 8, 128, None), (132, 228), [(100_000, 1)], (0, 520))
def test_every_batch_fits_its_launch_and_no_program_has_much_more_than_its_share(shape, chip, segments, prompt):
    limits = dataclasses.replace(H100, programs=programs_at_once(chip[0], chip[1] * 1024))
    a = AttentionShape(*shape)
    contexts, sizes = np.array([*segments, prompt]).T
    tiling = Tiling.of(a, limits, limits.bucket(sizes.sum()))
    splits = tiling.splits(contexts, sizes)
    assert splits @ -(-sizes // tiling.nodes) <= tiling.items
    assert splits @ (sizes * (splits > 1)) <= tiling.partial_nodes

    tiles = []  # the blocks of each, as the kernel counts them, and its splits
    for context, size, count in zip(contexts, sizes, splits, strict=True):
        for first in range(0, size, tiling.nodes):
            begin = max(context + first - a.window + 1, 0) // tiling.keys if a.window else 0
            tiles.append((-(-(context + min(first + tiling.nodes, size)) // tiling.keys) - begin, count))
    even = sum(blocks for blocks, _ in tiles) * a.kv_heads / limits.programs
    assert max(-(-blocks // count) for blocks, count in tiles) <= max(4 * even, 16)


def test_two_programs_share_a_processor_only_where_their_memory_fits():
    assert [programs_at_once(1, kib * 1024) for kib in (100, 164, 228)] == [1, 1, 2]


def test_more_splits_than_the_merge_takes_at_once(device):
    limits = Limits(nodes=16, segments=2, context=9000, programs=64)
    shape = {"num_key_value_heads": 1, **ONE_LAYER}
    step = make_step("llama", torch.float16, device, limits, **shape)
    cuda_self_check.check_batches(step, [make_batch([SegmentSpec(np.resize(SLOTS[1:], 9000), 1)], SLOTS, 50)])
    assert step.input_buffers.host.segments[0, 0, SEGMENT_COLUMNS.index("splits")] > 32
