"""Many clients on a small KV pool. SOAK_REQUESTS=5000 makes it the full run, and `-s` shows the figures."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.answers import MODES
from tests.support.models import save_tiny_model
from tests.support.servers import serving

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 400))
CLIENTS = 64
ROUNDS = 5
REPEATS = 10
PATH = "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"enum": ["x", "y"]}}, "required": ["a", "b"]}
FEATURES = [
    {"temperature": 0},
    {"temperature": 0, "n": 2, "frequency_penalty": 0.3},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.3, "stop": ["a", "b"], "min_tokens": 8},
    {"temperature": 0, "logprobs": True, "top_logprobs": 2},
    {"temperature": 0.7, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]


def question(number):
    rng = random.Random(number)
    content = " ".join(rng.choices(["one", "two", "three", "你好"], k=rng.randint(1, 20)))
    fields = {"seed": number, "max_tokens": rng.randint(10, 60), "return_token_ids": True}
    fields |= FEATURES[number % len(FEATURES)]
    if number % 20 == 7:  # a prompt of many steps, which takes much of the pool
        content = "".join(rng.choices("abc ", k=900))
    elif number % 20 == 8:  # more choices than --max-num-seqs
        fields |= {"n": 80, "max_tokens": 6}
    return {"messages": [{"role": "user", "content": content}], **fields}


def answer(server, body):
    """Each choice's text, token ids, logprobs and reason for ending."""
    status, text = server.request("POST", PATH, body)
    assert status == 200, text
    parts = [event.removeprefix("data: ") for event in text.split("\n\n")[:-2]] if body.get("stream") else [text]
    choices = {}
    for choice in (choice for part in parts for choice in json.loads(part)["choices"]):
        so_far = choices.setdefault(choice["index"], ["", [], [], None])
        so_far[0] += choice.get("delta", choice.get("message")).get("content", "")
        so_far[1] += choice["token_ids"]
        so_far[2] += choice["logprobs"]["content"] if choice["logprobs"] else []
        so_far[3] = choice["finish_reason"]
    return choices


def hang_up(server, body, rng):
    with server.connect() as connection:
        connection.request("POST", PATH, json.dumps(body))
        if body["stream"] and rng.random() < 0.5:
            with connection.getresponse() as response:
                response.readline()
        else:
            time.sleep(rng.uniform(0, 0.3))


@pytest.mark.parametrize(
    ("model", "flags"),
    [("llama", "--quantization q4_0 --kv-cache-gib 0.0005 --engine-process on"), ("qwen3.5", "--kv-cache-gib 0.001")],
)
def test_answers_stay_the_same_and_nothing_leaks_under_preemption_and_hang_ups(tmp_path, model, flags):
    folder = save_tiny_model(tmp_path, model, settings={"max_position_embeddings": 1024})
    with serving(folder, *flags.split(), "--max-model-len", 1024, "--threads", 1) as server:
        questions = [question(number) for number in range(REQUESTS // REPEATS)]
        alone = [answer(server, {**body, "speculation": {"mode": "off"}, "cache_salt": "alone"}) for body in questions]

        def client(number):
            rng = random.Random(number)
            which = rng.randrange(len(questions))
            stream = rng.random() < 0.5
            mode = rng.choice(MODES)
            body = {**questions[which], "stream": stream, "speculation": {"mode": mode}, "cache_salt": str(number % 3)}
            if number % 5 == 0:
                hang_up(server, body, rng)
            else:
                assert answer(server, body) == alone[which], body

        mebibytes = []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for first in range(ROUNDS):
                list(clients.map(client, range(first * REQUESTS // ROUNDS, (first + 1) * REQUESTS // ROUNDS)))
                server.wait_until_idle()
                family = [parent := psutil.Process(server.process.pid), *parent.children()]
                mebibytes.append(round(sum(each.memory_info().rss for each in family) / 2**20, 1))

        counts = {
            "preemptions": server.metric("num_preemptions_total"),
            "aborted": server.metric("request_success_total", finished_reason="abort"),
            "accepted draft tokens": server.metric("spec_decode_num_accepted_tokens_total"),
        }
        print(f"{REQUESTS} requests, {counts}, resident MiB after each round: {mebibytes}")
        assert all(counts.values()) and not server.metric("request_success_total", finished_reason="error")
        assert not server.metric("state_cache_usage_perc") and server.metric("prefix_cache_hits_total")
        assert (server.metric("state_snapshots") > 0) == (model == "qwen3.5")
        assert mebibytes[-1] - mebibytes[1] < 16
        assert "Traceback" not in server.log
