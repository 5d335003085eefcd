"""Runs rounds, and keeps what they measure however the run ends."""

import contextlib
import dataclasses
import datetime
import json
import platform
import re
import signal
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lookup import LoadError
from lookup.spec_decode.ngram.files import replace
from lookup_server.bench import chart
from lookup_server.bench.entrant import Entrant
from lookup_server.bench.figures import Row, rows
from lookup_server.bench.race import Race, Round
from lookup_server.bench.report import print_report, verdict
from lookup_server.bench.results import Part, Results, Sample
from lookup_server.cli.console import show_progress

FORMAT = "lookup bench"
VERSION = 1
_SAVE_SECONDS = 5


class ResultFiles:
    """A JSON file, and the chart beside it. Only an earlier run's files are ever overwritten."""

    def __init__(self, path: Path | None) -> None:
        self._started = datetime.datetime.now().astimezone()
        path = (path or Path()).expanduser()
        if path.is_dir():
            path /= f"lookup-bench-{self._started:%Y%m%d-%H%M%S}"
        stem = path.stem if path.suffix.lower() in (".json", ".svg") else path.name
        self.json = path.with_name(f"{stem}.json")
        self.chart = path.with_name(f"{stem}.svg")
        with _writing(self.json):  # now, and not after an hour of measuring
            for file, opening in ((self.json, f'{{\n "format": "{FORMAT}"'), (self.chart, chart.OPENING)):
                if file.exists() and not (file.is_file() and file.read_bytes().startswith(opening.encode())):
                    raise LoadError(f"{file} is not from `lookup bench`. It was left as it is; pass another --output.")
            if not self.json.exists():
                replace(self.json, [])
                self.json.unlink()

    def save(self, results: Results, *, draw: bool = True, **more: Any) -> list[Row]:
        figures = rows(results)
        document = {
            "format": FORMAT,
            "version": VERSION,
            "lookup_version": version("lookup-server"),
            "started": self._started.isoformat(timespec="seconds"),
            "verdict": verdict(results, figures),
            **more,
            "figures": [dataclasses.asdict(row) for row in figures],
            "figures_of_loops": [dataclasses.asdict(row) for row in rows(results, loops=True)],
            **dataclasses.asdict(results),
        }
        with _writing(self.json):
            replace(self.json, [json.dumps(document, indent=1).encode(), b"\n"])
            if draw and (drawing := chart.draw_chart(results, figures)):
                replace(self.chart, [drawing.encode()])
            else:
                self.chart.unlink(missing_ok=True)
        return figures

    def announce(self) -> None:
        print(f"\nWrote {self.json}" + (f" and {self.chart}" if self.chart.exists() else ""))
        if not chart.can_draw():
            print("For a chart too, install the `chart` extra, or run: pip install matplotlib")


@contextlib.contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"Can't write {file}: {error.strerror}. Pass another --output.") from error


def read_results(file: Path) -> Results:
    """What a run saved. In a file that does not mark loops, no answer counts as one."""
    try:
        saved = json.loads(file.read_bytes())
        if (saved["format"], saved["version"]) != (FORMAT, VERSION):
            raise ValueError
        fields = {each.name: saved[each.name] for each in dataclasses.fields(Results)}
        fields["samples"] = [Sample(**{**each, "part": Part(each["part"])}) for each in saved["samples"]]
    except OSError as error:
        raise LoadError(f"Can't read {file}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise LoadError(f"{file} is not a result of `lookup bench` in version {VERSION}.") from error
    return Results(**fields)


def new_results(entrants: Sequence[Entrant], /, **settings: Any) -> Results:
    described = [
        {
            "name": each.name,
            "url": each.endpoint.url,
            "body": dict(each.body),
            "is_lookup": each.is_lookup,
            "drafter": each.drafter,
        }
        for each in entrants
    ]
    return Results(described, settings)


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Being terminated, or losing the terminal, then ends a run as Ctrl-C does."""
    signals = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for each in signals:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in signals:
            signal.signal(each, signal.SIG_DFL)


def run_and_report(race: Race, rounds: Sequence[Round], output: ResultFiles, draw_often: bool = True) -> None:
    """It saves as it goes, between rounds, so that even a killed run leaves its results."""
    results = race.results
    saved = 0.0
    with contextlib.suppress(KeyboardInterrupt), show_progress() as progress:
        for done, round_ in enumerate(rounds):
            progress(f"Measuring {round_.part.replace('_', ' ')}", done, len(rounds))
            race.run(round_)
            if results.samples and time.monotonic() - saved > _SAVE_SECONDS:
                output.save(results, draw=draw_often)
                saved = time.monotonic()
        results.complete = True
    if not results.samples:
        raise LoadError(f"Nothing was measured. {results.failures[0] if results.failures else 'It was interrupted.'}")
    print_report(results, output.save(results))


def exit_status(results: Results) -> int:
    return 130 if not results.complete else 1 if results.failures else 0
