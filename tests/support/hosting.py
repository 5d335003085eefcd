"""The server on a thread of the tests' own process: a real socket, a quick start, and an engine within reach."""

import contextlib
import dataclasses
import threading

from lookup import EngineOptions
from lookup.engine.engine import InternalEngine
from lookup_server.api.service import Service
from lookup_server.app import create_app
from lookup_server.http.listen import HttpServer, listen
from tests.conftest import with_cheap_nodes
from tests.support.servers import Endpoint, wait_until


class DictatedEngine(InternalEngine):
    """Makes a random model say `script`, by a grammar, in answer to a request that has no grammar of its own.

    A list of scripts is said in turn.
    """

    script = None

    def submit(self, prompt, params, on_event, **others):
        self.last_prompt = list(prompt)
        if self.script is not None and params.grammar is None:
            script = self.script.pop(0) if isinstance(self.script, list) else self.script
            tokens = " ".join(f"<[{token}]>" for token in self.tokenizer.encode_fragment(script))
            params = dataclasses.replace(params, grammar=f"start: {tokens}")
        return super().submit(prompt, params, on_event, **others)


def fail_every_step(monkeypatch, server):
    """All but the engine's one-token health check, so that it lives on."""
    runner = server.engine.runner
    run = runner.run

    def failing(batch, sampling):
        if batch.positions.any():
            raise RuntimeError("A bad step")
        return run(batch, sampling)

    monkeypatch.setattr(runner, "run", failing)


class Gate:
    """Holds the calls of a method until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.opened, method = threading.Event(), threading.Event(), getattr(owner, name)

        def held(*arguments):
            self.reached.set()
            assert self.opened.wait(60)
            return method(*arguments)

        monkeypatch.setattr(owner, name, held)


class Hosted(Endpoint):
    def __init__(self, http, service, port):
        super().__init__(service.model_name, port)
        self.http, self.service, self.engine = http, service, service.engine

    @property
    def prompt(self):
        """The last that the engine was given."""
        return self.engine.decode(self.engine.last_prompt)

    @contextlib.contextmanager
    def saying(self, script):
        self.engine.script = script
        try:
            yield
        finally:
            self.engine.script = None


@contextlib.contextmanager
def hosting(model, keys=(), origins=(), connections=1024, **options):
    engine = DictatedEngine(model, EngineOptions(device="cpu", threads=1, **options))
    with with_cheap_nodes(engine), listen("127.0.0.1", 0) as listener:
        service = Service(engine, ["tiny"], connections=connections)
        server = HttpServer(create_app(service, keys, origins), service, "")
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            hosted = Hosted(server, service, listener.getsockname()[1])
            with hosted.client:
                yield hosted
        finally:
            server.should_exit = True
            thread.join(60)
