import contextlib
import functools
import os
import shlex

import pytest
from typer.testing import CliRunner

from lookup_server.cli.main import app
from tests.support.dialects import DIALECTS, save_dialect
from tests.support.hosting import hosting
from tests.support.models import SMOL
from tests.support.published import save_published
from tests.support.servers import serving


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M-Instruct in a process of its own."""
    with serving(SMOL, "--max-model-len", 4096) as running:
        yield running


@pytest.fixture(scope="session")
def dialect(tmp_path_factory):
    """A server for a tiny model, by its name in `tests.support.dialects`, or by that of a published template."""

    def save(name):
        return (save_dialect if name in DIALECTS else save_published)(tmp_path_factory.mktemp(name), name)

    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(hosting(save(name))))


@pytest.fixture
def hosted(dialect):
    return dialect("hermes")


@pytest.fixture
def settings(monkeypatch):
    """What a command line would launch: one model's settings, or a list of several."""
    launched = []
    monkeypatch.setattr("lookup_server.launch.launch", lambda *all: launched.append(all))
    monkeypatch.setattr("lookup_server.cli.main.configure_logging", lambda: None)
    monkeypatch.setattr("lookup_server.cli.serve.configure_logging", lambda level: None)

    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "API_KEY" not in name})

    def parse(line, **variables):
        os.environ.update(variables)
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        models, server_config = launched.pop()
        found = [
            {name: getattr(each, name) for each in (model, model.options, server_config) for name in dir(each)}
            for model in models
        ]
        return found if len(found) > 1 else found[0]

    return parse
