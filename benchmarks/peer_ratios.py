"""What a race against the peers comes to: the ratios, and each server's memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.peer_servers import IK, LLAMA, PLAIN, TRANSFORMERS
from lookup_server.bench.figures import Measure, decoding, first_token, grouped, overall, rate, speedup
from lookup_server.bench.report import number, print_table, printable, spread
from lookup_server.bench.results import Part, Results, Sample

OFF = "lookup off"
AUTO = "lookup auto"
LOOKUP_ALONE = "lookup alone"
DRAFTER_ALONE = "drafter alone"
MODES = {OFF: "off", LOOKUP_ALONE: "lookup", DRAFTER_ALONE: "drafter", AUTO: "auto"}  # by entrant
PROGRAMS = (LLAMA, IK, TRANSFORMERS)

Samples = Mapping[str, Sequence[Sample]]  # by entrant


@dataclass(frozen=True)
class Ratio:
    """Above 1, lookup is the faster. For memory, it is the larger."""

    what: str
    against: str
    ratio: float
    shown: str
    prompts: int | None = None


def whole_request(sample: Sample) -> tuple[float, float]:
    return 1, sample.total_seconds


def settings_of(results: Results, program: str) -> list[str]:
    return [name for name in results.names if name.startswith(program)]


def best_of(names: Sequence[str], samples: Samples, measure: Measure) -> str | None:
    """Two are compared on the prompts that both answered, since one may have been asked only the first few."""
    measured = [name for name in names if rate(samples.get(name, []), measure)]
    best = max(measured, key=lambda name: len(samples[name]), default=None)
    for name in measured:
        if best and (lead := speedup(samples[name], samples[best], measure)) and lead.ratio > 1:
            best = name
    return best


def _against_best(what: str, ours: str, names: Sequence[str], samples: Samples, measure: Measure) -> Iterator[Ratio]:
    best = best_of(names, samples, measure)
    if best and (found := speedup(samples[ours], samples[best], measure)):
        yield Ratio(what, best, found.ratio, spread(found), found.prompts)


def _with_every_turn(names: Sequence[str], samples: Samples, results: Results) -> list[str]:
    turns = results.settings["agent_turns"]
    return [name for name in names if len(samples[name]) == turns == len(samples[AUTO])]


def main_ratios(results: Results) -> Iterator[Ratio]:
    """Against the best of all the peers that lasted the race."""
    died = results.settings.get("died", ())
    peers = [name for program in PROGRAMS for name in settings_of(results, program) if name not in died]
    plain = [name for name in peers if name in (*PLAIN, TRANSFORMERS)]
    for (part, group), samples in grouped(results).items():
        if part is Part.FIRST_TURNS:
            yield from _against_best(f"{group}: auto over the best peer", AUTO, peers, samples, decoding)
            yield from _against_best(f"{group}: off over the best plain peer", OFF, plain, samples, decoding)
            yield from _against_best(f"{group}: auto over off", AUTO, [OFF], samples, decoding)
        elif part is Part.CONTEXT:
            yield from _against_best(f"first token of {group}", AUTO, peers, samples, first_token)
        elif part is Part.AGENT:
            finishers = _with_every_turn(peers, samples, results)
            yield from _against_best(f"agent's workload of {group}", AUTO, finishers, samples, whole_request)
    peaks = {name: each.get("peak", each["most"]) for name, each in results.settings.get("resident_bytes", {}).items()}
    for name in plain:
        if peaks.get(AUTO) and peaks.get(name):
            ratio = peaks[AUTO] / peaks[name]
            shown = f"{ratio:.2f}x ({peaks[AUTO] / 1e9:.2f} over {peaks[name] / 1e9:.2f} GB)"
            yield Ratio("peak memory, where less is better", name, ratio, shown)


def ratios(results: Results) -> Iterator[Ratio]:
    """Against each program by itself."""
    groups = grouped(results)
    limit = results.settings.get("limit_tokens_per_second")
    programs = [settings_of(results, program) for program in PROGRAMS]
    halves = [[LOOKUP_ALONE, DRAFTER_ALONE]]

    def versus(what: str, ours: str, rivals: Sequence[Sequence[str]], measure: Measure) -> Iterator[Ratio]:
        """Against the best of each list of names."""
        for names in rivals:
            yield from _against_best(what, ours, names, samples, measure)

    def over(what: str, against: str, ours: list[Sample], theirs: float | None, measure: Measure) -> Iterator[Ratio]:
        if theirs and (speed := rate(ours, measure)):
            yield Ratio(what, against, speed / theirs, f"{speed / theirs:.2f}x")

    for (part, group), samples in groups.items():
        if part is Part.FIRST_TURNS:
            yield from versus(f"{group}: decode, off", OFF, [[name] for name in PLAIN], decoding)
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
        elif part is Part.AGENT:
            finishers = [_with_every_turn(names, samples, results) for names in programs]
            yield from versus(f"agent's workload of {group}, against the best peer", AUTO, finishers, whole_request)
        elif part is Part.CONCURRENCY and group != "1":
            for name, mode in ((OFF, "off"), (AUTO, "auto")):
                what, alone = f"{group} at once, {mode}", groups.get((part, "1"), {}).get(name, [])
                yield from versus(what, name, programs, overall)
                yield from over(what, "itself, one at a time", samples[name], rate(alone, overall), overall)
            yield from versus(f"{group} at once, auto, against the better source alone", AUTO, halves, overall)


def _print_ratios(title: str, found: Iterator[Ratio]) -> None:
    lines = [[each.what, each.against, each.shown, number(each.prompts, "d")] for each in found]
    print_table(title, ["lookup", "against", "ratio (range)", "prompts"], lines)


def _print_agent_turns(samples: Samples) -> None:
    lines = []
    for name, turns in samples.items():
        for turn, each in enumerate(turns, 1):
            counts = [number(each.prompt_tokens, "d"), number(each.cached_tokens, "d"), str(each.tokens)]
            times = [f"{each.first_token_seconds:.2f}", f"{each.total_seconds:.2f}"]
            lines.append([name, str(turn), *counts, *times, "loops" if each.looping_answers else ""])
        if turns:
            generated = sum(each.tokens for each in turns)
            waiting = sum(each.first_token_seconds for each in turns)
            total = sum(each.total_seconds for each in turns)
            lines.append([name, "all", "", "", str(generated), f"{waiting:.2f}", f"{total:.2f}", ""])
    header = ["", "turn", "prompt\ntokens", "cached", "generated", "first\ntoken s", "total\ns", ""]
    print_table("The agent's workload", header, lines)


def print_summary(results: Results) -> None:
    settings = results.settings
    for (part, _), samples in grouped(results).items():
        if part is Part.AGENT:
            _print_agent_turns(samples)
    _print_ratios("Ratios: above 1, lookup is the faster", ratios(results))
    if resident := settings.get("resident_bytes"):
        lines = [
            [name, *(f"{each[key] / 1e9:.2f}" if key in each else "-" for key in ("started", "most", "peak"))]
            for name, each in resident.items()
        ]
        print_table("Resident memory, GB", ["server", "after its warm-up", "the most after any turn", "peak"], lines)
    _print_ratios("The main ratios", main_ratios(results))
    for name in settings.get("died", ()):
        print(printable(f"{name} died during the race, so it is not in the main ratios."))
    asked = {each.key for each in results.samples if each.part is Part.FIRST_TURNS}
    print(f"\nLeft out as loops: {len(asked & results.left_out)} of {len(asked)} prompts in decode.")
    print(*results.notes, sep="\n")
    if limit := settings.get("limit_tokens_per_second"):
        print(f"The best read of a buffer of the weights' size allows {limit:.1f} tokens/s.")
    print("; ".join(filter(None, [settings.get("hardware"), *settings.get("versions", ())])))
