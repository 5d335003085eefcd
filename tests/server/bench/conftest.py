import contextlib
import json

import pytest
from typer.testing import CliRunner

from lookup_server.cli.main import app
from tests.support.peers import Peer, running


@pytest.fixture
def peer():
    """Starts stand-in servers, and stops them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **behaviour: stack.enter_context(running(Peer(**behaviour)))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command, without its sweeps unless they are asked for. The result has the JSON as `saved`."""
    monkeypatch.setattr("lookup_server.cli.main.configure_logging", lambda: None)
    monkeypatch.delenv("LOOKUP_API_KEY", raising=False)
    file = tmp_path / "result.json"

    def run(*arguments):
        defaults = ["--concurrency", "none", "--context", "none", "--per-bucket", 1, "--output", file]
        result = CliRunner().invoke(app, ["bench", *map(str, [*defaults, *arguments])], catch_exceptions=False)
        result.saved = json.loads(file.read_text())
        return result

    return run
