"""What a race against the peers comes to: the ratios, and each server's memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.peer_servers import IK, LLAMA, TRANSFORMERS
from lookup_server.bench.figures import Measure, decoding, first_token, grouped, overall, rate, speedup
from lookup_server.bench.report import print_table, spread
from lookup_server.bench.results import Part, Results, Sample

OFF = "lookup off"
AUTO = "lookup auto"
LOOKUP_ALONE = "lookup alone"
DRAFTER_ALONE = "drafter alone"
MODES = {OFF: "off", LOOKUP_ALONE: "lookup", DRAFTER_ALONE: "drafter", AUTO: "auto"}  # by entrant


@dataclass(frozen=True)
class Ratio:
    """Above 1, lookup is the faster."""

    what: str
    against: str
    ratio: float
    shown: str


def ratios(results: Results) -> Iterator[Ratio]:
    groups, limit = grouped(results), results.settings.get("limit_tokens_per_second")
    programs = [[name for name in results.names if name.startswith(each)] for each in (LLAMA, IK, TRANSFORMERS)]
    halves = [[LOOKUP_ALONE, DRAFTER_ALONE]]

    def versus(what: str, ours: str, rivals: Sequence[Sequence[str]], measure: Measure) -> Iterator[Ratio]:
        """Against the best of each list of names."""
        for names in rivals:
            found = [(each, name) for name in names if (each := speedup(samples[ours], samples.get(name, []), measure))]
            if found:
                least, name = min(found, key=lambda pair: pair[0].ratio)
                yield Ratio(what, name, least.ratio, spread(least))

    def over(what: str, against: str, ours: list[Sample], theirs: float | None, measure: Measure) -> Iterator[Ratio]:
        if theirs and (speed := rate(ours, measure)):
            yield Ratio(what, against, speed / theirs, f"{speed / theirs:.2f}x")

    for (part, group), samples in groups.items():
        if part is Part.FIRST_TURNS:
            yield from versus(f"{group}: decode, off", OFF, [[f"{LLAMA} plain"], [f"{IK} plain"]], decoding)
            yield from over(f"{group}: decode, off", "the bandwidth limit", samples[OFF], limit, decoding)
            yield from versus(f"{group}: decode, auto, against the best peer", AUTO, programs, decoding)
            yield from versus(f"{group}: decode, auto", AUTO, [[OFF]], decoding)
            yield from versus(f"{group}: decode, auto, against the better source alone", AUTO, halves, decoding)
            yield from versus(f"{group}: first token, auto", AUTO, [[OFF]], first_token)
            yield from versus(f"{group}: whole request, auto", AUTO, [[OFF]], overall)
            yield from versus(f"{group}: first token, against the fastest peer", AUTO, programs, first_token)
            yield from versus(f"{group}: whole request, against the best peer", AUTO, programs, overall)
        elif part is Part.CONTEXT:
            yield from versus(f"first token of {group}, auto", AUTO, [[OFF]], first_token)
            yield from versus(f"first token of {group}, against the fastest peer", AUTO, programs, first_token)
        elif part is Part.CONTEXT_WARM:
            what, cold = f"first token of {group}, cached", rate(groups[Part.CONTEXT, group][AUTO], first_token)
            yield from over(what, "itself, cold", samples[AUTO], cold, first_token)
            yield from versus(f"{what}, against the fastest peer", AUTO, programs, first_token)
        elif part is Part.CONCURRENCY and group != "1":
            for name, mode in ((OFF, "off"), (AUTO, "auto")):
                what, alone = f"{group} at once, {mode}", groups.get((part, "1"), {}).get(name, [])
                yield from versus(what, name, programs, overall)
                yield from over(what, "itself, one at a time", samples[name], rate(alone, overall), overall)
            yield from versus(f"{group} at once, auto, against the better source alone", AUTO, halves, overall)


def print_summary(results: Results) -> None:
    settings = results.settings
    lines = [[each.what, each.against, each.shown] for each in ratios(results)]
    print_table("Ratios: above 1, lookup is the faster", ["lookup", "against", "ratio (range)"], lines)
    if resident := settings.get("resident_bytes"):
        lines = [[name, f"{each['started'] / 1e9:.2f}", f"{each['most'] / 1e9:.2f}"] for name, each in resident.items()]
        print_table("Resident memory, GB", ["server", "after its warm-up", "the most after any turn"], lines)
    asked = {each.key for each in results.samples if each.part is Part.FIRST_TURNS}
    print(f"\nLeft out as loops: {len(asked & results.left_out)} of {len(asked)} prompts in decode.")
    print(*results.notes, sep="\n")
    if limit := settings.get("limit_tokens_per_second"):
        print(f"The best read of a buffer of the weights' size allows {limit:.1f} tokens/s.")
    print("; ".join(filter(None, [settings.get("hardware"), *settings.get("versions", ())])))
