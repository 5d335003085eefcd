"""Compiles the launches of real steps for chips that are not there, and prints what each kernel needs.

It runs as a process of its own, since it replaces Triton's driver. With no argument it compiles every shape and every
format for every chip in both types, which takes too long for a test.
"""

import itertools
import json
import re
import sys
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from lookup.models.drafters.spec import Kind
from tests.support.quantized import FORMATS
from tests.support.shapes import random_model, step_of, steps_with_drafter, with_adapters, with_images

SHARED_KIB = {80: 163, 89: 99, 90: 227}  # for one block. 89 stands for the smaller chips, such as the A10 and the L4.


def _sizes(hidden, heads, kv_heads, head_dim, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {"intermediate_size": 2 * hidden, "vocab_size": 1024, **sizes, **more}


_GEMMA4 = {"global_head_dim": 512, "num_global_key_value_heads": 2, "num_experts": 128, "top_k_experts": 8}
_QWEN3_5 = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8}
_DELTA_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "shared_expert_intermediate_size": 512}
_MAMBA = {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
_GROUPED = {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 4}
_LATENT = {"moe_intermediate_size": 1856, "moe_latent_size": 1024, "moe_shared_expert_intermediate_size": 3712}
_ONLY_FULL = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
# A tiny model's family, with the sizes of a published one.
SHAPES = {
    "gpt-oss-20b": ("gpt-oss", _sizes(2880, 64, 8, 64, intermediate_size=2880, num_local_experts=32)),
    "lfm2-1.2b": ("lfm2", _sizes(2048, 32, 8, 64)),
    "phi-3-mini": ("phi3", _sizes(3072, 32, 32, 96)),
    "ministral-3-8b": ("ministral3", _sizes(4096, 32, 8, 128)),
    "qwen3.5-35b": ("qwen3.5-moe", _sizes(2048, 16, 2, 256, moe_intermediate_size=512, **_QWEN3_5, **_DELTA_HEADS)),
    "gemma-4-26b": ("gemma4-moe", _sizes(2816, 16, 8, 256, moe_intermediate_size=704, **_GEMMA4)),
    "gemma-4-e2b": ("gemma4", _sizes(1536, 8, 1, 256, global_head_dim=512, hidden_size_per_layer_input=256)),
    "gemma-4-12b": ("gemma4-unified", _sizes(3840, 16, 8, 256, global_head_dim=512, **_ONLY_FULL)),
    # with a latent space and groups of experts, which it lacks
    "nemotron-3-nano": ("nemotron-h-moe", _sizes(2688, 32, 2, 128, **_MAMBA, **_GROUPED, **_LATENT)),
    "square": (
        "mixtral",
        _sizes(4096, 32, 8, 128, intermediate_size=4096, num_local_experts=8),
    ),  # one width to compile
}


def compile_kernels(
    chip,
    dtype,
    shape,
    buckets=(1, 16, 64, 2048),
    format=None,
    only=None,
    ordered=False,
    drafter=None,
    int8_kv=False,
    ranks=(),
    images=False,
):
    """Every other bucket launches the kernels of one of the default ones. `only` names the kernels that are wanted.

    With the kind of a `drafter`, it compiles that drafter's passes in place of the target's steps. `ranks` are
    those of the model's LoRA adapters.
    """
    target, kernels, run = GPUTarget("cuda", chip, 32), {}, JITFunction.run
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: chip, get_current_stream=lambda device: 0, get_current_target=lambda: target
        )
    )

    def compile_only(function, *arguments, grid, warmup, **options):
        if only is None or function.__name__ in only:
            kernel = run(function, *arguments, grid=grid, warmup=True, **options)
            kernels[kernel.hash] = kernel, options.get("DIM")

    name, settings = SHAPES[shape]
    model = random_model(name, FORMATS.get(format), meta=True, ordered=ordered, **settings)
    model = with_adapters(model, ranks) if ranks else model
    model = with_images(model) if images else model
    kv_dtype = torch.int8 if int8_kv else None
    if drafter:
        _, step = steps_with_drafter(model, drafter, getattr(torch, dtype), "meta", kv_dtype=kv_dtype)
    else:
        step = step_of(model, getattr(torch, dtype), "meta", kv_dtype=kv_dtype)
    with mock.patch.object(JITFunction, "run", compile_only):
        for bucket in buckets:
            step.forward(bucket)
            step.sample(bucket)
            if drafter and step.drafter.block:
                step.project_context(bucket)
    return list(kernels.values())


def loop_bodies(ttgir):
    return [body for _, body in re.findall(r"(?ms)^( +)[^\n]*scf\.for .*?\n(.*?)^\1\}", ttgir)]


def loads_in_flight(ttgir):
    """For each `for` loop, the fewest groups of copies that stay under way whenever it waits for one."""
    return [min(map(int, re.findall(r"async_wait.*num = (\d+)", body)), default=0) for body in loop_bodies(ttgir)]


def blocking_loads(ttgir):
    """For each `for` loop, the loads that are not pipelined."""
    return [len(re.findall(r"\btt\.load\b", body)) for body in loop_bodies(ttgir)]


def every_case():
    for dtype, chip in itertools.product(("bfloat16", "float16"), SHARED_KIB):
        target, products = {"chip": chip, "dtype": dtype}, {"only": ["_multiply", "_unpack"]}
        yield from ({**target, "shape": shape} for shape in SHAPES)
        int8_kv = {"int8_kv": True, "only": ["_attend", "_place_heads"]}
        yield from ({**target, "shape": shape, **int8_kv} for shape in SHAPES)
        yield from ({**target, "shape": "square", "format": format, **products} for format in FORMATS)
        yield from ({**target, "shape": "ministral-3-8b", "drafter": kind} for kind in get_args(Kind))
        yield from ({**target, "shape": shape, "ranks": [8, 64], "only": ["_shrink", "_expand"]} for shape in SHAPES)
        yield from (
            {**target, "shape": shape, "images": True, "only": ["_attend", "_add_features"]} for shape in SHAPES
        )
        yield {**target, "shape": "gpt-oss-20b", "format": "MXFP4", **products}


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]) if sys.argv[1:] else every_case():
        for kernel, head_dim in compile_kernels(**case):
            figures = {"shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"]), "head_dim": head_dim}
            figures["tensor_cores"] = re.search(r"\b(mma\.sync|wgmma)\b", kernel.asm["ptx"]) is not None
            figures["in_flight"] = loads_in_flight(kernel.asm["ttgir"])
            figures["blocking"] = blocking_loads(kernel.asm["ttgir"])
            print(json.dumps({**case, "name": kernel.name, **figures}), flush=True)
            if figures["shared"] > SHARED_KIB[case["chip"]] * 1024:
                sys.exit(f"{kernel.name} needs too much shared memory in {case}.")
