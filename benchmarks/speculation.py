"""Measured decode speed of `auto` against `off` and `classic`. Every answer is checked to be the same.

Variants take turns on each prompt. The history starts empty, and under one salt `auto` sees a prompt only once.
Prompts whose answer loops are left out.
"""

import argparse
import dataclasses
import json
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

from benchmarks.loops import left_out
from benchmarks.suite import (
    Run,
    decode_rate,
    print_table,
    run,
    speculation,
    tokens_per_step,
    wait_for_bigram_table,
)
from lookup import SamplingParams, StepReport
from lookup.engine.engine import InternalEngine
from lookup.engine.params import CPU_MODEL
from lookup.spec_decode.ngram.history import History
from lookup.spec_decode.proposers.lookup import LookupProposer
from lookup.spec_decode.proposers.recycling import RecyclingProposer
from lookup_server.bench.tasks import Task, load_tasks, select

Runs = dict[str, list[Run]]  # by variant

CLASSIC = ["classic:2", "classic:5", "classic:11", "classic:17"]
AT_ONCE = 16
EDIT, OPEN = ("edit-heavy", "edit"), ("reasoning-heavy", "open")  # the names that such a bucket may have
SHIPMENTS = [
    ("roasted coffee beans", "Santos", "Rotterdam", 18),
    ("wind turbine blades", "Esbjerg", "Aberdeen", 240),
    ("frozen salmon fillets", "Bergen", "Yokohama", 22),
    ("ceramic floor tiles", "Valencia", "Baltimore", 96),
    ("recycled paper pulp", "Gothenburg", "Alexandria", 310),
    ("unrefined cane sugar", "Durban", "Liverpool", 75),
]


def params(task: Task, variant: str, salt: str, **fields: object) -> SamplingParams:
    base = SamplingParams(temperature=0, max_tokens=task.max_tokens, speculation=speculation(variant), cache_salt=salt)
    return dataclasses.replace(base, **fields)  # type: ignore[arg-type]


def fresh() -> str:
    return uuid.uuid4().hex


def forget(engine: InternalEngine) -> None:
    """Empty the history and the recycled logits, and keep the prefix cache."""
    speculator = engine.speculator
    speculator.proposer(LookupProposer).history = History()
    speculator.proposer(RecyclingProposer).table[:] = 0


def race(
    engine: InternalEngine,
    tasks: list[Task],
    variants: Callable[[Task], dict[str, SamplingParams]],
    elsewhere: Mapping[str, InternalEngine] = MappingProxyType({}),
) -> dict[str, Runs]:
    """By bucket, without the prompts whose answer loops. A variant may run `elsewhere` than in `engine`."""
    runs: dict[str, Runs] = defaultdict(lambda: defaultdict(list))
    turns = Counter[str]()  # by bucket, or three buckets in rotation would each keep one order of three variants
    for task in tasks:
        turn = turns[task.bucket]
        turns[task.bucket] += 1
        entries, prompt = list(variants(task).items()), engine.render(task.messages)
        (first, its_params), *rest = entries[turn % len(entries) :] + entries[: turn % len(entries)]
        answer = run(elsewhere.get(first, engine), prompt, its_params)
        if left_out(engine, task, answer.tokens):
            continue
        others = [(name, run(elsewhere.get(name, engine), prompt, each)) for name, each in rest]
        for name, each in [(first, answer), *others]:
            assert each.tokens == answer.tokens, f"{task.id}: the answers differ"
            runs[task.bucket][name].append(each)
    return runs


def compare(title: str, buckets: Collection[Runs], slow: str, fast: str) -> None:
    theirs, ours = ([each for runs in buckets for each in runs[name]] for name in (slow, fast))
    if not ours:
        print(f"{title}: no answer to compare", flush=True)
        return
    before, after = decode_rate(theirs), decode_rate(ours)
    steps = f"{tokens_per_step(theirs):.2f} and {tokens_per_step(ours):.2f} tokens per step"
    print(f"{title}: {slow} {before:.1f} tokens/s, {fast} {after:.1f} ({after / before:.2f}x); {steps}", flush=True)


def buckets(engine: InternalEngine, tasks: list[Task]) -> None:
    salt, names, rows = fresh(), ["off", "auto", *CLASSIC], []
    for bucket, own in race(engine, tasks, lambda task: {name: params(task, name, salt) for name in names}).items():
        off = decode_rate(own["off"])
        ratios = [f"{decode_rate(own[name]) / off:.2f}x" for name in names[1:]]
        rows.append([bucket, f"{off:.1f}", *ratios, f"{tokens_per_step(own['auto']):.2f}"])
    print_table(["bucket", "off tokens/s", *names[1:], "auto's tokens per step"], rows)


def sampled(engine: InternalEngine, tasks: list[Task]) -> None:
    salt = fresh()
    runs = race(
        engine, tasks, lambda t: {name: params(t, name, salt, temperature=0.7, seed=1) for name in ("off", "auto")}
    )
    for bucket, own in runs.items():
        compare(f"{bucket} at temperature 0.7", [own], "off", "auto")


