"""Chooses the device and the runner."""

import dataclasses
import gc
import logging
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch

from lookup.errors import LoadError, UnsupportedError, first_line
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.spec import Drafter
from lookup.models.spec import Attention, Model
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions

if TYPE_CHECKING:
    from lookup.models.drafters.discovery import DrafterFiles

logger = logging.getLogger(__name__)

DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_DRIVER_FOR_CUDA_13 = 580


class _SelfCheckError(Exception):
    """The cuda runner could not compile its kernels, capture its graphs or pass its self-check."""


def resolve_device(name: str, runner: str) -> torch.device:
    if name == "auto":
        accelerator = None if runner == "cpu" else torch.accelerator.current_accelerator(check_available=True)
        if accelerator and accelerator.type == "mps":  # Only the transformers runner could use it.
            return torch.device("cpu")
        if not accelerator and runner != "cpu" and (advice := _driver_advice()):
            logger.warning("Using the CPU. %s", advice)
        return accelerator or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise LoadError(
            f"The device {name} is not available ({reason}). {_driver_advice() or 'Try --device auto.'}"
        ) from error


def _driver_advice() -> str:
    """Why torch can't use an NVIDIA driver that is loaded, if that is the reason."""
    try:
        found = re.search(r"\b(\d{3})\.\d+", DRIVER_VERSION.read_text())
    except OSError:
        return ""
    if found and str(torch.version.cuda).startswith("13.") and int(found[1]) < _DRIVER_FOR_CUDA_13:
        return (
            f"The NVIDIA driver is {found[0]}, and this torch needs {_DRIVER_FOR_CUDA_13} or newer. "
            "Update the driver, or install torch's build for CUDA 12."
        )
    return ""


def load_runner(
    name: str,
    checkpoint: Checkpoint,
    options: RunnerOptions,
    progress: Progress,
    drafter: "DrafterFiles | None" = None,
    adapters: Mapping[str, str | os.PathLike[str]] = MappingProxyType({}),
    images: bool = False,
    tensor_parallel_size: int = 1,
) -> Runner:
    """`adapters` has each LoRA adapter's folder, file or hub name. `images` says whether batches may have any.

    Imports are late, so that a start pays only for the runner that it uses.
    """
    device = options.device.type
    interpreted = name == "cuda" and device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if name not in ("auto", "transformers", device) and not interpreted:
        raise LoadError(f"The {name} runner can't run on the device {options.device}. Try --runner auto.")
    try:
        if runner := _load_native(name, checkpoint, options, progress, drafter, adapters, images, tensor_parallel_size):
            runner.quantization = checkpoint.quantization
            return runner
        if tensor_parallel_size > 1:
            raise LoadError(
                f"--tensor-parallel-size needs the cpu or the cuda runner, and {checkpoint.name} would run on the "
                "transformers runner. Leave the flag out."
            )
        if adapters:
            raise LoadError(
                f"The adapter {next(iter(adapters))} needs the cpu or the cuda runner, and {checkpoint.name} would run "
                "on the transformers runner. Merge it into its base model, and serve the result."
            )
        if drafter and drafter.named:
            raise LoadError(
                f"The drafter {drafter.name} needs the cpu or the cuda runner, and {checkpoint.name} would run on the "
                "transformers runner. Leave out --draft-model."
            )
        if drafter:
            logger.warning("Not using the drafter %s: the transformers runner can't run one.", drafter.name)
        gc.collect()  # A native runner that gave up may still hold its weights.
        from lookup.runners.transformers.load import load_transformers_runner

        return load_transformers_runner(checkpoint, options, progress, images)
    except UnsupportedError as error:  # from dequantizing its weights for transformers
        raise LoadError(
            f"{checkpoint.name} has {error}, which no runner implements. Choose another version of it."
        ) from error
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise LoadError(
            f"{checkpoint.name} doesn't fit on {options.device}. Choose a smaller model, "
            "or lower --kv-cache-gib, --max-model-len or --max-num-seqs."
        ) from error
    except torch.AcceleratorError as error:  # A kernel's fault lasts as long as the process.
        raise LoadError(
            f"{options.device} can't be used: {first_line(error)} "
            "If the cuda runner failed before this, start again with --runner transformers."
        ) from error


