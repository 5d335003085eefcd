"""Races lookup against llama-server, ik_llama.cpp and transformers on a CPU, with the same weights and threads.

See docs/dev/benchmarks.md.
"""

import argparse
import contextlib
import dataclasses
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.agent import agent_rounds
from benchmarks.bandwidth import Bandwidth, bytes_per_token
from benchmarks.peer_chart import write_chart
from benchmarks.peer_lineup import Lineup, parse_lineups
from benchmarks.peer_race import PeerRace, prefill_groups
from benchmarks.peer_ratios import AUTO, MODES, OFF, main_ratios, print_summary, ratios
from benchmarks.peer_servers import (
    GENERATE_SERVER,
    IK,
    LLAMA,
    GgufSetup,
    Peer,
    Servers,
    environment,
    ik_peers,
    llama_peers,
    transformers_peers,
)
from lookup import LoadError
from lookup.host import usable_cores
from lookup.progress import silent
from lookup_server.bench import race, record
from lookup_server.bench.client import Endpoint, RefusedError, UnreachableError
from lookup_server.bench.entrant import CountTokens, Entrant, load_counter, probe_entrant
from lookup_server.bench.figures import rows
from lookup_server.bench.own_server import start_server, wait_for_bigram_table
from lookup_server.bench.report import print_report
from lookup_server.bench.tasks import Task, load_tasks, select
from lookup_server.cli.console import show_progress

DEFAULT_PARTS = ("decode", "first-token", "concurrency", "bandwidth")
PARTS = (*DEFAULT_PARTS, "agent")
LLAMA_PEERS = llama_peers("", GgufSetup())
IK_PEERS = ik_peers("", GgufSetup())
TRANSFORMERS_PEERS = transformers_peers("", "", "")
PEERS = LLAMA_PEERS | IK_PEERS | TRANSFORMERS_PEERS
_BANDWIDTH_READINGS = 2
_AGENT_MARGIN = 128  # tokens, for a chat template that adds more than was allowed for
_SHARED_PREFILL = (
    "In decode, the settings of one program shared each prompt's prefill. "
    "First-token and total times there count only the answers that computed it."
)

RoundsByPart = dict[str, list[race.Round]]  # by part


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return int(text)


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for lookup: a hub name, folder or GGUF file")
    add("--llama-server", default="llama-server", help="the path of that program")
    add("--ik-server", help="the path of ik_llama.cpp's llama-server, which then races too")
    add("--gguf", help="the file for those two; else --model")
    add("--draft-model", help="a trained drafter for lookup; the peers that use it need a GGUF file")
    add("--temperature", type=float, default=0.0, help="of every request, with a fixed seed and no other sampler")
    add("--tokenizer", help="a model whose tokenizer sizes the long prompt; else --model, or for a file an estimate")
    add("--peers", nargs="*", choices=list(PEERS), help="who races; else all that can of llama and ik")
    add("--python", default=sys.executable, help="the Python that has transformers installed")
    add("--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="for transformers; auto tries both")
    add("--threads", type=int, default=usable_cores(), help="of every server")
    add("--parts", nargs="+", choices=PARTS, default=DEFAULT_PARTS, help="what to measure")
    add("--prompts", type=Path, help="as for `lookup bench`; else the bundled tasks")
    add("--buckets", nargs="+", default=(), help="for decode; else all")
    add("--per-bucket", type=int, help="prompts for decode, not counting those that loop; else all")
    add("--max-tokens", type=int, help="of an answer in decode; else each task's own")
    add("--first-token-repeats", type=int, default=2, help="prompts of that length")
    add("--prompt-tokens", type=int, default=1000, help="for first-token")
    add("--at-once", nargs="+", type=int, default=[8], help="for concurrency; the peers race only at the largest")
    add("--concurrency-bucket", help="else the last bucket")
    add("--concurrency-tokens", type=int, default=64, help="of every concurrent answer")
    add("--concurrency-repeats", type=int, default=2, help="waves; one is over too soon to be trusted")
    add("--agent-tokens", type=positive, default=8000, help="of the agent's conversation at its end")
    add("--agent-turns", type=positive, default=10, help="of that conversation")
    add("--agent-answer-tokens", type=positive, default=128, help="of each of its answers")
    add("--entrants", nargs="+", default=(), help="who races in a part or bucket, as in edit=off,auto,ik-short,llama:3")
    add("--drop-after", type=positive, help="prompts, after which a clearly slower peer leaves a bucket")
    add("--share-prefill", action="store_true", help="in decode, each program prefills a prompt for all its settings")
    add("--no-wait", action="store_true", help="don't wait for the bigram table; only for trying things out")
    add("--output", type=Path, help="the JSON file; the chart goes beside it")
    add("--report", type=Path, help="print the tables of an earlier run's JSON file, and race nothing")
    add("--chart", type=Path, help="also write a chart with only each program's best setting in each bucket")
    return parser.parse_args(arguments)


def output_of(command: Sequence[str], flag: str, threads: int) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment(threads))
    except OSError as error:
        raise LoadError(f"Can't run {flag} {command[0]}: {error.strerror}.") from error
    if done.returncode:
        raise LoadError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def settle_peers(args: argparse.Namespace) -> None:
    """Fills in `args.peers`, and refuses the settings that lack their program or their draft model."""
    if args.peers is None:
        known = LLAMA_PEERS | (IK_PEERS if args.ik_server else {})
        args.peers = [key for key, peer in known.items() if args.draft_model or not peer.needs_draft_model]
    for key in args.peers:
        if key in IK_PEERS and not args.ik_server:
            raise LoadError(f"The peer {key} needs --ik-server.")
        if PEERS[key].needs_draft_model:
            args.draft_model = str(Path(args.draft_model or "").expanduser())
            if not Path(args.draft_model).is_file():
                raise LoadError(
                    f"The peer {key} needs a GGUF file in --draft-model. Name one, or choose other --peers."
                )


