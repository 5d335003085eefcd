"""One server with two generators, an adapter and an embedder."""

import json
import re
import signal
import subprocess
import time
from types import SimpleNamespace
from unittest import mock

import openai
import psutil
import pytest

from lookup import EngineOptions, LoadError
from lookup.pooling.loading import load_pooler
from lookup_server.api.service import require_distinct
from lookup_server.metrics import model_label
from lookup_server.process import child
from tests.server.test_engine_process import LONG, gone
from tests.support.adapters import save_tiny_adapter
from tests.support.asking import CHAT, create, user
from tests.support.hosting import EMBEDDER, dictated_engine, hosting_all
from tests.support.servers import serving, wait_until


@pytest.fixture(scope="module")
def several(tiny, tmp_path_factory):
    adapter = save_tiny_adapter(tiny(), tmp_path_factory.mktemp("adapters") / "sql")
    loaded = {
        "embedder": load_pooler(EMBEDDER, EngineOptions(device="cpu", threads=1)),
        "first": dictated_engine(tiny(), lora_modules={"sql": adapter}, bigram_table=False),
        "second": dictated_engine(tiny(), max_model_len=100, bigram_table=False),
    }
    with hosting_all(loaded) as server:
        yield server


def post(server, path, **body):
    status, text = server.request("POST", path, body)
    return status, json.loads(text)


def health(server, query=""):
    status, text = server.request("GET", f"/health{query}")
    return status, json.loads(text)


@pytest.mark.parametrize(("name", "served"), [(None, "first"), ("SECOND", "second"), ("Sql", "first")])
def test_a_request_goes_to_its_model_and_is_counted_there(several, name, served):
    def counts():
        return [
            several.metric("generation_tokens_total", model_name=served),
            several.metric("http_requests_total", model_name=served, route=CHAT, status="200"),
            several.metric("adapter_requests_total", model_name=served, adapter="sql"),
        ]

    before = counts()
    assert post(several, CHAT, model=name, messages=user("Hi"), max_tokens=3, ignore_eos=True)[0] == 200
    expected = [before[0] + 3, before[1] + 1, before[2] + (name == "Sql")]
    wait_until(lambda: counts() == expected)


def test_an_embedding_that_names_no_model_goes_to_the_embedder(several):
    status, reply = post(several, "/v1/embeddings", input="Hello")
    assert (status, reply["model"]) == (200, "embedder")
    assert several.metric("pooling_tokens_total", model_name="embedder") == reply["usage"]["total_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, {"model": "third", "messages": user("Hi")}, 404, "'embedder', 'first', 'sql', 'second'"),
        (CHAT, {"model": "embedder", "messages": user("Hi")}, 400, "can't generate text. Use 'first' or 'second'."),
        ("/v1/embeddings", {"model": "sql", "input": "Hi"}, 400, "can't embed. Use 'embedder'."),
        ("/v1/rerank", {"query": "Hi", "documents": ["Hi"]}, 400, "no model that can rerank"),
    ],
)
def test_a_wrong_model_is_told_the_right_ones(several, path, body, status, words):
    found, reply = post(several, path, **body)
    assert (found, reply["error"]["param"]) == (status, "model") and words in reply["error"]["message"]


def test_the_list_the_health_and_the_metrics_know_them_all(several):
    cards = [(each.id, each.task, each.sees_images, each.parent) for each in several.client.models.list()]
    assert cards == [
        ("embedder", "embed", False, None),
        ("first", "generate", False, None),
        ("sql", "generate", False, "first"),
        ("second", "generate", False, None),
    ]
    assert several.client.models.retrieve("Second").max_model_len == 100
    assert health(several) == (200, {"status": "ok", "models": {card[0]: "ok" for card in cards}})
    status, reply = health(several, "?model=third")
    assert status == 404 and "first" not in reply["error"]["message"]
    families = re.findall(r"^# TYPE (\w+)", several.request("GET", "/metrics")[1], re.MULTILINE)
    assert len(families) == len(set(families))
    assert (several.metric("model_up"), several.metric("info", task="generate")) == (3, 2)


