"""What `lookup check` finds out about a runner."""

import gc
import statistics
from dataclasses import dataclass
from typing import Any

import torch

from lookup.errors import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions
from lookup.runners.memory import free_memory, require_room
from lookup.runners.select import load_runner
from lookup.runners.standalone import time_step
from lookup.runners.validation.comparison import SLOTS_NEEDED, Comparison, compare, trace

STEP_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_REPEATS = 3
_GPU_LEAD_IN, _CPU_LEAD_IN = 4096, 300  # tokens of context: several blocks of keys for each of attention's tasks
# Activations in 8 bits are about as coarse as bfloat16, but now and then tip a token's routing or attention over.
# A wrong mask or position shows at more tokens than these.
_SPARED = 4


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


def check_runner(name: str, checkpoint: Checkpoint, runner_options: RunnerOptions, progress: Progress) -> CheckResult:
    """The runner and the reference are loaded one after the other, so a model that can be served can be checked."""
    runner = load_runner(name, checkpoint, runner_options, progress)
    try:
        runner.bind_thread()
        progress("Compiling and running", 0, None)
        lead_in = _CPU_LEAD_IN if runner.device.type == "cpu" else _GPU_LEAD_IN
        found = trace(runner, max(0, min(lead_in, runner_options.max_model_len - SLOTS_NEEDED)))
        step_seconds = _step_seconds(runner, runner_options.max_model_len, progress)
    finally:
        runner.close()
    name, device, dtype, quantization = runner.name, runner.device, runner.dtype, runner.quantization
    del runner
    gc.collect()

    progress("Running transformers", 0, None)
    torch.set_num_threads(runner_options.threads)
    floats = checkpoint.weight_bytes(torch.float32, dequantized=True)
    roomy = 1.25 * floats < min(map(free_memory, (device, torch.device("cpu"))))
    reference_dtype = torch.float32 if roomy else dtype
    # The cpu runner computes in fp32, so it is held to fp32's tolerance unless something was rounded.
    types = [reference_dtype if name == "cpu" and dtype == checkpoint.dtype else dtype, runner_options.kv_dtype]
    if quantization:
        types.append(torch.bfloat16)
    coarsest = max(filter(None, types), key=lambda each: torch.finfo(each).eps)
    reference = _reference(checkpoint, reference_dtype, device)
    comparison = compare(found, reference, coarsest, _SPARED if quantization else 0)
    return CheckResult(checkpoint.name, name, device, dtype, quantization, reference_dtype, comparison, step_seconds)


def _step_seconds(runner: Runner, context: int, progress: Progress) -> dict[int, float]:
    sizes, seconds = [size for size in STEP_SIZES if size <= min(context, runner.capacity)], {}
    for done, size in enumerate(sizes):
        progress("Timing steps", done, len(sizes))
        time_step(runner, size)
        seconds[size] = statistics.median(time_step(runner, size) for _ in range(_REPEATS))
    return seconds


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
