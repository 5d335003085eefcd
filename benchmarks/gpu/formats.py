"""One request's steps with the layers' weights in FP8 and in 4 bits, beside the published ones.

The codes are random, since a product's time doesn't depend on them. The self-check still verifies the products.
"""

import dataclasses
import gc
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu.steps import prefill_seconds, step_bytes, step_seconds
from benchmarks.gpu.workload import Workload
from benchmarks.suite import print_table
from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.models.folder import FolderModel
from lookup.models.matrix import Matrix
from lookup.models.quantized import Quantization, Quantized
from lookup.models.tensors import TensorSource
from lookup.progress import silent
from lookup.runners.cuda.runner import CudaRunner

FP8 = "FP8"
FOUR_BITS = "4 bits (AWQ)"
_DISTINCT_ROWS = 509  # of a matrix. The others repeat them.
_FEWEST_ROWS = 4  # spans. What has fewer rows is a router or a gate, which checkpoints leave in 16 bits.


@dataclass(frozen=True)
class Measured:
    bytes: int
    prefill: float  # seconds, as are the steps
    step: float
    drafted_step: float


def measure_format(runner: CudaRunner, workload: Workload) -> Measured:
    context = workload.contexts[0]
    prefill = min(prefill_seconds(runner, context) for _ in range(min(3, workload.repeats)))
    return Measured(
        bytes=step_bytes(runner, context),
        prefill=prefill,
        step=step_seconds(runner, context, 0, workload.repeats),
        drafted_step=step_seconds(runner, context, workload.drafts[0], workload.repeats),
    )


def report_formats(folder: Path, options: EngineOptions, published: Measured, workload: Workload) -> dict[str, float]:
    """Returns how many times as fast as the published weights' step each other format's is."""
    checkpoint, runner_options = open_model(str(folder), dataclasses.replace(options, max_num_seqs=1), silent)
    results = {checkpoint.quantization or workload.dtype: published}
    speedups = {}
    formats = (
        Quantization(FP8, 8, workload.span, torch.float32, fp8=True),
        Quantization(FOUR_BITS, 4, workload.span, torch.float16, group=workload.span, offsets=True),
    )
    for each in () if checkpoint.quantized else formats:
        gc.collect()
        model = FolderModel(checkpoint.name, folder).describe(lambda source, each=each: _RandomCodes(source, each))  # type: ignore[misc]
        runner = CudaRunner(checkpoint, model, runner_options, silent)
        results[each.name] = measure_format(runner, workload)
        speedups[each.name] = published.step / results[each.name].step
        runner.close()
    context = workload.contexts[0]
    rows = [
        [
            name,
            f"{m.bytes / 1e9:.1f}",
            f"{m.step * 1e3:.2f}",
            f"{published.step / m.step:.2f}x",
            f"{m.drafted_step / m.step:.2f}x",
            f"{context / m.prefill:.0f}",
        ]
        for name, m in results.items()
    ]
    print(f"Weight formats, for one request with {context} tokens of context. The head stays as it is.\n")
    print_table(
        ["Weights", "GB a step", "Step, ms", "Speed", f"{workload.drafts[0]} draft nodes", "Prompt tokens/s"], rows
    )
    return speedups


class _RandomCodes:
    """A checkpoint's tensors, with random codes in place of its layers' large matrices."""

    def __init__(self, source: TensorSource, quantization: Quantization) -> None:
        self._source = source
        self._quantization = quantization
        self._generator = torch.Generator().manual_seed(0)

    def has(self, name: str, shape: tuple[int, ...] | None) -> bool:
        return self._source.has(name, shape)

    def floats(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._source.floats(name, shape)

    def matrix(self, name: str, shape: tuple[int, ...], transposed: bool) -> Matrix:
        matrix = self._source.matrix(name, shape, transposed)
        q = self._quantization
        if (
            ".layers." not in name
            or matrix.columns % q.span
            or matrix.rows < min(_FEWEST_ROWS * q.span, matrix.columns)
        ):
            return matrix
        noise = torch.randn(_DISTINCT_ROWS, matrix.columns, generator=self._generator)
        scales = torch.full((_DISTINCT_ROWS, matrix.columns // q.span), matrix.columns**-0.5, dtype=q.scale_dtype)
        if q.fp8:
            rows = Quantized(q, noise.to(torch.float8_e4m3fn).view(torch.uint8), scales)
        else:
            codes = (2 * noise + 8).round().clamp(0, 15).to(torch.uint8)
            ones = torch.ones_like(scales, dtype=torch.int8)
            rows = Quantized(q, codes, scales=scales / 2, scale_steps=ones, offsets=-scales / 2, offset_steps=8 * ones)
        return Matrix(matrix.rows, matrix.columns, q, lambda wanted: rows[torch.from_numpy(wanted % _DISTINCT_ROWS)])