def check_peers(args: argparse.Namespace) -> list[str]:
    """Their versions. It settles `args.peers`, `args.gguf` and `args.dtype`, and refuses what can't race."""
    if not 0 <= args.temperature <= 2:
        raise LoadError(f"--temperature must be from 0 to 2, not {args.temperature}.")
    settle_peers(args)
    versions = []
    for name, keys, flag, program in (
        (LLAMA, LLAMA_PEERS, "--llama-server", args.llama_server),
        (IK, IK_PEERS, "--ik-server", args.ik_server),
    ):
        if set(args.peers) & set(keys):
            args.gguf = str(Path(args.gguf or args.model).expanduser())
            if not Path(args.gguf).is_file():
                raise LoadError(f"{name} needs a GGUF file in --gguf or --model, and {args.gguf} is no file.")
            done = output_of([program, "--version"], flag, args.threads)
            versions += [f"{name} {line}" for line in (done.stdout + done.stderr).splitlines() if "version" in line]
    if set(args.peers) & set(TRANSFORMERS_PEERS):
        if args.temperature:
            raise LoadError("transformers races only at --temperature 0. Leave it out of --peers.")
        if Path(args.model).expanduser().is_file():
            raise LoadError("transformers needs a hub name or a folder in --model. Leave it out of --peers.")
        listing = "import importlib.metadata as m; print(*(f'{n}=={m.version(n)}' for n in ('transformers', 'torch')))"
        versions += output_of([args.python, "-c", listing], "--python", args.threads).stdout.split()
        if args.dtype == "auto":
            faster = output_of([args.python, *GENERATE_SERVER, args.model], "--python", args.threads)
            args.dtype = faster.stdout.split()[-1]
        versions.append(f"transformers in {args.dtype}")
    return versions


def sampling_fields(temperature: float) -> dict[str, Any]:
    """Each server has its own defaults for the other samplers. With the seed, all our modes give the same answer."""
    if not temperature:
        return {}
    return {"temperature": temperature, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 1}


def choose_lineups(args: argparse.Namespace, tasks: list[Task]) -> dict[str, Lineup]:
    """Refuses a peer in a part that it was not made for."""
    parts = [part for part in args.parts if part != "bandwidth"]
    buckets = dict.fromkeys(task.bucket for task in select(tasks, args.buckets)) if "decode" in parts else {}
    peers = {key: PEERS[key] for key in args.peers}
    names = {MODES[name]: name for name in our_entrants(bool(args.draft_model))}
    lineups = parse_lineups(args.entrants, [*parts, *buckets], names | {key: peer.name for key, peer in peers.items()})
    for place, lineup in lineups.items():
        part = place if place in parts else "decode"
        for key, peer in peers.items():
            fits = part in peer.parts or (part == "agent" and "decode" in peer.parts and bool(peer.when_warm))
            if peer.name in lineup and not fits:
                raise LoadError(f"The peer {key} can't race in {part}. Take it out of --entrants.")
    return lineups


