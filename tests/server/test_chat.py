import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.answers import MODES
from tests.support.asking import CHAT, create, streamed_text, user
from tests.support.servers import wait_until


@pytest.fixture(scope="module")
def plain(server):
    return create(server, mode="off")


@pytest.mark.parametrize("mode", MODES)
def test_the_sdk_streams_the_same_answer_with_usage_and_speculation_figures(server, plain, mode):
    *chunks, last = create(server, mode=mode, stream=True, stream_options={"include_usage": True})
    assert streamed_text(chunks) == plain.choices[0].message.content and "width * height" in streamed_text(chunks)
    assert len({(chunk.id, chunk.created) for chunk in [*chunks, last]}) == 1
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert chunks[0].choices[0].delta.content
    assert [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason] == [
        plain.choices[0].finish_reason
    ]
    assert last.choices == [] and last.usage.total_tokens == plain.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1

    figures = last.metrics["speculative_decoding"]
    accepted = figures["num_accepted_draft_tokens"]
    steps = figures["num_decode_steps"]
    assert (accepted > 0) == (mode != "off")
    assert last.usage.completion_tokens - (steps + accepted) in (0, 1)  # 0: the answer ended on a drafted token
    if accepted:
        assert figures["draft_acceptance_rate"] == accepted / figures["num_draft_tokens"]
        assert figures["mean_acceptance_length"] == 1 + accepted / figures["num_spec_steps"]


def test_a_raw_stream_is_well_formed_and_has_no_usage_chunk_unless_asked(server):
    status, text = server.request("POST", CHAT, {"messages": user("Hi"), "max_tokens": 3, "stream": True})
    *events, done, end = text.split("\n\n")
    assert (status, done, end) == (200, "data: [DONE]", "")
    assert events and all(json.loads(event.removeprefix("data: "))["choices"] for event in events)


@pytest.mark.parametrize("mode", MODES)
def test_a_stop_string_across_tokens_is_never_streamed(server, plain, mode):
    whole = plain.choices[0].message.content
    chunks = list(create(server, mode=mode, stream=True, stop="dth * he"))
    assert streamed_text(chunks) == whole[: whole.index("dth * he")]
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("mode", MODES)
def test_characters_that_span_tokens_stream_whole(server, mode):
    messages = [*user("Repeat: 你好🦜"), {"role": "assistant", "content": "你好🦜"}] * 3 + user("Repeat: 你好🦜")
    text = streamed_text(create(server, mode=mode, messages=messages, stream=True))
    assert text == create(server, mode=mode, messages=messages).choices[0].message.content
    assert "🦜" in text and "\ufffd" not in text


def test_text_parts_and_developer_messages_reach_the_prompt(server):
    parts = [{"role": "developer", "content": [{"type": "text", "text": t} for t in ("Be brief.", "Be kind.")]}]
    create(server, messages=[{"role": "system", "content": "Be brief.\nBe kind."}, *user("Hi")], max_tokens=1)
    usage = create(server, messages=parts + user([{"type": "text", "text": "Hi"}]), max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_concurrent_seeded_requests_give_the_answers_that_they_give_alone(server):
    def ask(seed, mode):
        return (
            create(server, f"Name {seed} fruits.", mode, temperature=0.8, seed=seed, max_tokens=12).choices[0].message
        )

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(ask, range(6), MODES * 2))
    assert together == [ask(seed, "off") for seed in range(6)]


