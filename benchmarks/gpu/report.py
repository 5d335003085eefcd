"""The benchmark's parts, in order."""

import dataclasses
import gc
import importlib.metadata
import sys
import tempfile
from pathlib import Path

import torch
from transformers.utils import logging

from benchmarks.gpu.drafters import report_drafters
from benchmarks.gpu.formats import measure_format, report_formats
from benchmarks.gpu.serving import StepClock, report_forced, report_generate, report_throughput
from benchmarks.gpu.steps import measure_bandwidth, report_steps, report_ties
from benchmarks.gpu.targets import TARGET_SHAPE, report_targets
from benchmarks.gpu.weights import SHAPES, write_random_model
from benchmarks.gpu.workload import FULL, SMOKE, Workload
from lookup import EngineOptions, LoadError
from lookup.engine.builder import open_model
from lookup.engine.engine import InternalEngine
from lookup.models.checkpoint import Checkpoint
from lookup.models.folder import FolderModel
from lookup.progress import silent
from lookup.runners.cuda.runner import CudaRunner
from lookup.runners.validation.check import check_runner


def report(models: list[str], smoke: bool) -> None:
    workload = SMOKE if smoke else FULL
    models = models or ["tiny" if smoke else "llama-3.1-8b"]
    if unknown := [model for model in models if model not in SHAPES and not Path(model).is_dir()]:
        sys.exit(f"{unknown[0]} is neither a folder nor one of {', '.join(SHAPES)}.")
    if not smoke and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here. --smoke tries the benchmark without one.")
    logging.disable_progress_bar()
    device = "SMOKE RUN under Triton's interpreter: no figure means anything" if smoke else torch.cuda.get_device_name()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"# {device}\n\n{workload.dtype}, {versions}\n", flush=True)

    for model in models:
        print(f"## {'Random weights in the shape of ' if model in SHAPES else ''}{model}\n", flush=True)
        judged = model == TARGET_SHAPE and not smoke
        with tempfile.TemporaryDirectory() as scratch:
            if model in SHAPES:
                write_random_model(model, Path(scratch), workload.device)
            try:
                _report_model(Path(scratch if model in SHAPES else model), workload, judged)
            except LoadError as error:
                sys.exit(str(error))


def _report_model(folder: Path, workload: Workload, judged: bool) -> None:
    context = Checkpoint(str(folder), folder).fit_context(None)
    workload = dataclasses.replace(
        workload, contexts=tuple(min(each, context - 1 - workload.drafts[-1]) for each in workload.contexts)
    )
    options = EngineOptions(
        device=workload.device,
        dtype=workload.dtype,
        runner="cuda",
        max_model_len=workload.max_model_len,
        max_num_seqs=workload.concurrencies[-1],
        prefix_cache=False,
        speculation="off",  # Requests choose their own. This keeps the idle engine from using the runner.
    )
    gc.collect()
    result = check_runner("cuda", *open_model(str(folder), options, silent), silent).comparison
    print(
        f"Against transformers: the same likeliest token at {result.same_choice} of {result.nodes} nodes, "
        f"and a worst error of {result.error:.2g}, where {result.tolerance:g} is allowed.\n",
        flush=True,
    )
    if not result.passed:
        sys.exit("The runner is wrong, so it is not measured.")

    gc.collect()
    bandwidth = measure_bandwidth(workload)
    clock = StepClock()
    with InternalEngine(folder, options, on_step=clock) as engine:
        runner = engine.runner
        assert isinstance(runner, CudaRunner)
        alone = report_throughput(engine, runner, clock, workload)
        report_steps(runner, bandwidth, workload.dtype, workload)
        report_forced(engine, runner, workload)
        report_ties(runner, workload)
        published = measure_format(runner, workload)
    report_targets(alone, report_formats(folder, options, published, workload), judged)
    _report_int8_kv(folder, options, bandwidth, workload)
    report_generate(folder, workload)
    report_drafters(folder, options, published.step, workload)


def _report_int8_kv(folder: Path, options: EngineOptions, bandwidth: float, workload: Workload) -> None:
    checkpoint, runner_options = open_model(str(folder), dataclasses.replace(options, max_num_seqs=1), silent)
    model = FolderModel(checkpoint.name, folder).describe(lambda source: source)
    gc.collect()
    runner = CudaRunner(checkpoint, model, dataclasses.replace(runner_options, kv_dtype=torch.int8), silent)
    report_steps(runner, bandwidth, "int8", workload)
    runner.close()
