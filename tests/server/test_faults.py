"""Overload, slow clients, failed steps, and the end of the process."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from lookup_server.http import listen
from tests.support import servers
from tests.support.asking import CHAT, create, streamed_text, user
from tests.support.hosting import Gate, fail_every_step, hosting
from tests.support.servers import serving, wait_until

ENDLESS = {"extra": {"ignore_eos": True}, "max_tokens": 400}
# The command line, with a runner that fails for good once the server has started.
FRAGILE = """
from lookup_server.app import create_app
from lookup_server.cli.main import main
import lookup_server.app

def breaking(models, *others):
    def run(*arguments):
        raise RuntimeError("The device is gone")
    models.services[0].engine.runner.run = run
    return create_app(models, *others)

lookup_server.app.create_app = breaking
main()
"""


def test_a_full_queue_answers_429_with_retry_after(tiny, monkeypatch):
    with hosting(tiny(), max_num_seqs=1, max_queue=1) as server:
        gate = Gate(monkeypatch, server.engine.runner, "run")
        admitted = [create(server, "Hi", stream=True) for _ in range(2)]
        with pytest.raises(openai.RateLimitError) as raised:
            create(server, "Hi", stream=True)
        gate.opened.set()
        assert raised.value.response.headers["Retry-After"] == "1"
        assert server.metric("admission_rejections_total") == 1
        assert [streamed_text(each) for each in admitted] == [create(server, "Hi").choices[0].message.content] * 2


@pytest.mark.parametrize("work", ["tokenizing", "compiling"])
def test_preparing_one_request_delays_no_stream(hosted, monkeypatch, work):
    engine = hosted.engine
    expected = create(hosted, "Hi").choices[0].message.content
    steps = Gate(monkeypatch, engine.runner, "run")
    bystander = create(hosted, "Hi", stream=True)
    gate = Gate(
        monkeypatch,
        *{"tokenizing": (engine.tokenizer, "render_marked"), "compiling": (engine.grammars, "compile")}[work],
    )
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(create, hosted, "Hi", response_format={"type": "json_object"})
        assert gate.reached.wait(60)
        steps.opened.set()
        assert streamed_text(bystander) == expected and not slow.done()
        gate.opened.set()
        assert slow.result().choices[0].message.content.startswith("{")


def test_a_stalled_reader_is_cut_off_and_delays_nobody(hosted, monkeypatch):
    monkeypatch.setattr("lookup_server.api.generation.MAX_STREAM_BYTES", 2**20)
    aborted = hosted.metric("request_success_total", finished_reason="abort")
    body = {"messages": user("Hi"), "stream": True, "ignore_eos": True, "n": 16, "logprobs": True, "top_logprobs": 20}
    with hosted.connect() as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        connection.request("POST", CHAT, json.dumps(body))
        assert create(hosted, "Hi").usage.completion_tokens
        wait_until(lambda: hosted.metric("request_success_total", finished_reason="abort") == aborted + 16)
        hosted.wait_until_idle()
        last = connection.getresponse().read().decode().split("\n\n")[-3]
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "slow_reader"


def test_a_failed_step_fails_only_its_requests(hosted, monkeypatch):
    expected = create(hosted, "Hi").choices[0].message.content
    fail_every_step(monkeypatch, hosted)
    with pytest.raises(openai.InternalServerError, match="A bad step"):
        create(hosted, "Hi")
    stream = create(hosted, "Hi", stream=True)
    with pytest.raises(openai.APIError, match="A bad step"):
        list(stream)
    *_, last = hosted.client.responses.create(model="tiny", input="Hi", stream=True)
    assert last.type == "response.failed" and "A bad step" in last.response.error.message
    monkeypatch.undo()
    assert create(hosted, "Hi").choices[0].message.content == expected
    assert hosted.request("GET", "/health")[0] == 200


def test_a_dead_engine_fails_health_and_ends_the_process_with_an_error(tiny, monkeypatch):
    monkeypatch.setattr(servers, "LOOKUP", [sys.executable, "-c", FRAGILE])
    with serving(tiny(), "--speculation", "off") as server:
        with pytest.raises(openai.InternalServerError, match="The device is gone"):
            create(server, "Hi")
        assert server.process.wait(60) == 1 and "lookup: The engine has died" in server.log


def test_health_fails_once_the_engine_has_stopped(tiny, monkeypatch):
    async def keep_running(server, counter):
        return server.should_exit

    monkeypatch.setattr("lookup_server.http.listen.HttpServer.on_tick", keep_running)
    with hosting(tiny()) as server:
        server.engine.close()
        assert server.request("GET", "/health")[0] == 503


def test_the_drain_refuses_new_requests_and_is_bounded(tiny, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(listen, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with hosting(tiny()) as server:
        outputs = Gate(monkeypatch, server.service.mailbox, "post")
        stream = create(server, "Hi", "off", stream=True, **ENDLESS)
        server.http.handle_exit(signal.SIGTERM, None)
        assert server.request("GET", "/health")[0] == server.request("POST", CHAT, {"messages": user("Hi")})[0] == 503
        assert not any(request.ended.done() for request in list(server.models.in_flight.open))
        clock.now += listen.DRAIN_SECONDS
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        outputs.opened.set()


def test_sigterm_finishes_the_streams_and_saves_the_history_for_the_same_key_alone(tiny, tmp_path):
    flags = (tiny(), "--history", tmp_path / "history", "--api-key", "unused", "--api-key", "other", "--threads", 1)

    def sources(server):
        extra = {"ignore_eos": True, "return_token_sources": True}
        return {token["source"] for token in create(server, "Hi", extra=extra, max_tokens=200).choices[0].token_sources}

    with serving(*flags) as server:
        assert server.log.count("cache_salt") == 1 and "Clients that share an API key" in server.log
        stream = create(server, "Hi", stream=True, **ENDLESS)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
    with serving(*flags) as server:
        assert "history" in sources(server)
        assert server.metric("spec_decode_num_accepted_tokens_total", source="history") > 0
        server.client = server.client.with_options(api_key="other")
        assert "history" not in sources(server)