def test_max_completion_tokens_wins_over_max_tokens(server):
    completion = create(server, max_tokens=20, max_completion_tokens=3)
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (3, "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0},
        {"top_p": 1},
        {"max_tokens": 1.0, "seed": 7.0, "temperature": 1.0},
        {"temperature": 0.000001},
        {"seed": None, "stop": None, "tools": None, "n": None, "stream_options": None},
        {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "never_heard_of": 1},
        {"n": 1, "logprobs": False, "tools": [], "response_format": {"type": "text"}},
        {"messages": [{"role": "User", "content": "Hi"}], "speculation": {"mode": "Classic"}},
    ],
    ids=str,
)
def test_edge_values_nulls_and_harmless_fields_are_answered(server, fields):
    assert server.request("POST", CHAT, {"messages": user("Hi"), "max_tokens": 1, **fields})[0] == 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_read_as_json_whatever_its_content_type(server, encoding):
    body = json.dumps({"messages": user("Hé"), "max_tokens": 1}, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.request("POST", CHAT, body.encode(encoding), form)[0] == 200


def test_a_foreign_web_page_cannot_post(server):
    body = {"messages": user("Hi"), "max_tokens": 1}
    assert server.request("POST", CHAT, body, {"Origin": "https://pages.example"})[0] == 403
    assert server.request("POST", CHAT, body, {"Origin": server.url})[0] == 200


BAD_BODIES = [
    (b'{"messages": [', 400, None, "not valid JSON"),
    (b"", 400, None, "not valid JSON"),
    (b"\xff\xfe\xfd", 400, None, "not valid JSON"),
    (b"[]", 400, None, "JSON object"),
    (b"[" * 100_000, 400, None, "nested"),
    ({"messages": None}, 400, "messages", "required"),
    ({"messages": []}, 400, "messages", "at least 1"),
    ({"messages": "Hi"}, 400, "messages", "list"),
    ({"messages": [{"role": "wizard", "content": "Hi"}]}, 400, "messages[0].role", "'user'"),
    ({"messages": user(5)}, 400, "messages[0].content", "string"),
    ({"messages": user("\ud800")}, 400, ..., "(?i)unicode"),
    (
        {"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])},
        400,
        "messages[0].content[0]",
        "image_url",
    ),
    ({"messages": user("word " * 5000)}, 400, "messages", "This model's maximum context length is 4096 tokens"),
    ({"temperature": "hot"}, 400, "temperature", "number"),
    ({"temperature": 2.5}, 400, "temperature", "from 0 to 2"),
    ({"temperature": float("nan")}, 400, "temperature", "finite"),
    ({"top_p": -0.1}, 400, "top_p", "from 0 to 1"),
    ({"max_tokens": 0}, 400, "max_tokens", "at least 1"),
    ({"max_tokens": 1.5}, 400, "max_tokens", "integer"),
    ({"max_tokens": True}, 400, "max_tokens", "integer"),
    ({"seed": 2**70}, 400, "seed", "integer"),
    ({"stop": [1]}, 400, "stop[0]", "string"),
    ({"stop_token_ids": [10**6]}, 400, "stop_token_ids", "from 0 to 49151"),
    ({"speculation": {"mode": "fast"}}, 400, "speculation.mode", "'classic'"),
    ({"speculation": {"num_pred_tokens": 0}}, 400, "speculation.num_pred_tokens", "from 1 to 64"),
    ({"model": "gpt-4o"}, 404, "model", "SmolLM2-135M-Instruct"),
    ({"web_search_options": {}}, 400, "web_search_options", "not supported"),
    ({"functions": [{"name": "f"}]}, 400, "functions", "not supported"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_get_a_4xx_that_names_the_cause_and_disturb_no_stream(server, plain, stream):
    bystander = create(server, stream=True)
    for body, expected_status, param, message in BAD_BODIES:
        sent = body if isinstance(body, bytes) else {"messages": user("Hi"), "stream": stream, **body}
        status, text = server.request("POST", CHAT, sent)
        error = json.loads(text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        assert status == expected_status and param in (..., error["param"]), error
        assert re.search(message, error["message"]), error
    assert streamed_text(bystander) == plain.choices[0].message.content


def test_the_sdk_understands_the_errors(server):
    with pytest.raises(openai.BadRequestError) as raised:
        create(server, "word " * 5000)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="GET /v1/files"):
        server.client.files.list()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["off", "auto"])
def test_a_client_that_hangs_up_stops_its_generation_and_frees_its_slots(server, stream, mode):
    aborted = server.metric("request_success_total", finished_reason="abort")
    body = {"messages": user("Hi"), "ignore_eos": True, "stream": stream, "speculation": {"mode": mode}}
    with server.connect() as connection:
        connection.request("POST", CHAT, json.dumps(body))
        wait_until(lambda: server.metric("kv_cache_usage_perc") > 0)
    wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == aborted + 1)
    assert server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0
    assert "Traceback" not in server.log
