import contextlib
import functools

import pytest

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