def plan_agent(args: argparse.Namespace, endpoint: Endpoint, count: CountTokens | None) -> list[race.Round]:
    context = endpoint.models()[0].get("max_model_len")
    if context and context < args.agent_tokens + _AGENT_MARGIN:
        raise LoadError(f"The model's context is {context} tokens. Lower --agent-tokens to {context - _AGENT_MARGIN}.")
    count = count or load_counter(args.model, silent)
    return agent_rounds(args.agent_tokens, args.agent_turns, args.agent_answer_tokens, count)


def plan_rounds(args: argparse.Namespace, tasks: list[Task]) -> RoundsByPart:
    """Without the rounds of first-token and agent, which need a running server."""
    plan: RoundsByPart = {}
    if "decode" in args.parts:
        chosen = [
            dataclasses.replace(task, later_turns=()) for task in select(tasks, args.buckets, None, args.max_tokens)
        ]
        plan["decode"] = race.task_rounds(chosen, 1, warm=False)
    if "concurrency" in args.parts:
        pool, repeats = select(tasks, [args.concurrency_bucket or tasks[-1].bucket]), args.concurrency_repeats
        plan["concurrency"] = race.concurrency_rounds(pool, args.at_once, args.concurrency_tokens, repeats)
    return plan


def choose_peers(
    args: argparse.Namespace,
    plan: RoundsByPart,
    prompt_tokens: Callable[[str], float],
    in_agent: Lineup | None,
    slot_folder: str,
) -> list[Peer]:
    def room(task: Task) -> int:
        """With a margin for an estimate, but little more: llama-server holds its whole context in memory."""
        prompt = prompt_tokens("\n".join(message["content"] for message in task.messages))
        return 256 * math.ceil((1.5 * prompt + task.max_tokens) / 256)

    context = {part: max(room(task) for each in rounds for task in each.tasks) for part, rounds in plan.items()}
    if "agent" in plan:  # Its length is known, so it needs a smaller margin.
        context["agent"] = 256 * math.ceil((args.agent_tokens + _AGENT_MARGIN) / 256)
    setup = GgufSetup(
        gguf=args.gguf,
        draft_model=args.draft_model,
        threads=args.threads,
        context=context,
        at_once=max(args.at_once),
        slot_folder=slot_folder,
        in_agent=in_agent,
    )
    peers = llama_peers(args.llama_server, setup) | ik_peers(args.ik_server, setup)
    peers |= transformers_peers(args.python, args.model, args.dtype)
    return [peer for key, peer in peers.items() if key in args.peers and set(peer.parts) & set(plan)]


def our_entrants(has_drafter: bool, part: str = "decode") -> list[str]:
    """Without a drafter, the first token is the same work in every mode."""
    if part == "agent":  # A second conversation would add to the memory that is compared.
        return [AUTO]
    if part == "first-token":
        return [OFF, AUTO] if has_drafter else [AUTO]
    return list(MODES) if has_drafter else [OFF, AUTO]


def assign(plan: RoundsByPart, peers: list[Peer], has_drafter: bool) -> Iterator[race.Round]:
    """Names each round's entrants, unless a lineup does."""
    for part, rounds in plan.items():
        ours = our_entrants(has_drafter, part)
        largest = max(len(each.tasks) for each in rounds)
        for each in rounds:
            theirs = [peer.name for peer in peers if part in peer.parts and len(each.tasks) == largest]
            yield dataclasses.replace(each, only=ours + theirs)


def start_peers(
    servers: Servers, peers: list[Peer], args: argparse.Namespace, count: CountTokens | None
) -> list[Entrant]:
    """One that fails is added to the servers' failures, and the race goes on without it."""
    entrants = []
    for entrant in servers.start(peers, args.model, sampling_fields(args.temperature)):
        try:
            with servers.awake(entrant):
                entrants.append(probe_entrant(entrant, count))
        except (RefusedError, UnreachableError) as error:
            servers.failures.append(f"{entrant.name}, warming up: {error}")
    for failure in servers.failures:
        print(failure, file=sys.stderr)
    return entrants


