"""Races lookup against llama-server and transformers on a CPU, with the same weights and threads.

See docs/dev/benchmarks.md.
"""

import argparse
import contextlib
import dataclasses
import math
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.bandwidth import Bandwidth, bytes_per_token
from benchmarks.peer_ratios import AUTO, OFF, print_summary, ratios
from benchmarks.peer_servers import GENERATE_SERVER, Peer, Servers, environment, llama_peers, transformers_peers
from lookup import LoadError
from lookup.host import usable_cores
from lookup.progress import silent
from lookup_server.bench import race, record
from lookup_server.bench.entrant import Entrant, load_counter, probe_entrant
from lookup_server.bench.figures import rows
from lookup_server.bench.own_server import start_server, wait_for_bigram_table
from lookup_server.bench.report import print_report
from lookup_server.bench.results import Part
from lookup_server.bench.tasks import Task, load_tasks, select
from lookup_server.cli.console import show_progress

PARTS = ("decode", "first-token", "concurrency", "bandwidth")
LLAMA_PEERS, TRANSFORMERS_PEERS = tuple(llama_peers("", "", 1, {}, 1)), tuple(transformers_peers("", "", ""))
_BANDWIDTH_READINGS = 2

RoundsByPart = dict[str, list[race.Round]]  # by part


@dataclasses.dataclass
class PeerRace(race.Race):
    """A prompt that loops gives way to the next of its bucket."""

    per_bucket: int | None = None

    def run(self, round_: race.Round) -> None:
        kept = {each.key for each in self.results.samples} - self.results.left_out
        enough = sum(key[:2] == (round_.part, round_.group) for key in kept) == self.per_bucket
        if not (round_.part is Part.FIRST_TURNS and enough):
            super().run(round_)


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for lookup: a hub name, folder or GGUF file")
    add("--llama-server", default="llama-server", help="the path of that program")
    add("--gguf", help="the file for llama-server; else --model")
    add("--tokenizer", help="a model whose tokenizer sizes the long prompt; else --model, or for a file an estimate")
    add("--peers", nargs="*", choices=LLAMA_PEERS + TRANSFORMERS_PEERS, default=LLAMA_PEERS, help="who races")
    add("--python", default=sys.executable, help="the Python that has transformers installed")
    add("--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="for transformers; auto tries both")
    add("--threads", type=int, default=usable_cores(), help="of every server")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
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
    add("--no-wait", action="store_true", help="don't wait for the bigram table; only for trying things out")
    add("--output", type=Path, help="the JSON file; the chart goes beside it")
    add("--report", type=Path, help="print the tables of an earlier run's JSON file, and race nothing")
    return parser.parse_args(arguments)


def output_of(command: Sequence[str], flag: str, threads: int) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment(threads))
    except OSError as error:
        raise LoadError(f"Can't run {flag} {command[0]}: {error.strerror}.") from error
    if done.returncode:
        raise LoadError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def check_peers(args: argparse.Namespace) -> list[str]:
    """Their versions. It settles `args.gguf` and `args.dtype`, and refuses what can't race."""
    versions = []
    if set(args.peers) & set(LLAMA_PEERS):
        args.gguf = str(Path(args.gguf or args.model).expanduser())
        if not Path(args.gguf).is_file():
            raise LoadError(f"llama-server needs a GGUF file in --gguf or --model, and {args.gguf} is no file.")
        done = output_of([args.llama_server, "--version"], "--llama-server", args.threads)
        versions += [f"llama-server {line}" for line in (done.stdout + done.stderr).splitlines() if "version" in line]
    if set(args.peers) & set(TRANSFORMERS_PEERS):
        if Path(args.model).expanduser().is_file():
            raise LoadError("transformers needs a hub name or a folder in --model. Leave it out of --peers.")
        listing = "import importlib.metadata as m; print(*(f'{n}=={m.version(n)}' for n in ('transformers', 'torch')))"
        versions += output_of([args.python, "-c", listing], "--python", args.threads).stdout.split()
        if args.dtype == "auto":
            faster = output_of([args.python, GENERATE_SERVER, args.model], "--python", args.threads)
            args.dtype = faster.stdout.split()[-1]
        versions.append(f"transformers in {args.dtype}")
    return versions


def plan_rounds(args: argparse.Namespace, tasks: list[Task]) -> RoundsByPart:
    """Without the rounds of first-token, which need a running server."""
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


