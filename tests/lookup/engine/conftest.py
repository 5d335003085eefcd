import pytest

from lookup.engine import builder
from lookup.runners.memory import size_pool
from tests.support.ledger import LedgerRunner
from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def long_context(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), "llama", settings={"max_position_embeddings": 16384})


@pytest.fixture
def start_ledger(start_engine, long_context, monkeypatch):
    """Starts engines on a LedgerRunner, whose pool is given, or sized from a KV cache spec, and checks their steps."""
    runners = []

    def start(pool=None, kv_cache_spec=None, **options):
        def load(name, checkpoint, runner_options, *_, **__):
            runner = LedgerRunner(**pool) if pool else LedgerRunner(0, size=size_pool(kv_cache_spec, runner_options))
            runners.append(runner)
            return runner

        with monkeypatch.context() as patch:
            patch.setattr(builder, "load_runner", load)
            return start_engine(long_context, **options)

    yield start
    assert not any(runner.violations for runner in runners)
