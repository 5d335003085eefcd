"""A batch from start to end. Its models are loaded one at a time, so each has all the memory and cores."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lookup import EngineOptions, LoadError
from lookup_server.batch.lines import Line, read_lines
from lookup_server.batch.results import Results, open_results
from lookup_server.cli.console import show_progress


@dataclass(frozen=True, kw_only=True)
class Batch:
    input: Path
    output: Path
    model: str | None  # None: each line's own
    names: Sequence[str]  # what the lines call `model`
    options: EngineOptions

    def lines(self) -> Iterator[Line]:
        return read_lines(self.input, self.model)


@dataclass(frozen=True, kw_only=True)
class Totals:
    succeeded: int
    failed: int
    resumed: int  # results that an earlier run wrote


class _Assignment:
    """Which model is loaded for each line. None is the default model."""

    def __init__(self, batch: Batch) -> None:
        self._flag = batch.model
        self._first_by_job: dict[bool, str] = {}
        self._spellings: dict[str, str] = {}  # the first of each name, since the routes match in any case
        self._generators: set[str] = set()  # what the lines that generate name, which may be nothing

    def note(self, line: Line) -> None:
        if not line.embeds:
            self._generators.add((line.model or "").casefold())
        if line.model:
            self._first_by_job.setdefault(line.embeds, line.model)
            self._spellings.setdefault(line.model.casefold(), line.model)

    def model_of(self, line: Line) -> str | None:
        """A line that names none goes to the first model that another line names for the same job."""
        name = line.model or self._first_by_job.get(line.embeds)
        return self._flag or (name and self._spellings.get(name.casefold(), name))

    def embeds_beside_a_generator(self, model: str | None) -> bool:
        return not self._flag and bool(self._generators) and bool(model and model.casefold() not in self._generators)


def run_batch(batch: Batch) -> Totals:
    """The input is read afresh for each pass, so only ids are held in memory. Raises LoadError."""
    assignment = _Assignment(batch)
    ids = set()
    named: set[str | None] = set()
    for line in batch.lines():
        ids.add(line.id)
        if not line.fault:
            assignment.note(line)
            named.add(line.model)
    if not named:
        first = next(batch.lines(), None)
        raise LoadError(f"{batch.input} has no request that can be run. {first.fault if first else 'It is empty.'}")
    if batch.output.exists() and batch.output.samefile(batch.input):
        raise LoadError("--output is the input file. Pass another.")
    _require_a_served_name(batch, named)

    with open_results(batch.output, ids) as results:
        resumed = len(results)
        pending: Counter[str | None] = Counter()
        working: set[str | None] = set()  # the models that are known to load
        for line in batch.lines():
            if line.id in results.succeeded:
                working.add(assignment.model_of(line))
            elif results.has(line):
                continue
            elif line.fault:
                results.add_error(line, "invalid_line", line.fault)
            elif line.embeds and not assignment.model_of(line):
                results.add_error(line, "model_not_found", f"Line {line.number}: Name an embedding model.")
            else:
                pending[assignment.model_of(line)] += 1
        if pending:
            _run_models(batch, assignment, results, pending, working)
        return Totals(succeeded=len(results.succeeded), failed=len(results.failed), resumed=resumed)


def _require_a_served_name(batch: Batch, named: set[str | None]) -> None:
    """Otherwise the model would load only to answer every line with a 404."""
    if batch.model is None or None in named:
        return
    served = {name.casefold() for name in (*batch.names, *batch.options.lora_modules)}
    asked = sorted(filter(None, named))
    if not any(name.casefold() in served for name in asked):
        raise LoadError(
            f"The lines ask for the model {asked[0]!r:.200}, not for {batch.names[0]!r}. "
            f"To answer them with --model, pass --served-model-name {asked[0]:.200}."
        )


def _run_models(
    batch: Batch, assignment: _Assignment, results: Results, pending: Counter[str | None], working: set[str | None]
) -> None:
    """A model that fails to load costs only its own lines, unless the fault seems to be the run's and not theirs."""
    from lookup_server.batch.routes import Routes  # It loads torch.
    from lookup_server.placement import GENERATOR_OPTIONS, with_defaults

    def lines_of(model: str | None) -> Iterator[Line]:
        lines = (line for line in batch.lines() if not line.fault and not results.has(line))
        return (line for line in lines if assignment.model_of(line) == model)

    failures: dict[str | None, LoadError] = {}
    for model, count in pending.items():
        options = batch.options
        if assignment.embeds_beside_a_generator(model):
            options = with_defaults(options, GENERATOR_OPTIONS)
        try:
            with show_progress() as progress:
                routes = Routes(model, batch.names, options, progress)
        except LoadError as error:
            if model in working:
                raise
            failures[model] = error
            continue
        working.add(model)
        routes.answer_and_close(lines_of(model), count, results)
        del routes
        if len(pending) > 1:
            gc.collect()  # The app has cycles, which would keep these weights beside the next model's.
    for model, failure in failures.items():
        if not working:
            raise failure
        for line in lines_of(model):
            results.add_error(line, "model_not_found", f"Line {line.number}: {failure}")
