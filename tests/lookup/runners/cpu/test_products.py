"""Products and embeddings in every format, beside a reference matmul of the dequantized weights."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from llvmlite import binding

from lookup.models.matrix import Matrix
from lookup.models.spec import Linear
from lookup.models.transforms.shard_linears import take_columns
from lookup.runners.cpu import packing, processor, streaming
from lookup.runners.cpu.dots import USABLE_DOTS
from lookup.runners.cpu.products import INTEGER_ROWS
from lookup.runners.cpu.simd import IS_X86
from lookup.runners.cpu.tiles import TILE_ROWS
from tests.support.operations import Bench, rounded_to_bytes
from tests.support.quantized import FORMATS, random_quantized

OUTPUTS = 150
DEPTH = 512
CLOSE = {"atol": 3e-5, "rtol": 1e-5}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def quantized(name, seed=0):
    return Matrix.of(random_quantized(FORMATS[name], OUTPUTS, DEPTH, seed))


def product(x, linear):
    bench = Bench(len(x))
    return bench.result(bench.builder.linear("y", bench.given(x), linear), linear.matrix.rows)


def reference(x, linear):
    weights = linear.matrix.floats().double()
    return (
        rounded_to_bytes(x, linear.matrix).double() @ weights.T + (0 if linear.bias is None else linear.bias)
    ).float()


def check(matrix, row_counts):
    x = noise(max(row_counts), matrix.columns)
    linear = Linear(matrix, noise(OUTPUTS))
    x[1, :32] = 0
    whole = product(x, linear)
    torch.testing.assert_close(whole, reference(x, linear), **CLOSE)
    for rows in row_counts:
        assert torch.equal(product(x[-rows:], linear), whole[-rows:]), rows


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_row_of_a_float_product_is_the_same_in_any_batch(dtype):
    check(Matrix.of(noise(OUTPUTS, 37).to(dtype)), range(1, 3 * TILE_ROWS))


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_of_a_quantized_product_is_the_same_in_any_batch(name):
    check(quantized(name), [*range(1, 17), INTEGER_ROWS + 3])


@pytest.mark.parametrize(("name", "first"), [("Q4_K", 128), ("Q6_K", 32)])
def test_a_product_with_a_ranks_columns_that_start_within_a_span(name, first):
    check(take_columns(quantized(name), np.arange(first, DEPTH)[None]), [1, 7, INTEGER_ROWS + 3])


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q6_K", "IQ4_XS", "NVFP4", "FP8", "INT8-zeros"])
def test_an_embedding_is_the_unpacked_row(name):
    matrix = quantized(name)
    tokens = torch.arange(OUTPUTS).flip(0)
    bench = Bench(OUTPUTS)
    rows = bench.result(bench.builder.embed("rows", bench.given(tokens), matrix, 2.0), DEPTH)
    torch.testing.assert_close(rows, 2 * matrix.floats(tokens.numpy()), atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "MXFP4"])
def test_every_form_of_dot_gives_the_same_bits_and_the_largest_sums_fit(name, monkeypatch):
    weights = random_quantized(FORMATS[name], OUTPUTS, DEPTH)
    weights.codes[:8] = 2**weights.format.bits - 1
    weights.codes[8:16] = 0
    x = torch.cat([noise(3, DEPTH), torch.ones(1, DEPTH), -torch.ones(1, DEPTH)])
    linear = Linear(Matrix.of(weights))
    best = product(x, linear)
    torch.testing.assert_close(best, reference(x, linear), **CLOSE)
    for dot in USABLE_DOTS[1:]:
        monkeypatch.setattr(packing, "USABLE_DOTS", [dot])
        assert torch.equal(product(x, linear), best), dot


def test_one_input_serves_matrices_of_several_formats_and_orders_of_columns():
    shuffled = dataclasses.replace(quantized("Q4_0", 1), order=tuple(torch.randperm(DEPTH).tolist()))
    matrices = [quantized("Q4_K"), quantized("Q4_K", 1), quantized("Q6_K"), shuffled, quantized("Q4_0")]
    x = noise(3, DEPTH)
    linears = [Linear(each, noise(OUTPUTS) if i % 2 else None) for i, each in enumerate(matrices)]
    bench = Bench(len(x))
    for result, linear in zip(bench.builder.linears("y", bench.given(x), linears), linears, strict=True):
        torch.testing.assert_close(bench.result(result, OUTPUTS), reference(x, linear), **CLOSE)


def test_a_product_can_add_itself_to_what_is_there():
    x = noise(3, DEPTH)
    before = noise(3, OUTPUTS)
    linear = Linear(quantized("Q4_0"))
    bench = Bench(3)
    total = bench.builder.add_linear(bench.given(before), bench.given(x), linear)
    torch.testing.assert_close(bench.result(total, OUTPUTS), before + reference(x, linear), **CLOSE)


@pytest.mark.parametrize("matrix", [quantized("Q4_K"), Matrix.of(noise(OUTPUTS, DEPTH).half())], ids=["Q4_K", "fp16"])
def test_every_way_of_streaming_gives_the_same_bits(matrix):
    bench = Bench(2)
    out = bench.builder.linear("y", bench.given(noise(2, DEPTH)), Linear(matrix))
    first = bench.result(out, OUTPUTS)
    for way in streaming.WAYS:
        bench.builder.streaming[:] = way
        bench.space.read(out)[:] = 0
        assert torch.equal(bench.result(out, OUTPUTS), first), way


@pytest.mark.parametrize(("seconds", "chosen"), [(0.9, 3), (0.99, 0)])
def test_another_way_of_streaming_is_chosen_only_if_it_is_clearly_faster(seconds, chosen):
    way = streaming.new_streaming()
    spent = []
    streaming.tune(way, lambda: spent.append(seconds if tuple(way) == streaming.WAYS[3] else 1), lambda: sum(spent))
    assert tuple(way) == streaming.WAYS[chosen]


def with_features(features):
    return {**os.environ, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}


@pytest.mark.skipif(not IS_X86, reason="needs x86")
@pytest.mark.parametrize("features", ["+sse2", "+avx2,+fma,+f16c"])
def test_older_processors_get_right_products(features):
    program = "from tests.lookup.runners.cpu.test_products import *\n"
    program += "for name in ('Q8_0', 'IQ4_XS', 'FP8'): check(quantized(name), [1, 5])"
    subprocess.run([sys.executable, "-c", program], env=with_features(features), check=True)


@pytest.mark.parametrize(
    ("triple", "features", "instructions"),
    [
        ("x86_64-linux-gnu", "+avx512f,+avx512bw,+avx512vnni,+f16c", ["vpdpbusd", "vpshufb", "zmm"]),
        ("x86_64-linux-gnu", "+avx512f,+avx512bw,+f16c", ["vpmaddubsw", "vpshufb", "zmm"]),
        ("x86_64-linux-gnu", "+avx2,+fma,+avxvnni,+f16c", ["vpdpbusd", "vpshufb"]),
        ("aarch64-linux-gnu", "+neon,+dotprod", ["sdot", "tbl"]),
    ],
)
def test_the_dots_of_other_processors_compile(triple, features, instructions):
    command = [sys.executable, "-m", "tests.support.cross_compiler", triple]
    listings = json.loads(subprocess.check_output(command, env=with_features(features)))
    assert listings.keys() == {name for name, each in FORMATS.items() if not each.fp8}
    assert all(instructions[0] in listing for listing in listings.values())
    assert all(instruction in listings["IQ4_XS"] for instruction in instructions)


@pytest.mark.parametrize(
    ("triple", "cpu", "has_dots"),
    [
        ("arm64-apple-darwin", "apple-m1", True),
        ("aarch64-linux-gnu", "neoverse-n1", True),
        ("aarch64-linux-gnu", "cortex-a72", False),
    ],
)
def test_an_arm_processor_that_lists_no_feature_gets_its_dot_products(triple, cpu, has_dots):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    assert processor.features(triple, cpu, "") == ({"neon", "dotprod"} if has_dots else {"neon"})
