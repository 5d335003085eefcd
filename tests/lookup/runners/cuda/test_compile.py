import json
import subprocess
import sys

import pytest

from lookup.runners.cuda.tiling import PROGRAM_BYTES
from tests.support.compiler import SHARED_KIB

pytestmark = pytest.mark.triton

ON_TENSOR_CORES = {"_attend", "_multiply", "_solve", "_scan", "_selective_scan", "_shrink", "_expand"}
OTHERS = {
    "_normalize",
    "_gate",
    "_place_heads",
    "_place_keys",
    "_store_rows",
    "_add_features",
    "_merge",
    "_route",
    "_reorder",
    "_combine",
    "_convolve",
    "_keep",
    "_gates",
    "_step_sizes",
    "_gated_norm",
    "_squared_relu",
    "_unpack",
    "_add_splits",
    "_count",
    "_reduce_blocks",
    "_sample",
}
SHAPE_OF_HEAD = {64: "gpt-oss-20b", 96: "phi-3-mini", 128: "ministral-3-8b", 512: "gemma-4-12b"}  # and 256 below
# Every chip gets each way of coding a weight, and between them they get every plane.
FORMATS = {80: ("FP8", "Q5_K", "NVFP4"), 89: ("FP8", "Q6_K", "MXFP4"), 90: ("FP8", "AWQ", "IQ4_XS")}

INT8_KV = {80: "gpt-oss-20b", 89: "ministral-3-8b", 90: "ministral-3-8b"}


def cases(chip):
    """The largest tiles need the most shared memory. The smallest differ in kind only on sm_90: no wgmma."""
    dtype = "float16" if chip == 89 else "bfloat16"
    yield {"chip": chip, "dtype": dtype, "shape": "qwen3.5-35b", "buckets": [1, 64] if chip == 90 else [64]}
    only = ["_step_sizes", "_selective_scan", "_gated_norm", "_squared_relu", *["_route"] * (chip == 90)]
    yield {"chip": chip, "dtype": dtype, "shape": "nemotron-3-nano", "buckets": [64], "only": only}
    for shape in SHAPE_OF_HEAD.values():
        yield {"chip": chip, "dtype": dtype, "shape": shape, "buckets": [2048], "only": ["_attend"]}
    for format in FORMATS[chip]:
        only = ["_multiply", "_unpack"]
        yield {"chip": chip, "dtype": dtype, "shape": "square", "buckets": [64], "format": format, "only": only}
    only = ["_attend", "_place_keys", "_store_rows"]  # Its attention is not causal.
    yield {"chip": chip, "dtype": dtype, "shape": "lfm2-1.2b", "buckets": [64], "drafter": "DFlash", "only": only}
    only = ["_attend", "_place_heads"]
    shape = INT8_KV[chip]
    yield {"chip": chip, "dtype": dtype, "shape": shape, "buckets": [2048], "int8_kv": True, "only": only}
    few_rows = {"shape": "square", "buckets": [1], "format": FORMATS[chip][1], "only": ["_multiply", "_add_splits"]}
    yield {"chip": chip, "dtype": dtype, **few_rows}
    experts = {"shape": "square", "format": "GPTQ-64", "ordered": True}
    yield {"chip": chip, "dtype": dtype, "buckets": [64], "only": ["_reorder"], **experts}
    only = ["_shrink", "_expand"]
    yield {"chip": chip, "dtype": dtype, "shape": "square", "buckets": [64], "ranks": [8, 24], "only": only}
    only = ["_attend", "_add_features"] if chip == 89 else ["_add_features"]  # That chip has the least shared memory.
    yield {"chip": chip, "dtype": dtype, "shape": "gemma-4-12b", "buckets": [2048], "images": True, "only": only}


def test_every_kernel_compiles_for_each_chip_within_shared_memory_and_its_loads_are_pipelined(pytestconfig):
    command = [sys.executable, "-m", "tests.support.compiler", json.dumps([c for chip in FORMATS for c in cases(chip)])]
    output = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, check=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    for chip, limit in SHARED_KIB.items():
        own = [kernel for kernel in kernels if kernel["chip"] == chip]
        assert {kernel["name"] for kernel in own} == ON_TENSOR_CORES | OTHERS
        assert {kernel["head_dim"] for kernel in own if kernel["name"] == "_attend"} == {256, *SHAPE_OF_HEAD}
        for kernel in own:
            assert kernel["cubin"] > 0 and kernel["shared"] <= limit * 1024, kernel
            assert kernel["tensor_cores"] == (kernel["name"] in ON_TENSOR_CORES), kernel
            if kernel["name"] == "_attend":  # Each tile has two loops, of which the first is over the context.
                assert kernel["in_flight"] and min(kernel["in_flight"][::2]) >= 2, kernel
                assert not any(kernel["blocking"][::2]), kernel
            if kernel["name"] == "_multiply" and "format" in kernel:  # the scales too
                assert kernel["blocking"] == [0] and kernel["in_flight"][0] >= 2, kernel
                if kernel["buckets"] == [1]:  # Two of these take the room of one program.
                    assert kernel["shared"] <= PROGRAM_BYTES // 2, kernel
