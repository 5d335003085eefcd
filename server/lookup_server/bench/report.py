"""The tables and the verdict."""

import io
import sys
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lookup_server.bench import figures
from lookup_server.bench.figures import Row, Speedup
from lookup_server.bench.results import Part, Results

_HEADINGS = {
    Part.FIRST_TURNS: ("First turns, cold: no cached prefix and no history", "bucket"),
    Part.LATER_TURNS: ("Later turns: only their own conversation is cached", "bucket"),
    Part.WARM: ("Warm: the same prompt again, with its answer in the history. A best case", "bucket"),
    Part.CONCURRENCY: ("Concurrency, cold: the speed-up is in total tokens/s", "at once"),
    Part.CONTEXT: ("Context length, cold", "tokens"),
    Part.CONTEXT_WARM: ("Context length, warm: the same prompt again, cached and in the history", "tokens"),
}
_ENOUGH_PROMPTS = 3
_NOTICEABLE = 1.03
_FAILURES_SHOWN = 5


def printable(text: str) -> str:
    """Names come from users' files and from servers. They must not steer a terminal, or break a chart."""
    return "".join(each if each.isprintable() else " " for each in text)


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def spread(speedup: Speedup | None) -> str:
    if not speedup:
        return "-"
    return f"{speedup.ratio:.2f}x" + (f" ({speedup.lowest:.2f}-{speedup.highest:.2f})" if speedup.prompts > 1 else "")


def print_table(title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < 2 else "right")
    for line in lines:
        table.add_row(*(Text(printable(cell)) for cell in line))
    console = Console(width=1000, highlight=False)  # A narrow terminal wraps lines, which is better than losing digits.
    console.print(Text(f"\n{title}", "bold"), table)


def print_report(results: Results, rows: Sequence[Row]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack the letters of a bucket's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    for prefix, shown in (("", rows), ("LOOPS, left out of the figures above. ", figures.rows(results, loops=True))):
        for part, (title, group) in _HEADINGS.items():
            if lines := [_line(row) for row in shown if row.part is part]:
                header = [group, "", "n", "first\ntoken s", "total\ns", "decode\ntok/s", "total\ntok/s", "accep-\nted"]
                print_table(prefix + title, [*header, "tok/\nstep", "speed-up\n(range)", "same\nanswer"], lines)
    print("", *map(printable, verdict(results, rows)), sep="\n")


def _line(row: Row) -> list[str]:
    group = row.group
    if row.part in (Part.CONTEXT, Part.CONTEXT_WARM):
        group = f"{row.prompt_tokens:.0f}" if row.prompt_tokens else f"~{group}"
    return [
        group,
        row.entrant,
        str(row.prompts),
        number(row.first_token_seconds, ".3f"),
        number(row.total_seconds, ".2f"),
        number(row.decode_tokens_per_second, ".1f"),
        number(row.total_tokens_per_second, ".1f"),
        number(row.acceptance, ".0%"),
        number(row.tokens_per_step, ".2f"),
        spread(row.total_speedup if row.part is Part.CONCURRENCY else row.decode_speedup),
        f"{row.identical}/{row.compared}" if row.compared else "-",
    ]


def verdict(results: Results, rows: Sequence[Row]) -> list[str]:
    """Speed is judged on cold first turns alone. Answers are compared everywhere, in loops too."""
    lines = []
    baseline, *others = results.names
    looping = figures.rows(results, loops=True)
    for name in others:
        own = [row for row in rows if row.entrant == name]
        if first_turns := [row for row in own if row.part is Part.FIRST_TURNS]:
            lines += [f"{name} against {baseline}:", *(f"  {row.group}: {_judge(row)}." for row in first_turns)]
        own += [row for row in looping if row.entrant == name]
        identical = sum(row.identical for row in own)
        compared = sum(row.compared for row in own)
        if compared and identical == compared:
            lines.append(f"The answers of {name} and {baseline} were identical in {compared} of {compared}.")
        elif compared:
            lines.append(f"The answers of {name} and {baseline} DIFFERED in {compared - identical} of {compared}.")
    return lines + list(_cautions(results))


def _judge(row: Row) -> str:
    decode = row.decode_speedup
    total = row.total_speedup
    if not decode:
        return "no answers that were long enough to compare"
    ratios = f"{decode.ratio:.2f}x in decoding" + (f", {total.ratio:.2f}x with the prompt's time" if total else "")
    if decode.prompts < _ENOUGH_PROMPTS:
        return f"too few prompts to tell ({ratios})"
    if decode.interval[0] > 1 and decode.ratio > _NOTICEABLE:
        return f"faster ({ratios})"
    if decode.interval[1] < 1 and decode.ratio < 1 / _NOTICEABLE:
        return f"slower ({ratios})"
    return f"no clear difference ({ratios})"


def _cautions(results: Results) -> Iterator[str]:
    for (part, group), (count, asked) in figures.loop_counts(results).items():
        where = group if part is Part.FIRST_TURNS else f"{part.replace('_', ' ')}, {group}"
        what = "waves" if part is Part.CONCURRENCY else "prompts"
        yield f"Left out because an answer looped: {count} of {asked} {what} in {where}."
    yield from results.notes
    for name in results.names:
        own = [each for each in results.samples if each.entrant == name and not each.reused_prefill]
        if any(each.part is Part.CONCURRENCY and not each.reached_limit for each in own):
            yield f"{name} ended some concurrent answers early, so their lengths were not equal."
        cold = (each for each in own if each.part in (Part.FIRST_TURNS, Part.CONTEXT) and each.prompt_tokens)
        if any((each.cached_tokens or 0) > max(64, (each.prompt_tokens or 0) / 2) for each in cold):
            yield f"{name} had most of a cold prompt in its cache, so its first-token times are too good."
    for failure in results.failures[:_FAILURES_SHOWN]:
        yield f"Failed: {failure}"
    if len(results.failures) > _FAILURES_SHOWN:
        yield f"The JSON has all {len(results.failures)} failures."
    if not results.complete:
        yield "The run was interrupted. These are the figures of the prompts that it finished."