def choose_peers(args: argparse.Namespace, plan: RoundsByPart, prompt_tokens: Callable[[str], float]) -> list[Peer]:
    def room(task: Task) -> int:
        """With a margin for an estimate, but little more: llama-server holds its whole context in memory."""
        prompt = prompt_tokens("\n".join(message["content"] for message in task.messages))
        return 256 * math.ceil((1.5 * prompt + task.max_tokens) / 256)

    context = {part: max(room(task) for each in rounds for task in each.tasks) for part, rounds in plan.items()}
    peers = llama_peers(args.llama_server, args.gguf, args.threads, context, max(args.at_once))
    peers |= transformers_peers(args.python, args.model, args.dtype)
    return [peer for key, peer in peers.items() if key in args.peers and set(peer.parts) & set(plan)]


def assign(plan: RoundsByPart, peers: list[Peer]) -> Iterator[race.Round]:
    """Names each round's entrants. The first token is the same work in both of our modes."""
    for part, rounds in plan.items():
        ours, largest = [AUTO] if part == "first-token" else [OFF, AUTO], max(len(each.tasks) for each in rounds)
        for each in rounds:
            theirs = [peer.name for peer in peers if part in peer.parts and len(each.tasks) == largest]
            yield dataclasses.replace(each, only=ours + theirs)


def run(args: argparse.Namespace) -> int:
    if args.report:
        print_report(results := record.read_results(args.report), rows(results))
        print_summary(results)
        return record.exit_status(results)
    tasks, output, versions = load_tasks(args.prompts), record.ResultFiles(args.output), check_peers(args)
    plan, reads = plan_rounds(args, tasks), list[float]()
    tokenizer = args.tokenizer or (None if Path(args.model).expanduser().is_file() else args.model)
    count = load_counter(tokenizer, silent) if tokenizer else None
    size = bytes_per_token(args.model) if {"decode", "bandwidth"} <= set(args.parts) else None
    bandwidth = Bandwidth(size, args.threads) if size else None

    with record.interruptible(), Servers(args.threads) as servers:
        # Ours starts alone, because it measures its step costs then.
        endpoint, pid = servers.enter_context(start_server(["--device=cpu", f"--threads={args.threads}", args.model]))
        with show_progress() as progress:
            notes = wait_for_bigram_table(endpoint, not args.no_wait, progress) or [
                "The bigram table was full."
            ]
            servers.adopt(endpoint, pid)
            with servers.awake(ours := Entrant(AUTO, endpoint)):
                ours = probe_entrant(ours, count)
                counter = race.prompt_counter(ours, tasks, count)
            if "first-token" in args.parts:
                long = race.context_rounds(tasks, [args.prompt_tokens], 1, args.first_token_repeats, counter)
                plan["first-token"] = long
            entrants, peers = [ours.in_mode("off", OFF), ours.in_mode("auto", AUTO)], choose_peers(args, plan, counter)
            progress("Starting the peers", 0, None)
            for entrant in servers.start(peers, args.model):
                with servers.awake(entrant):
                    entrants.append(probe_entrant(entrant, count))

        settings = {name: str(value) if isinstance(value, Path) else value for name, value in vars(args).items()}
        hardware, commands = f"{record.processor_name()}, {args.threads} threads", {p.name: p.command for p in peers}
        results = record.new_results(entrants, **settings, hardware=hardware, versions=versions, commands=commands)
        results.notes += notes

        @contextlib.contextmanager
        def turn(entrant: Entrant) -> Iterator[None]:
            if bandwidth and entrant.name == OFF and len(reads) < _BANDWIDTH_READINGS:
                reads.append(bandwidth.best_seconds())
                results.settings["limit_tokens_per_second"] = 1 / min(reads)
            with servers.awake(entrant):
                yield
            resident = {name: {"started": each[0], "most": max(each)} for name, each in servers.resident.items()}
            resident.pop(OFF, None)  # It is the same process as `auto`.
            results.settings["resident_bytes"] = resident

        contest = PeerRace(
            entrants,
            results,
            count,
            fresh_servers=True,
            around_turn=turn,
            stops_at_loops=True,
            per_bucket=args.per_bucket,
        )
        record.run_and_report(contest, list(assign(plan, peers)), output)

    print_summary(results)
    found = [dataclasses.asdict(each) for each in ratios(results)]
    output.save(results, ratios=found, limit_tokens_per_second=results.settings.get("limit_tokens_per_second"))
    output.announce()
    return record.exit_status(results)


if __name__ == "__main__":
    try:
        sys.exit(run(parse_arguments()))
    except LoadError as error:
        sys.exit(str(error))