def _load_native(
    name: str,
    checkpoint: Checkpoint,
    options: RunnerOptions,
    progress: Progress,
    files: "DrafterFiles | None",
    adapters: Mapping[str, str | os.PathLike[str]],
    images: bool,
    size: int,
) -> Runner | None:
    """None leaves the model to transformers. A runner that was asked for by name raises instead."""
    if (load := NATIVE.get(options.device.type if name == "auto" else name)) is None:
        return None
    try:
        model = describe_model(checkpoint, adapters, images, progress)
        loader: Callable[[Drafter | None], Runner] = partial(load, checkpoint, model, options, progress)
        if size > 1:
            from lookup.runners.parallel.loading import ParallelLoader

            loader = ParallelLoader(
                load, checkpoint, model, options, progress, size=size, files=files, adapters=adapters, images=images
            )
        runner = _load_with_drafter(loader, model, options, files)
        runner.adapters = model.adapters
        runner.image_levels = model.image_levels
        runner.sees_whole_images = bool(model.image_levels) and any(a.sees_whole_images for a in model.find(Attention))
        return runner
    except UnsupportedError as error:
        if size > 1:
            raise LoadError(
                f"--tensor-parallel-size needs the cpu or the cuda runner, and they do not implement {error}. "
                "Leave the flag out."
            ) from error
        if name != "auto":
            raise LoadError(f"The {name} runner does not implement {error}. Try --runner transformers.") from error
        logger.warning("Using the transformers runner: the native ones do not implement %s.", str(error))
    except _SelfCheckError as error:
        if size > 1:
            raise LoadError(f"The cuda runner failed its self-check on {size} ranks: {error}") from error
        if name != "auto":
            raise LoadError(f"The {name} runner failed its self-check: {error} Try --runner transformers.") from error
        logger.warning("Using the transformers runner: the cuda runner failed its self-check: %s", str(error))
    return None


def describe_model(
    checkpoint: Checkpoint, adapters: Mapping[str, str | os.PathLike[str]], images: bool, progress: Progress
) -> Model:
    """The whole model that a native runner serves, with its adapters. None of its weights is read."""
    model = checkpoint.describe()
    if not images:
        model = dataclasses.replace(model, image_levels=0)
    if adapters:
        from lookup.models.adapters.loading import load_adapters

        model = load_adapters(checkpoint, model, adapters, progress)
    return model


def _load_with_drafter(
    load: Callable[[Drafter | None], Runner], model: Model, options: RunnerOptions, files: "DrafterFiles | None"
) -> Runner:
    """A drafter that the user didn't name never stops a start."""
    if files is None:
        return load(None)
    try:
        runner = load(_describe_drafter(files, model))
        if files.named or not options.context_is_fixed or runner.pool_size.context >= options.max_model_len:
            return runner
        runner.close()
        del runner
        reason = "With it, the KV cache would hold less than --max-model-len. Raise --kv-cache-gib to use it."
    except Exception as error:
        if files.named:
            raise
        reason = str(error) or type(error).__name__
    gc.collect()
    runner = load(None)  # If this fails too, the drafter was not the cause.
    logger.warning("Not using the drafter %s: %s", files.name, reason)
    return runner


def _describe_drafter(files: "DrafterFiles", model: Model) -> Drafter:
    try:
        return files.describe(model)
    except UnsupportedError as error:
        raise LoadError(f"{files.name} can't be a drafter: no runner implements {error}.") from error


def _load_cpu(
    checkpoint: Checkpoint, model: Model, options: RunnerOptions, progress: Progress, drafter: Drafter | None
) -> Runner:
    from lookup.runners.cpu.runner import CpuRunner

    return CpuRunner(checkpoint, model, options, progress, drafter)


def _load_cuda(
    checkpoint: Checkpoint, model: Model, options: RunnerOptions, progress: Progress, drafter: Drafter | None
) -> Runner:
    try:
        from lookup.runners.cuda.runner import CudaRunner

        return CudaRunner(checkpoint, model, options, progress, drafter)
    except (LoadError, UnsupportedError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Triton, its C compiler and CUDA raise many types.
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps the reason in errors that only point at source lines.
            cause = cause.__cause__
        raise _SelfCheckError(f"{type(cause).__name__}: {first_line(cause)}") from error


NATIVE = {"cpu": _load_cpu, "cuda": _load_cuda}  # by the runner's name, which is also its device's type