def test_names_and_labels_are_never_ambiguous():
    require_distinct([(["a", "A"], ["b"]), (["c"], [])])
    with pytest.raises(LoadError, match="are named 'B'"):
        require_distinct([(["a"], ["b"]), (["B"], [])])
    assert model_label("/two/model", ["model"]) == "model-2"


def test_each_has_a_process_and_one_that_dies_takes_no_other_with_it(tiny):
    with serving(tiny(), EMBEDDER, "--served-model-name", "chat", "--max-model-len", 500) as server:
        family = psutil.Process(server.process.pid).children()
        embedder, generator = sorted(
            (each for each in family if "spawn_main" in " ".join(each.cmdline())), key=psutil.Process.create_time
        )
        assert embedder.nice() > generator.nice()
        commands = [line for line in server.log.splitlines() if line.startswith("curl ")]
        reply = subprocess.check_output(f"{commands[1]} --silent --noproxy '*'", shell=True)
        [entry] = json.loads(reply)["data"]
        with pytest.raises(openai.BadRequestError, match="256"):
            server.client.embeddings.create(model=EMBEDDER, input="word " * 300)

        stream = create(server, "Hi", "off", **LONG)
        generator.kill()
        with pytest.raises(openai.APIError, match="ended with status -9"):
            list(stream)
        status, reply = post(server, CHAT, messages=user("Hi"))
        assert (status, reply["error"]["code"]) == (503, "model_stopped")
        assert post(server, "/v1/embeddings", input="Hello.")[1]["data"] == [entry]
        assert health(server) == (200, {"status": "degraded", "models": {"chat": "stopped", EMBEDDER: "ok"}})
        assert [health(server, f"?model={name}")[0] for name in ("chat", EMBEDDER)] == [503, 200]
        assert (server.metric("model_up"), server.metric("num_requests_running")) == (1, 0)

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0 and "Traceback" not in server.log
        wait_until(lambda: gone(family))


def test_a_lone_models_server_says_that_a_rank_has_died_and_then_exits(tiny):
    with serving(tiny(), "--device", "cpu", "-tp", 2, "-t", 2) as server:
        [worker] = [each for each in psutil.Process(server.process.pid).children() if "rank=1" in each.cmdline()]
        worker.kill()
        wait_until(lambda: health(server)[0] == 503, 10)
        time.sleep(0.3)  # a few of the server's ticks
        assert health(server)[0] == 503
        assert server.process.wait(60) == 1


def test_health_says_when_a_rank_has_died(tiny):
    with serving(tiny(), EMBEDDER, "--served-model-name", "chat", "--device", "cpu", "-tp", 2, "-t", 2) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        [worker] = [each for each in family if "rank=1" in each.cmdline()]
        assert post(server, CHAT, messages=user("Hi"), max_tokens=3)[0] == 200
        worker.kill()
        wait_until(lambda: health(server, "?model=chat")[0] == 503, 10)
        assert health(server) == (200, {"status": "degraded", "models": {"chat": "stopped", EMBEDDER: "ok"}})
        assert post(server, CHAT, messages=user("Hi"))[0] == 503
        assert "The process of rank 1 was killed" in server.log
        server.process.kill()
        wait_until(lambda: gone(family))


def test_a_poolers_process_ends_when_its_engine_dies_after_its_last_request(monkeypatch):
    monkeypatch.setattr(child, "_WATCH_SECONDS", 0)
    monkeypatch.setattr(child, "release_startup_memory", lambda: None)
    pooler = mock.Mock()
    pooler.status.side_effect = [SimpleNamespace(alive=alive) for alive in (True, True, False)]
    child.PoolerChild(mock.Mock())._serve(pooler)
    assert pooler.status.call_count == 3
