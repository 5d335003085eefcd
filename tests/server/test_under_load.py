"""What one request may cost the others, counted in characters, bytes and sockets."""

import contextlib
import gc
import json
import signal
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from lookup import SamplingParams
from lookup_server.api.job import Job
from lookup_server.api.memory_accounting import job_bytes, output_bytes
from lookup_server.http.sse import Deferred, json_parts
from tests.support.answers import answer
from tests.support.asking import CHAT, create, user
from tests.support.hosting import Gate, hosting
from tests.support.models import save_tiny_model
from tests.support.servers import wait_until

CONTEXT = 131_072
HUGE = "ab " * 3_500_000


class Counting:
    """A tokenizer's backend that notes the length of each long text, and can be held up at the first."""

    def __init__(self, backend):
        self._backend = backend
        self.lengths = []
        self.may_go = threading.Event()

    def encode_batch(self, texts, **options):
        if len(texts[0]) > 1000:
            self.lengths.append(len(texts[0]))
            assert self.may_go.wait(60)
        return self._backend.encode_batch(texts, **options)

    def __getattr__(self, name):
        return getattr(self._backend, name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), "llama", settings={"max_position_embeddings": CONTEXT})


@pytest.fixture(scope="module")
def roomy(model):
    with hosting(model, speculation="off") as server:
        yield server


def count_tokenizing(server, monkeypatch):
    tokenizer = server.engine.tokenizer
    monkeypatch.setattr(tokenizer, "_longest_piece", 2**13)  # as with a vocabulary that has a long token
    monkeypatch.setattr(tokenizer, "_backend", counting := Counting(tokenizer._backend))
    return counting


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, {"messages": user(HUGE)}), ("/v1/completions", {"prompt": [HUGE[:500_000]] * 20})]
)
def test_too_long_a_prompt_blocks_nobody_and_is_refused_after_about_two_contexts(roomy, monkeypatch, path, fields):
    counting = count_tokenizing(roomy, monkeypatch)
    with ThreadPoolExecutor(1) as clients:
        large = clients.submit(roomy.request, "POST", path, fields)
        wait_until(lambda: counting.lengths)
        assert create(roomy, "Hi").usage.completion_tokens and not large.done()
        counting.may_go.set()
        assert large.result()[0] == 400 and "context_length_exceeded" in large.result()[1]
    assert sum(counting.lengths) < 3.5 * CONTEXT  # two contexts, the window that passes them, and the overlaps


def test_nothing_more_is_tokenized_for_clients_that_have_gone(roomy, monkeypatch):
    counting = count_tokenizing(roomy, monkeypatch)
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(roomy.connect()).request("POST", "/tokenize", json.dumps({"prompt": HUGE}))
        wait_until(lambda: counting.lengths and roomy.models.in_flight.held > 3 * len(HUGE))
    wait_until(lambda: not roomy.models.in_flight.open)
    counting.may_go.set()
    wait_until(lambda: not roomy.models.thread_pools.num_workers)
    assert len(counting.lengths) == 1 and roomy.models.in_flight.held == 0


def test_the_drain_answers_503_to_what_is_still_being_prepared_and_does_not_wait_for_it(model, monkeypatch):
    monkeypatch.setattr("lookup_server.http.listen.DRAIN_SECONDS", 0.1)
    with ThreadPoolExecutor(3) as clients:
        with hosting(model, speculation="off") as server:
            counting = count_tokenizing(server, monkeypatch)
            replies = [clients.submit(server.request, "POST", CHAT, {"messages": user(HUGE)}) for _ in range(3)]
            wait_until(lambda: counting.lengths and server.models.in_flight.held > 3 * len(HUGE))
            server.http.handle_exit(signal.SIGTERM, None)
            assert [reply.result()[0] for reply in replies] == [503] * 3
        assert not server.engine.alive and server.models.thread_pools.num_workers
        counting.may_go.set()


def test_queued_choices_and_prompts_are_counted_and_the_next_large_request_gets_a_429(roomy, monkeypatch):
    monkeypatch.setattr("lookup_server.http.in_flight.BUDGET_BYTES", 2**24)
    gate = Gate(monkeypatch, roomy.engine.runner, "run")
    body = {"prompt": "a" * 100_000, "n": 128}
    with contextlib.ExitStack() as clients:
        statuses = []
        for _ in range(10):
            (connection := clients.enter_context(roomy.connect())).request(
                "POST", "/v1/completions", json.dumps({**body, "stream": True})
            )
            statuses.append(clients.enter_context(connection.getresponse()).status)
        assert statuses == [200] * 7 + [429] * 3 and roomy.request("POST", "/tokenize", {"prompt": "a"})[0] == 200
    wait_until(lambda: not roomy.models.in_flight.held)
    gate.opened.set()
    roomy.wait_until_idle()


@contextlib.contextmanager
def bytes_kept():
    tracemalloc.start()
    try:
        yield lambda: gc.collect() * 0 + tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_queued_request_takes_no_more_than_is_counted(roomy, monkeypatch):
    gate = Gate(monkeypatch, roomy.engine.runner, "run")
    prompt = [5] * 100_000
    params = SamplingParams(n=128)
    ids = [roomy.engine.submit([5], SamplingParams(), lambda event: None)]
    assert gate.reached.wait(60)
    with bytes_kept() as kept:
        ids.append(roomy.engine.submit(prompt, params, lambda event: None))
        assert kept() < job_bytes(Job(prompts=[prompt], params=params, stream=False)) < 2**21
    list(map(roomy.engine.cancel, ids))
    gate.opened.set()


@pytest.mark.parametrize("logprobs", [None, 0, 20])
def test_an_answer_takes_about_what_is_counted(roomy, logprobs):
    answer(roomy.engine, [5], logprobs=logprobs)
    with bytes_kept() as kept:
        outputs = answer(roomy.engine, [5], max_tokens=1000, logprobs=logprobs).outputs
        assert kept() < sum(map(output_bytes, outputs)) < 5 * kept()  # The route keeps each token's text and entry too.


def test_a_long_answer_is_written_a_part_at_a_time():
    made = []
    parts = json_parts({"a": Deferred(lambda item: made.append(item) or {"b": item}, range(10_000)), "c": 1})
    first = next(parts)
    assert len(made) <= 64
    assert json.loads(first + b"".join(parts)) == {"a": [{"b": item} for item in range(10_000)], "c": 1}


def unfinished_headers(server):
    link = socket.create_connection(("127.0.0.1", server.port), 60)
    link.sendall(b"GET /health HTTP/1.1\r\nHost: a")
    return link


def test_headers_that_never_end_lose_their_socket(roomy, monkeypatch):
    monkeypatch.setattr("lookup_server.http.connections.HEADER_SECONDS", 0.1)
    with unfinished_headers(roomy) as link:
        assert link.recv(1) == b""


def test_beyond_the_cap_idle_sockets_go_and_health_and_streams_stay(tiny, monkeypatch):
    with hosting(tiny(), connections=32) as server, contextlib.ExitStack() as sockets:
        gate = Gate(monkeypatch, server.engine.runner, "run")
        stream = create(server, "Hi", stream=True)
        for _ in range(200):
            sockets.enter_context(unfinished_headers(server))
        assert server.request("GET", "/health")[0] == 200 and len(server.http.server_state.connections) <= 32
        gate.opened.set()
        assert list(stream)[-1].choices[0].finish_reason
