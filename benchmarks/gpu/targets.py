"""One request's decoding speed, beside the targets for an 8B model in bf16 on an H100."""

from collections.abc import Mapping

from benchmarks.gpu.formats import FOUR_BITS, FP8
from benchmarks.suite import print_table

TARGET_SHAPE = "llama-3.1-8b"
_TOKENS_PER_SECOND = 160
_SPEEDUPS = {FP8: 1.5, FOUR_BITS: 2.0}


def report_targets(tokens_per_second: float | None, speedups: Mapping[str, float], judged: bool) -> None:
    """Only the model that the targets are for is `judged`. A figure that was not measured is None, or left out."""

    def row(name: str, figure: float | None, target: float, form: str) -> list[str]:
        if figure is None:
            return [name, "not measured", form.format(target), ""]
        verdict = ("met" if figure >= target else "MISSED") if judged else "not judged"
        return [name, form.format(figure), form.format(target), verdict]

    rows = [row("Tokens/s with `off`", tokens_per_second, _TOKENS_PER_SECOND, "{:.1f}")]
    rows += [row(f"Speed of a step in {name}", speedups.get(name), each, "{:.2f}x") for name, each in _SPEEDUPS.items()]
    print(f"One request, against the targets for {TARGET_SHAPE} in bfloat16 on an H100.\n")
    print_table(["Figure", "Measured", "Target", "Result"], rows)
