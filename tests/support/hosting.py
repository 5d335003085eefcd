"""The server on a thread of the tests' own process: a real socket, a quick start, and an engine within reach."""

import contextlib
import dataclasses
import threading

from lookup import EngineOptions
from lookup.engine.engine import InternalEngine
from lookup.pooling.base import Pooler
from lookup_server.api.service import Models, Service
from lookup_server.app import create_app
from lookup_server.http.listen import HttpServer, listen
from tests.conftest import with_cheap_nodes
from tests.support.servers import Endpoint, wait_until

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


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
    """`model`, `service` and `engine` are the first model's. `models` has them all."""

    def __init__(self, http, models, port):
        service = models.services[0]
        super().__init__(service.model_name, port)
        self.http = http
        self.models = models
        self.service = service
        self.engine = service.engine if isinstance(service, Service) else None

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


def dictated_engine(model, **options):
    return with_cheap_nodes(DictatedEngine(model, EngineOptions(device="cpu", threads=1, **options)))


@contextlib.contextmanager
def hosting(model, keys=(), origins=(), connections=1024, media_domains=(), **options):
    """One generating model, named "tiny"."""
    with hosting_all({"tiny": dictated_engine(model, **options)}, keys, origins, connections, media_domains) as hosted:
        yield hosted


@contextlib.contextmanager
def hosting_all(loaded, keys=(), origins=(), connections=1024, media_domains=()):
    """`loaded` has engines, as from `dictated_engine`, and poolers, by name. It closes them at the end."""
    models = Models(connections, media_domains)
    with contextlib.ExitStack() as closing, listen("127.0.0.1", 0) as listener:
        for model in loaded.values():
            closing.callback(model.close)
        for name, model in loaded.items():
            if isinstance(model, Pooler):
                models.add_pooler(model, [name])
            else:
                models.add_generator(model, [name])
        server = HttpServer(create_app(models, keys, origins), models, "")
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            hosted = Hosted(server, models, listener.getsockname()[1])
            with hosted.client:
                yield hosted
        finally:
            server.should_exit = True
            thread.join(60)