def nothing_to_copy(engine: InternalEngine, tasks: list[Task]) -> None:
    """At temperature 2 the text is noise."""
    noise = {"temperature": 2, "seed": 1, "ignore_eos": True, "max_tokens": 64}
    prompts = [task for task in tasks if task.bucket in OPEN] * 2
    runs = race(engine, prompts, lambda task: {name: params(task, name, fresh(), **noise) for name in ("off", "auto")})
    compare("nothing to copy", runs.values(), "off", "auto")


def concurrent(engine: InternalEngine, tasks: list[Task]) -> None:
    """The buckets with the least to copy, with equal lengths and their prompts already computed."""
    chosen = sorted(tasks, key=lambda task: task.bucket in EDIT)[:AT_ONCE]
    prompts, salt, length = [engine.render(task.messages) for task in chosen], fresh(), 64
    seconds, answers = defaultdict[str, float](float), set()

    def ask(variant: str) -> tuple[tuple[int, ...], ...]:
        each = params(chosen[0], variant, salt, max_tokens=length, ignore_eos=True)
        with ThreadPoolExecutor(len(prompts)) as pool:
            return tuple(pool.map(lambda prompt: tuple(run(engine, prompt, each).tokens), prompts))

    first = zip(chosen, prompts, ask("off"), strict=True)
    if not (prompts := [prompt for task, prompt, answer in first if not left_out(engine, task, answer)]):
        return
    for variant in ("off", "auto", "auto", "off") * 3:
        forget(engine)
        start = time.perf_counter()
        answers.add(ask(variant))
        seconds[variant] += time.perf_counter() - start
    assert len(answers) == 1, "the answers differ"
    off, auto = (6 * len(prompts) * length / seconds[variant] for variant in ("off", "auto"))
    print(f"{len(prompts)} at once: off {off:.1f} tokens/s, auto {auto:.1f} ({auto / off:.2f}x)", flush=True)


def predictions(engine: InternalEngine, tasks: list[Task]) -> None:
    def with_original(task: Task) -> dict[str, SamplingParams]:
        code = task.messages[0]["content"].split("```")[1].partition("\n")[2]
        return {"auto": params(task, "auto", fresh()), "predicted": params(task, "auto", fresh(), prediction=code)}

    edits = [task for task in tasks if task.bucket in EDIT and "```" in task.messages[0]["content"]]
    compare("edit", race(engine, edits * 2, with_original).values(), "auto", "predicted")
    runs: Runs = defaultdict(list)
    for task in (task for task in tasks if task.bucket in OPEN):
        prompt = engine.render(task.messages)
        plain = run(engine, prompt, params(task, "off", fresh()))
        if left_out(engine, task, plain.tokens):
            continue
        runs["off"].append(plain)
        altered = [1000 + (token + 1) % 9000 if i % 20 == 19 else token for i, token in enumerate(plain.tokens)]
        runs["predicted"].append(run(engine, prompt, params(task, "auto", fresh(), prediction=engine.decode(altered))))
        assert runs["predicted"][-1].tokens == plain.tokens, f"{task.id}: the answers differ"
    compare("open, every 20th predicted token altered", [runs], "off", "predicted")


def extraction(engine: InternalEngine, tasks: list[Task]) -> None:
    """JSON from a document, under a schema."""
    fields = {name: {"type": "string"} for name in ("cargo", "port_of_loading", "port_of_discharge")}
    fields["weight_in_tonnes"] = {"type": "integer"}
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "items": record, "minItems": 3, "maxItems": 3}
    documents = []
    for first in range(4):
        facts = (
            f"A load of {cargo} left {origin} for {destination}, weighing {tonnes} tonnes."
            for cargo, origin, destination, tonnes in SHIPMENTS[first : first + 3]
        )
        content = f"{' '.join(facts)}\n\nExtract every shipment as JSON."
        documents.append(
            Task(f"extraction-{first}", "extraction", [{"role": "user", "content": content}], max_tokens=200)
        )
    grammar = f"start: %json {json.dumps(schema)}"
    runs = race(
        engine, documents, lambda t: {name: params(t, name, fresh(), grammar=grammar) for name in ("off", "auto")}
    )
    compare("extraction under a schema", runs.values(), "off", "auto")


PARTS = {part.__name__: part for part in (buckets, sampled, nothing_to_copy, concurrent, predictions, extraction)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="as for `lookup bench`; else the bundled tasks")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    tasks, steps = select(load_tasks(args.prompts)), list[StepReport]()
    with InternalEngine(args.model, on_step=steps.append) as engine:
        wait_for_bigram_table(engine)
        for name in args.only:
            PARTS[name](engine, tasks)
    guessed = [step.seconds for step in steps if step.drafted.keys() - {"context"}]  # Only `auto` has other sources.
    outside = sum(seconds["draft"] + seconds["commit"] for seconds in guessed)
    print(
        f"Drafting, committing and learning took {outside / sum(sum(s.values()) for s in guessed):.1%} of auto's steps."
    )


if __name__ == "__main__":
    main()
