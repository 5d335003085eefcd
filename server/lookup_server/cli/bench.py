"""`lookup bench`."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from lookup import LoadError
from lookup.engine.params import Mode
from lookup_server.bench.client import Endpoint
from lookup_server.bench.entrant import Entrant, load_counter, probe_entrant, require_mode
from lookup_server.bench.own_server import start_server, wait_for_bigram_table
from lookup_server.bench.race import Race, concurrency_rounds, context_rounds, prompt_counter, task_rounds
from lookup_server.bench.record import ResultFiles, exit_status, interruptible, new_results, run_and_report
from lookup_server.bench.tasks import load_tasks, select
from lookup_server.cli import options
from lookup_server.cli.console import show_progress
from lookup_server.cli.encoding import Encoding

_OWN = "lookup"  # the name of the server that it starts
_MODES = ("off", "auto")
_MODES_WITH_DRAFTER = ("off", "lookup", "drafter", "auto")
_SWEEP_TOKENS = 64
_MOST_AT_ONCE = 512
_LONGEST_CONTEXT = 2**21

Many = list[str] | None


def bench(
    model: Annotated[str | None, typer.Argument(help="Start a server with this model. Default: as `serve`.")] = None,
    url: Annotated[Many, typer.Option(help="URL or NAME=URL of a running server. Repeatable.")] = None,
    body: Annotated[Many, typer.Option(help="JSON or NAME=JSON: extra fields of each request. Repeatable.")] = None,
    api_key: Annotated[Many, typer.Option(help="KEY, or NAME=KEY with several servers. Repeatable.")] = None,
    speculation: Annotated[
        str | None,
        typer.Option(
            help="The modes of a lookup server. Default: off,auto, or with a drafter off,lookup,drafter,auto."
        ),
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="JSON Lines, or a folder of text files.")] = None,
    encoding: Encoding = "utf-8",
    bucket: Annotated[Many, typer.Option(help="Only this bucket. Repeatable.")] = None,
    per_bucket: Annotated[int | None, typer.Option(min=0, help="Only the first prompts of each bucket.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Of every answer. Default: the task's own.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Times that everything is measured.")] = 1,
    warm: Annotated[bool, typer.Option("--warm", help="Also ask each prompt again, with its history.")] = False,
    concurrency: Annotated[str, typer.Option(help="Numbers of requests at once, or none.")] = "1,4",
    context: Annotated[str, typer.Option(help="Prompt lengths in tokens, or none.")] = "500,1500",
    tokenizer: Annotated[str | None, typer.Option(help="A model whose tokenizer counts unreported tokens.")] = None,
    wait: Annotated[bool | None, typer.Option(help="For the bigram table. Default: only with several servers.")] = None,
    output: Annotated[Path | None, typer.Option(help="The JSON file, or a folder. The chart goes beside it.")] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    runner: options.Runner = "auto",
    threads: options.Threads = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    draft_model: options.DraftModel = None,
    no_drafter: options.NoDrafter = False,
) -> None:
    """Does speculation pay on my prompts? With several servers: which is faster?"""
    modes = None if speculation is None else _modes(speculation)
    levels = _numbers("concurrency", concurrency, _MOST_AT_ONCE)
    lengths = _numbers("context", context, _LONGEST_CONTEXT)
    pool = select(load_tasks(prompts, encoding), bucket or (), max_tokens=max_tokens)
    tasks = select(pool, per_bucket=per_bucket)
    if not (tasks or levels or lengths):
        raise LoadError("There is nothing to measure with --per-bucket 0 and no --concurrency or --context.")
    if model and "://" in model:
        raise LoadError(f"To measure a running server, pass --url {model}.")
    starts = bool(model) or not url
    chosen = {"device": device, "dtype": dtype, "runner": runner, "threads": threads}
    chosen |= {"quantization": quantization, "kv-cache-dtype": kv_cache_dtype, "draft-model": draft_model}
    flags = [f"--{name}={value}" for name, value in chosen.items() if value not in ("auto", None)]
    if tensor_parallel_size > 1:
        flags.append(f"--tensor-parallel-size={tensor_parallel_size}")
    if no_drafter:
        flags.append("--no-drafter")
    if flags and not starts:
        raise LoadError(f"{flags[0]} applies only to a server that this command starts, not to one at --url.")
    urls = _named_urls(url or [], [_OWN] * starts)
    bodies = _bodies(body or [], [_OWN] * starts + list(urls))
    keys = _keys(api_key or [], list(urls))
    servers = [Entrant(name, Endpoint.parse(each, keys.get(name)), bodies[name]) for name, each in urls.items()]
    files = ResultFiles(output)

    with interruptible(), contextlib.ExitStack() as stack:
        with show_progress() as progress:
            count = load_counter(tokenizer, progress) if tokenizer else None
            servers = [probe_entrant(each, count) for each in servers]  # first, so that a wrong URL is reported at once
        if starts:
            endpoint, _ = stack.enter_context(start_server([*flags, "--", model] if model else flags))
            servers.insert(0, probe_entrant(Entrant(_OWN, endpoint, bodies[_OWN]), count))
        entrants = [entrant for each in servers for entrant in _in_modes(each, modes, alone=len(servers) == 1)]
        results = new_results(entrants, prompts=str(prompts or "bundled"), repeats=repeats, max_tokens=max_tokens)
        with show_progress() as progress:
            several = len({each.endpoint.url for each in servers}) > 1
            for endpoint in dict.fromkeys(each.endpoint for each in servers if each.is_lookup):
                results.notes += wait_for_bigram_table(endpoint, several if wait is None else wait, progress)
        tokens = max_tokens or _SWEEP_TOKENS
        rounds = task_rounds(tasks, repeats, warm) + concurrency_rounds(pool, levels, tokens, repeats)
        if lengths:
            rounds += context_rounds(pool, lengths, tokens, repeats, prompt_counter(entrants[0], pool, count))
        run_and_report(Race(entrants, results, count), rounds, files)
        files.announce()
    raise typer.Exit(exit_status(results))


def _in_modes(server: Entrant, modes: list[str] | None, alone: bool) -> list[Entrant]:
    if not server.is_lookup or "speculation" in server.body:
        return [server]
    chosen = modes or (_MODES_WITH_DRAFTER if server.drafter else _MODES)
    if "drafter" in chosen:
        require_mode(server.in_mode("drafter", server.name))
    return [server.in_mode(mode, mode if alone else f"{server.name} {mode}") for mode in chosen]


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(text.lower().replace(",", " ").split()))


def _modes(text: str) -> list[str]:
    if not (modes := _words(text)) or not set(modes) <= set(get_args(Mode)):
        raise LoadError(
            f"--speculation takes some of off, auto, lookup, drafter and classic, with commas, not {text!r}."
        )
    return modes


def _numbers(flag: str, text: str, most: int) -> list[int]:
    if (words := _words(text)) in ([], ["none"]):
        return []
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", word) and int(word) <= most for word in words):
        raise LoadError(f"--{flag} takes numbers from 1 to {most} with commas between them, or none, not {text!r}.")
    return [int(word) for word in words]


def _named_urls(texts: list[str], taken: list[str]) -> dict[str, str]:
    urls: dict[str, str] = {}
    for text in texts:
        name, _, url = text.partition("=")
        if not url or "://" in name:
            name = ""
            url = text
        name = name.strip() or Endpoint.parse(url).url.split("/")[2]
        if name.casefold() in map(str.casefold, [*urls, *taken]):
            raise LoadError(f"Two servers are named {name!r}. Name each one, as in --url NAME=URL.")
        urls[name] = url
    return urls


def _split_name(text: str, names: list[str]) -> tuple[str | None, str]:
    start, equals, rest = text.partition("=")
    name = next((name for name in names if equals and name.casefold() == start.strip().casefold()), None)
    return name, rest if name else text


def _bodies(texts: list[str], names: list[str]) -> dict[str, dict[str, Any]]:
    bodies: dict[str, dict[str, Any]] = {name: {} for name in names}
    for text in texts:
        name, source = _split_name(text, names)
        try:
            fields = json.loads(source)
        except ValueError:
            fields = None
        if not isinstance(fields, dict):
            raise LoadError(f"--body takes a JSON object, alone or after one of {'=, '.join(names)}=, not {text!r}.")
        if own := fields.keys() & {"messages", "stream", "max_tokens", "max_completion_tokens", "cache_salt", "n"}:
            raise LoadError(f"--body can't set {min(own)}, which the measurement depends on.")
        for each in [name] if name else names:
            bodies[each].update(fields)
    return bodies


def _keys(texts: list[str], names: list[str]) -> dict[str, str]:
    """A key goes only to the server that it was given for."""
    keys = {}
    if not texts and len(names) == 1:
        texts = os.environ.get("LOOKUP_API_KEY", "").split()[:1]
    for text in texts:
        name, key = _split_name(text, names)
        if not name and len(names) != 1:
            raise LoadError("Say which --url the key is for, as in --api-key NAME=KEY.")
        keys[name or names[0]] = key.strip()
    return keys
