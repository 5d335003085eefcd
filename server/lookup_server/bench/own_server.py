"""Starting a lookup server, and waiting until one is at rest."""

import contextlib
import io
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import lookup
import lookup_server
from lookup import LoadError
from lookup.progress import Progress
from lookup_server.bench.client import Endpoint, RefusedError
from lookup_server.cli.keys import PEER_KEY_VARIABLES

# The benchmark sends no key, and the user's history must not fill up with its answers.
_NOT_INHERITED = ("LOOKUP_API_KEY", "LOOKUP_API_KEY_FILE", *PEER_KEY_VARIABLES, "LOOKUP_HISTORY")
_STALLED_SECONDS = 120
_STOP_SECONDS = 30


def start_server(flags: Sequence[str]) -> contextlib.AbstractContextManager[tuple[Endpoint, int]]:
    """`lookup serve` on a free port of the loopback, and its process id."""
    # The same code as this process runs, even if the working folder has a `lookup_server` of its own.
    roots = [str(Path(package.__path__[0]).parent) for package in (lookup, lookup_server)]
    program = f"import sys; sys.path += {roots!r}; import lookup_server.__main__"
    return run_server([sys.executable, "-P", "-c", program, "serve", "--host", "127.0.0.1", "--port", "0", *flags])


@contextlib.contextmanager
def run_server(command: Sequence[str]) -> Iterator[tuple[Endpoint, int]]:
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment) as process:
        assert process.stdout
        lines = io.TextIOWrapper(process.stdout, errors="replace", newline="")  # Download bars end in a bare CR.
        relay = threading.Thread(target=_relay_warnings, args=(lines,), daemon=True)
        try:
            endpoint = _await_banner(lines)
            relay.start()
            yield endpoint, process.pid
        finally:
            process.terminate()  # so that it saves its bigram table
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
            if relay.is_alive():
                relay.join()


def _await_banner(lines: Iterable[str]) -> Endpoint:
    for line in lines:
        if found := re.fullmatch(r"Serving .+ at (http://\S+)\s*", line):
            return Endpoint(found[1])
        if line.startswith("lookup: "):
            raise LoadError(line.removeprefix("lookup: ").strip())
        if " INFO " not in line:
            print(line, end="", file=sys.stderr, flush=True)
    raise LoadError("The server did not start. The lines above have the cause.")


def _relay_warnings(lines: Iterable[str]) -> None:
    """The rest is a line for each request, which would bury the progress bar."""
    for line in lines:
        if re.match(r"\S+ \S+ (WARNING|ERROR) ", line):
            print(line, end="", file=sys.stderr, flush=True)


def bigram_table_share(endpoint: Endpoint) -> float | None:
    """How much of the bigram table is filled, or None if the server's metrics can't be read."""
    with contextlib.suppress(RefusedError):
        return endpoint.metrics().get("lookup_base_table_ratio")
    return None


def wait_for_bigram_table(endpoint: Endpoint, wait: bool, progress: Progress) -> list[str]:
    """An idle server fills its bigram table on every core, which would slow whatever else is being timed.

    Returns what the report must say about that.
    """
    seconds_at: Counter[float] = Counter()  # A server that fills no table, as with several models, stays at one share.
    while (share := bigram_table_share(endpoint)) is not None and share < 1 and wait:
        seconds_at[share] += 1
        if seconds_at[share] > _STALLED_SECONDS:
            break
        progress("Waiting while the server fills its bigram table, once for each model", round(share * 1000), 1000)
        time.sleep(1)
    if share is None:
        return [f"The metrics of {endpoint.url} don't say whether it was still filling its bigram table."]
    if share < 1:
        return [
            f"The bigram table was {int(share * 100)}% full, so `auto` will still gain on text that copies "
            "little. The server fills it whenever it is idle for two seconds."
        ]
    return []
