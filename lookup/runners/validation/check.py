"""`lookup check`: compares a runner with transformers, and times its steps."""

import gc
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lookup.errors import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.discovery import DrafterFiles
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions
from lookup.runners.memory import free_memory, require_room
from lookup.runners.select import load_runner
from lookup.runners.standalone import time_step
from lookup.runners.validation.comparison import SLOTS_NEEDED, Comparison, compare, trace

STEP_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_REPEATS = 3
# Tokens of context: enough for several blocks of keys in each of attention's splits.
_GPU_LEAD_IN = 4096
_CPU_LEAD_IN = 300
# Activations or a KV cache in 8 bits are about as coarse as bfloat16, but now and then they flip a token's routing or
# attention. So this many of the worst tokens are left out. A wrong mask or position shows at more tokens than that.
_SPARED = 4


@dataclass(frozen=True)
class DrafterCheck:
    files: DrafterFiles
    time_pass: Callable[[Runner], float]  # The caller brings it, because spec_decode lays out the passes.


@dataclass(frozen=True)
class DrafterResult:
    name: str
    kind: str
    pass_seconds: float


@dataclass(frozen=True)
class CheckResult:
    model: str
    runner: str
    device: torch.device
    dtype: torch.dtype
    quantization: str | None
    reference_dtype: torch.dtype
    comparison: Comparison
    step_seconds: dict[int, float]  # by the tokens in the step
    drafter: DrafterResult | None


def check_runner(
    name: str,
    checkpoint: Checkpoint,
    runner_options: RunnerOptions,
    progress: Progress,
    drafter: DrafterCheck | None = None,
    tensor_parallel_size: int = 1,
) -> CheckResult:
    """The runner and the reference are loaded one after the other, so a model that can be served can be checked."""
    files = drafter.files if drafter else None
    runner = load_runner(name, checkpoint, runner_options, progress, files, tensor_parallel_size=tensor_parallel_size)
    try:
        runner.bind_thread()
        progress("Compiling and running", 0, None)
        lead_in = _CPU_LEAD_IN if runner.device.type == "cpu" else _GPU_LEAD_IN
        found = trace(runner, max(0, min(lead_in, runner_options.max_model_len - SLOTS_NEEDED)))
        step_seconds = _step_seconds(runner, runner_options.max_model_len, progress)
        drafter_result = _time_drafter(runner, drafter, progress) if drafter else None
    finally:
        runner.close()
    name = runner.name
    device = runner.device
    dtype = runner.dtype
    quantization = runner.quantization
    del runner
    gc.collect()

    progress("Running transformers", 0, None)
    torch.set_num_threads(runner_options.threads)
    fp32_bytes = checkpoint.weight_bytes(torch.float32, dequantized=True)
    fp32_fits = 1.25 * fp32_bytes < min(map(free_memory, (device, torch.device("cpu"))))
    reference_dtype = torch.float32 if fp32_fits else dtype
    # The cpu runner computes in fp32, so it is held to fp32's tolerance unless something was rounded.
    types = [reference_dtype if name == "cpu" and dtype == checkpoint.dtype else dtype]
    has_8_bits = bool(quantization) or runner_options.kv_dtype == torch.int8
    if has_8_bits:
        types.append(torch.bfloat16)
    elif runner_options.kv_dtype:
        types.append(runner_options.kv_dtype)
    coarsest = max(types, key=lambda each: torch.finfo(each).eps)
    reference = _reference(checkpoint, reference_dtype, device)
    comparison = compare(found, reference, coarsest, _SPARED if has_8_bits else 0)
    return CheckResult(
        model=checkpoint.name,
        runner=name,
        device=device,
        dtype=dtype,
        quantization=quantization,
        reference_dtype=reference_dtype,
        comparison=comparison,
        step_seconds=step_seconds,
        drafter=drafter_result,
    )


def _step_seconds(runner: Runner, context: int, progress: Progress) -> dict[int, float]:
    sizes = [size for size in STEP_SIZES if size <= min(context, runner.capacity)]
    seconds = {}
    for done, size in enumerate(sizes):
        progress("Timing steps", done, len(sizes))
        time_step(runner, size)
        seconds[size] = statistics.median(time_step(runner, size) for _ in range(_REPEATS))
    return seconds


def _time_drafter(runner: Runner, check: DrafterCheck, progress: Progress) -> DrafterResult | None:
    """None if the runner has skipped the drafter."""
    if runner.drafter is None:
        return None
    progress("Timing the drafter", 0, None)
    drafter = runner.drafter.drafter
    return DrafterResult(drafter.name, drafter.kind, check.time_pass(runner))


def _reference(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    from lookup.runners.transformers.load import load_module

    require_room(checkpoint, dtype, device, dequantized=True)
    module = load_module(checkpoint, dtype)
    try:
        return module.to(device)
    except torch.OutOfMemoryError as error:
        raise LoadError(
            f"transformers' copy of {checkpoint.name} doesn't fit on {device}. Free some memory."
        ) from error
