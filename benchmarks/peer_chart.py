"""The README's chart: lookup beside each program's best setting in each bucket."""

from pathlib import Path

from benchmarks.peer_ratios import PROGRAMS, best_of, settings_of
from lookup import LoadError
from lookup_server.bench import chart
from lookup_server.bench.figures import decoding, grouped, rows
from lookup_server.bench.results import Results


def write_chart(results: Results, file: Path) -> None:
    ours = {each["name"] for each in results.entrants if each["is_lookup"]}
    shown = {
        where: ours | {best_of(settings_of(results, program), samples, decoding) for program in PROGRAMS}
        for where, samples in grouped(results).items()
    }
    drawing = chart.draw_chart(results, [row for row in rows(results) if row.entrant in shown[row.part, row.group]])
    if not drawing:
        raise LoadError("A chart needs matplotlib, and results of the part `decode`.")
    try:
        if file.exists() and not file.read_bytes().startswith(chart.OPENING.encode()):
            raise LoadError(f"{file} is not a chart of `lookup bench`. It was left as it is; pass another --chart.")
        file.write_text(drawing, "utf-8")
    except OSError as error:
        raise LoadError(f"Can't write {file}: {error.strerror}. Pass another --chart.") from error
    print(f"\nWrote {file}")
