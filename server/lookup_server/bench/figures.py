"""From samples to figures."""

import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lookup_server.bench.results import Part, Results, Sample

Measure = Callable[[Sample], tuple[float, float]]
"""A sample's work, and the seconds that it took."""

_RESAMPLES = 400


def decoding(sample: Sample) -> tuple[float, float]:
    return sample.decode_tokens, sample.decode_seconds


def overall(sample: Sample) -> tuple[float, float]:
    return (0, 0) if sample.reused_prefill else (sample.tokens, sample.total_seconds)


def first_token(sample: Sample) -> tuple[float, float]:
    return (0, 0) if sample.reused_prefill else (1, sample.first_token_seconds)


@dataclass(frozen=True)
class Speedup:
    """Over the prompts that both entrants answered."""

    ratio: float
    lowest: float  # of any one prompt
    highest: float
    interval: tuple[float, float]  # 95%, by a percentile bootstrap over the prompts
    prompts: int


@dataclass(frozen=True)
class Row:
    part: Part
    group: str
    entrant: str
    prompts: int
    prompt_tokens: float | None  # These three are means.
    first_token_seconds: float | None  # These two are None if every prefill was reused.
    total_seconds: float | None
    decode_tokens_per_second: float | None
    total_tokens_per_second: float | None
    acceptance: float | None
    tokens_per_step: float | None
    decode_speedup: Speedup | None  # The rest is against the first entrant.
    total_speedup: Speedup | None
    identical: int
    compared: int


def rate(samples: Sequence[Sample], measure: Measure) -> float | None:
    """All the work over all the time, so that a short answer weighs little."""
    measured = [measure(each) for each in samples]
    return _ratio([work for work, _ in measured], [seconds for _, seconds in measured]) or None


def speedup(samples: Sequence[Sample], baseline: Sequence[Sample], measure: Measure) -> Speedup | None:
    pairs = [(measure(ours), measure(theirs)) for ours, theirs in _pairs(samples, baseline)]
    if not (numbers := [(*ours, *theirs) for ours, theirs in pairs if all((*ours, *theirs))]):
        return None

    def ratio(chosen: Sequence[tuple[float, ...]]) -> float:
        work, seconds, their_work, their_seconds = map(sum, zip(*chosen, strict=True))
        return float(work / seconds / (their_work / their_seconds))

    single = [ratio([each]) for each in numbers]
    resample = random.Random(0).choices
    resampled = sorted(ratio(resample(numbers, k=len(numbers))) for _ in range(_RESAMPLES))
    interval = resampled[_RESAMPLES // 40], resampled[-1 - _RESAMPLES // 40]
    return Speedup(ratio(numbers), min(single), max(single), interval, len(numbers))


def grouped(results: Results, *, loops: bool = False) -> dict[tuple[Part, str], dict[str, list[Sample]]]:
    """By part and group, then by entrant, each in its order. `loops` gives the prompts that are otherwise left out."""
    left_out = results.left_out
    chosen = (each for each in results.samples if (each.key in left_out) == loops)
    groups: dict[tuple[Part, str], dict[str, list[Sample]]] = {}
    for sample in sorted(chosen, key=lambda each: list(Part).index(each.part)):
        groups.setdefault((sample.part, sample.group), {name: [] for name in results.names})[sample.entrant] += [sample]
    return groups


def rows(results: Results, *, loops: bool = False) -> list[Row]:
    first = results.names[0]
    return [
        _row(samples, [] if name == first else entrants[first])
        for entrants in grouped(results, loops=loops).values()
        for name, samples in entrants.items()
        if samples
    ]


def loop_counts(results: Results) -> dict[tuple[Part, str], tuple[int, int]]:
    """For each part and group that has loops: the prompts (or waves) left out, and all that were asked."""
    asked = Counter(key[:2] for key in dict.fromkeys(each.key for each in results.samples))
    left_out = Counter(key[:2] for key in results.left_out)
    return {where: (left_out[where], count) for where, count in asked.items() if left_out[where]}


def _row(samples: list[Sample], baseline: list[Sample]) -> Row:
    alike = [(ours, theirs) for ours, theirs in _pairs(samples, baseline) if ours.digest == theirs.digest]
    same = [one == other for ours, theirs in alike for one, other in zip(ours.texts, theirs.texts, strict=True)]
    whole = [each for each in samples if not each.reused_prefill]
    return Row(
        part=samples[0].part,
        group=samples[0].group,
        entrant=samples[0].entrant,
        prompts=sum(len(each.texts) for each in samples),
        prompt_tokens=_ratio([each.prompt_tokens for each in samples], [len(each.texts) for each in samples]),
        first_token_seconds=statistics.mean(each.first_token_seconds for each in whole) if whole else None,
        total_seconds=statistics.mean(each.total_seconds for each in whole) if whole else None,
        decode_tokens_per_second=rate(samples, decoding),
        total_tokens_per_second=rate(samples, overall),
        acceptance=_ratio([each.accepted_tokens for each in samples], [each.draft_tokens for each in samples]),
        tokens_per_step=_ratio(
            [each.tokens - len(each.texts) for each in samples], [each.decode_steps for each in samples]
        ),
        decode_speedup=speedup(samples, baseline, decoding),
        total_speedup=speedup(samples, baseline, overall),
        identical=sum(same),
        compared=len(same),
    )


def _pairs(samples: Sequence[Sample], others: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    by_prompt = {each.prompt: each for each in others}
    return [(each, by_prompt[each.prompt]) for each in samples if each.prompt in by_prompt]


def _ratio(above: Sequence[float | None], below: Sequence[float | None]) -> float | None:
    if None in above or None in below or not any(below):
        return None
    return sum(filter(None, above)) / sum(filter(None, below))
