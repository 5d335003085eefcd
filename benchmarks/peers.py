"""Races lookup against llama.cpp and transformers on a CPU, with the same weights and threads. See docs/bench.md."""

import argparse
import contextlib
import dataclasses
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bandwidth import Bandwidth
from benchmarks.peer_servers import GENERATE_SERVER, Peer, Servers, describe_peers, environment
from lookup import LoadError
from lookup.host import usable_cores
from lookup.models.checkpoint import Checkpoint
from lookup.models.download import fetch
from lookup.progress import silent
from lookup_server.bench import race, record
from lookup_server.bench.entrant import Entrant, load_counter, meet
from lookup_server.bench.figures import Measure, decoding, first_token, grouped, overall, rate, speedup
from lookup_server.bench.own_server import settle, start_server
from lookup_server.bench.report import print_table, spread
from lookup_server.bench.results import Part, Results, Sample
from lookup_server.bench.tasks import Task, load_tasks, select
from lookup_server.cli.console import show_progress

PARTS = ("decode", "first-token", "concurrency")
PEERS = tuple(describe_peers("", "", "", "", 1))
OFF, AUTO = "lookup off", "lookup auto"
PROMPT_TOKENS, AT_ONCE = 1000, 8
LIBRARIES = ("llama-cpp-python", "transformers", "torch")


@dataclass(frozen=True)
class Ratio:
    what: str
    against: str
    ratio: float
    shown: str


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--python", default=sys.executable, help="the Python that has the peers installed")
    add("--f16", default="", help="the model as an F16 GGUF file")
    add("--q8", default="", help="the model as a Q8_0 GGUF file")
    add("--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="for transformers; auto tries both")
    add("--threads", type=int, default=usable_cores(), help="of every server")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="each races in the parts that suit it")
    add("--prompts", type=Path, help="as for `lookup bench`; else the bundled tasks")
    add("--buckets", nargs="+", default=(), help="for decode; else all")
    add("--per-bucket", type=int, help="prompts for decode; else all")
    add("--max-tokens", type=int, help="of an answer in decode; else each task's own")
    add("--first-token-repeats", type=int, default=3, help="prompts of that length")
    add("--prompt-tokens", type=int, default=PROMPT_TOKENS, help="for first-token")
    add("--concurrency-bucket", help="else the last bucket")
    add("--concurrency-tokens", type=int, default=64, help="of every concurrent answer")
    add("--concurrency-repeats", type=int, default=3, help="waves; one is over too soon to be trusted")
    add("--no-wait", action="store_true", help="don't wait for the drafter's base table; only for trying things out")
    add("--output", type=Path, help="the JSON file; the chart goes beside it")
    return parser.parse_args()


def peers_python(args: argparse.Namespace, *arguments: str) -> str:
    try:
        done = subprocess.run([args.python, *arguments], capture_output=True, text=True, env=environment(args.threads))
    except OSError as error:
        raise LoadError(f"Can't run --python {args.python}: {error.strerror}.") from error
    if done.returncode:
        raise LoadError(f"{args.python} failed:\n{done.stderr[-2000:]}")
    return done.stdout.strip()


def choose_peers(args: argparse.Namespace) -> list[Peer]:
    def described() -> dict[str, Peer]:
        peers = describe_peers(args.model, args.f16, args.q8, args.dtype, args.threads)
        return {key: peer for key, peer in peers.items() if key in args.peers and set(peer.parts) & set(args.parts)}

    for key, peer in described().items():
        if key.startswith("llama") and not Path(peer.arguments[-1]).is_file():
            raise LoadError(f"{peer.name} needs a GGUF file in {'--q8' if peer.quantized else '--f16'}.")
    if args.dtype == "auto" and any(key.startswith("transformers") for key in described()):
        args.dtype = peers_python(args, GENERATE_SERVER, args.model).split()[-1]
    return list(described().values())


def plan(args: argparse.Namespace, tasks: list[Task], peers: list[Peer]) -> list[race.Round]:
    """Without the rounds of first-token, which need a running server."""
    rounds = []
    if "decode" in args.parts:
        chosen = select(tasks, args.buckets, args.per_bucket, args.max_tokens)
        first_turns = race.task_rounds([dataclasses.replace(task, later_turns=()) for task in chosen], 1, warm=False)
        rounds += only(first_turns, [OFF, AUTO, *racing(peers, "decode")])
    if "concurrency" in args.parts:
        pool = select(tasks, [args.concurrency_bucket or tasks[-1].bucket])
        for each in race.concurrency_rounds(pool, [1, AT_ONCE], args.concurrency_tokens, args.concurrency_repeats):
            rounds += only([each], [OFF, AUTO, *(racing(peers, "concurrency") if len(each.tasks) > 1 else ())])
    return rounds


def racing(peers: list[Peer], part: str) -> list[str]:
    return [peer.name for peer in peers if part in peer.parts]


def only(rounds: list[race.Round], names: list[str]) -> list[race.Round]:
    return [dataclasses.replace(each, only=names) for each in rounds]