def run(args: argparse.Namespace) -> int:
    if args.report:
        print_report(results := record.read_results(args.report), rows(results))
        print_summary(results)
        if args.chart:
            write_chart(results, args.chart)
        return record.exit_status(results)
    tasks, output, versions = load_tasks(args.prompts), record.ResultFiles(args.output), check_peers(args)
    plan = plan_rounds(args, tasks)
    lineups = choose_lineups(args, tasks)
    reads: list[float] = []
    tokenizer = args.tokenizer or (None if Path(args.model).expanduser().is_file() else args.model)
    count = load_counter(tokenizer, silent) if tokenizer else None
    size = bytes_per_token(args.model) if {"decode", "bandwidth"} <= set(args.parts) else None
    bandwidth = Bandwidth(size, args.threads) if size else None
    sampling = sampling_fields(args.temperature)
    flags = ["--device=cpu", f"--threads={args.threads}"]
    if args.draft_model:
        flags.append(f"--draft-model={args.draft_model}")

    with record.interruptible(), Servers(args.threads) as servers:
        # Ours starts alone, because it measures its step costs then.
        endpoint, pid = servers.enter_context(start_server([*flags, args.model]))
        with show_progress() as progress:
            notes = wait_for_bigram_table(endpoint, not args.no_wait, progress) or ["The bigram table was full."]
            servers.adopt(endpoint, pid)
            with servers.awake(ours := Entrant(AUTO, endpoint, sampling)):
                ours = probe_entrant(ours, count)
                counter = race.prompt_counter(ours, tasks, count)
            if "first-token" in args.parts:
                long = race.context_rounds(tasks, [args.prompt_tokens], 1, args.first_token_repeats, counter)
                plan["first-token"] = long
            if "agent" in args.parts:
                with servers.awake(ours):
                    plan["agent"] = plan_agent(args, endpoint, count)
            has_drafter = ours.drafter is not None
            entrants = [ours.in_mode(MODES[name], name) for name in our_entrants(has_drafter)]
            slot_folder = servers.enter_context(tempfile.TemporaryDirectory()) if args.share_prefill else ""
            peers = choose_peers(args, plan, counter, lineups.get("agent"), slot_folder)
            progress("Starting the peers", 0, None)
            entrants += start_peers(servers, peers, args, count)

        settings = {name: str(value) if isinstance(value, Path) else value for name, value in vars(args).items()}
        hardware, commands = f"{record.processor_name()}, {args.threads} threads", {p.name: p.command for p in peers}
        results = record.new_results(entrants, **settings, hardware=hardware, versions=versions, commands=commands)
        results.notes += notes + [_SHARED_PREFILL] * args.share_prefill
        results.failures += servers.failures
        results.settings["died"] = servers.died
        slot_savers = [peer.name for peer in peers if peer.saves_slots]

        @contextlib.contextmanager
        def turn(entrant: Entrant) -> Iterator[None]:
            if bandwidth and entrant.name == OFF and len(reads) < _BANDWIDTH_READINGS:
                reads.append(bandwidth.best_seconds())
                results.settings["limit_tokens_per_second"] = 1 / min(reads)
            with servers.awake(entrant):
                yield
            resident = {
                name: {"started": each[0], "most": max(each), "peak": servers.peak[name]}
                for name, each in servers.resident.items()
            }
            for name in MODES.keys() - {AUTO}:  # They are the same process as `auto`.
                resident.pop(name, None)
            results.settings["resident_bytes"] = resident

        contest = PeerRace(
            entrants,
            results,
            count,
            fresh_servers=True,
            around_turn=turn,
            stops_at_loops=True,
            per_bucket=args.per_bucket,
            lineups=lineups,
            drop_after=args.drop_after,
            prefill_groups=prefill_groups(entrants, slot_savers) if args.share_prefill else {},
        )
        record.run_and_report(contest, list(assign(plan, peers, has_drafter)), output, draw_often=False)

    print_summary(results)
    output.save(
        results,
        main_ratios=[dataclasses.asdict(each) for each in main_ratios(results)],
        ratios=[dataclasses.asdict(each) for each in ratios(results)],
        limit_tokens_per_second=results.settings.get("limit_tokens_per_second"),
    )
    output.announce()
    if args.chart:
        write_chart(results, args.chart)
    return record.exit_status(results)


if __name__ == "__main__":
    try:
        sys.exit(run(parse_arguments()))
    except LoadError as error:
        sys.exit(str(error))