def ratios(results: Results, peers: list[Peer], limit: float | None) -> Iterator[Ratio]:
    """A peer is the best, or the fastest, only among those at the same precision."""
    groups, same_precision = grouped(results), [peer.name for peer in peers if not peer.quantized]

    def versus(what: str, ours: str, names: Sequence[str], measure: Measure) -> Iterator[Ratio]:
        found = [(each, name) for name in names if (each := speedup(samples[ours], samples.get(name, []), measure))]
        if found:
            least, name = min(found, key=lambda pair: pair[0].ratio)
            yield Ratio(what, name, least.ratio, spread(least))

    def over(what: str, against: str, ours: list[Sample], theirs: float | None, measure: Measure) -> Iterator[Ratio]:
        if theirs and (speed := rate(ours, measure)):
            yield Ratio(what, against, speed / theirs, f"{speed / theirs:.2f}x")

    for (part, group), samples in groups.items():
        if part is Part.FIRST_TURNS:
            yield from versus(f"{group}: decode, off", OFF, ["llama.cpp F16"], decoding)
            yield from over(f"{group}: decode, off", "the bandwidth limit", samples[OFF], limit, decoding)
            yield from versus(f"{group}: decode, auto, against the best peer", AUTO, same_precision, decoding)
            yield from versus(f"{group}: decode, auto", AUTO, [peer.name for peer in peers if peer.quantized], decoding)
            yield from versus(f"{group}: decode, auto", AUTO, [OFF], decoding)
        elif part is Part.CONTEXT:
            yield from versus("first token, against the fastest peer", AUTO, same_precision, first_token)
        elif part is Part.CONTEXT_WARM:
            cold = rate(groups[Part.CONTEXT, group][AUTO], first_token)
            yield from over("first token, cached", "itself, cold", samples[AUTO], cold, first_token)
            yield from versus("first token, cached, against the fastest peer", AUTO, same_precision, first_token)
        elif part is Part.CONCURRENCY and group != "1":
            for name, mode in ((OFF, "off"), (AUTO, "auto")):
                what, alone = f"{group} at once, {mode}", groups.get((part, "1"), {}).get(name, [])
                yield from versus(what, name, same_precision, overall)
                yield from over(what, "itself, one at a time", samples[name], rate(alone, overall), overall)


def run(args: argparse.Namespace) -> int:
    tasks, output, peers = load_tasks(args.prompts), record.Output(args.output), choose_peers(args)
    rounds, count = plan(args, tasks, peers), load_counter(args.model, silent)
    checkpoint = Checkpoint(args.model, fetch(args.model, silent))
    weight_bytes = checkpoint.weight_bytes(checkpoint.dtype)
    bandwidth, reads = Bandwidth(weight_bytes, args.threads), list[float]()
    listing = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
    versions = [
        each for each in peers_python(args, "-c", listing).split() if each.replace("_", "-").startswith(LIBRARIES)
    ]

    with record.interruptible(), Servers(args.python, args.threads) as servers:
        # Ours starts alone, because it measures its step costs then.
        endpoint, pid = servers.enter_context(start_server(["--device=cpu", f"--threads={args.threads}", args.model]))
        with show_progress() as progress:
            notes = settle(endpoint, not args.no_wait, progress)
            ours = meet(Entrant(AUTO, endpoint), count)
            if "first-token" in args.parts:
                counter, repeats = race.prompt_counter(ours, tasks, count), args.first_token_repeats
                long_prompts = race.context_rounds(tasks, [args.prompt_tokens], 1, repeats, counter)
                rounds += only(long_prompts, [AUTO, *racing(peers, "first-token")])
            servers.adopt(endpoint, pid)
            entrants = [ours.in_mode("off", OFF), ours.in_mode("auto", AUTO)]
            for peer in peers:
                progress(f"Starting {peer.name}", 0, None)
                with servers.awake(entrant := servers.start(peer, args.model)):
                    entrants.append(meet(entrant, count))

        @contextlib.contextmanager
        def turn(entrant: Entrant) -> Iterator[None]:
            if entrant.name == OFF and "decode" in args.parts and len(reads) < 6:
                reads.append(bandwidth.best_seconds())
            with servers.awake(entrant):
                yield

        settings = {name: str(value) if isinstance(value, Path) else value for name, value in vars(args).items()}
        hardware = f"{record.processor_name()}, {args.threads} threads"
        results = record.new_results(entrants, **settings, hardware=hardware, versions=versions)
        results.notes += notes
        record.run_and_report(race.Race(entrants, results, count, fresh_servers=True, around_turn=turn), rounds, output)

    limit = 1 / min(reads) if reads else None
    found = list(ratios(results, peers, limit))
    print_table("Ratios", ["lookup", "against", "ratio (range)"], [[r.what, r.against, r.shown] for r in found])
    if limit:
        print(f"\nThe best read of {weight_bytes / 1e6:.0f} MB of weights allows {limit:.1f} tokens/s.")
    print(f"{hardware}; {', '.join(versions)}" + ("" if args.dtype == "auto" else f"; transformers in {args.dtype}"))
    output.save(results, ratios=[dataclasses.asdict(each) for each in found], limit_tokens_per_second=limit)
    output.announce()
    return record.exit_status(results)


if __name__ == "__main__":
    try:
        sys.exit(run(parse_arguments()))
    except LoadError as error:
        sys.exit(str(error))
