"""The Messages API, through Anthropic's SDK."""

import json
import re

import anthropic
import pytest
from anthropic.types import Message, ModelInfo

from lookup import QueueFullError
from lookup_server.api import generation
from tests.support.asking import create, in_every_mode, user
from tests.support.dialects import save_dialect
from tests.support.hosting import Gate, fail_every_step, hosting

SCHEMA = {"type": "object", "properties": {"port": {"enum": ["Brest"]}, "days": {"enum": [2]}}, "required": ["port"]}
TOOLS = [{"name": "tide", "description": "A port's tides.", "input_schema": SCHEMA}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
THINKING = {"type": "enabled", "budget_tokens": 1024}
CALL = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)


def client_of(server, **options):
    options = options or {"api_key": "unused"}
    return anthropic.Anthropic(base_url=server.url, max_retries=0, timeout=120, **options)


def arguments(mode="auto", **fields):
    extra = {"temperature": 0, "speculation": {"mode": mode}}
    return {"model": "tiny", "max_tokens": 200, "messages": user("When?"), "extra_body": extra, **fields}


def said(message):
    fields = {"type", "text", "thinking", "name", "input"}
    return [block.model_dump(include=fields) for block in message.content], message.stop_reason, message.stop_sequence


def ask(server, **fields):
    """A streamed message, which is the same whole, and with speculation off and on."""
    messages = []

    def once(mode):
        whole = client.messages.create(**arguments(mode, **fields))
        Message.model_validate(whole.to_dict())
        with client.messages.stream(**arguments(mode, **fields)) as stream:
            messages.append(stream.get_final_message())
        assert said(messages[-1]) == said(whole) and messages[-1].usage.output_tokens == whole.usage.output_tokens
        return said(whole)

    with client_of(server) as client:
        in_every_mode(once)
    return messages[-1]


@pytest.fixture
def qwen(dialect):
    return dialect("qwen3_5_think")


def test_a_streamed_tool_round_trip_with_thinking(qwen):
    fields = {"tools": [*TOOLS, SEARCH], "thinking": THINKING}
    written = f"Hm.\n</think>\n\nLet me see.\n\n{CALL}"
    with qwen.saying(written):
        first = ask(qwen, **fields)
    thought, text, use = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Let me see.", "tool_use")
    assert (use.name, use.input) == ("tide", {"port": "Brest", "days": 2}) and "web_search" not in qwen.prompt

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "At noon."}]}
    messages = [*user("When?"), {"role": "assistant", "content": first.content}, *user([result])]
    with qwen.saying("So.\n</think>\n\nAt noon."):
        second = ask(qwen, messages=messages, **fields)
    assert (second.content[1].text, second.stop_reason) == ("At noon.", "end_turn")
    assert f"<think>\n{written}<|im_end|>\n<|im_start|>user\n<tool_response>\nAt noon." in qwen.prompt

    counted = client_of(qwen).messages.count_tokens(model="tiny", messages=messages, **fields).input_tokens
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (1, counted - 1)
    assert counted == len(qwen.engine.last_prompt)


def test_a_model_thinks_only_when_asked_and_goes_on_from_a_last_message_of_its_own(qwen, hosted):
    ask(qwen, max_tokens=1)
    assert qwen.prompt.endswith("<think>\n\n</think>\n\n")
    assert ask(hosted, messages=[*user("When?"), {"role": "assistant", "content": "At"}], max_tokens=1)
    assert hosted.prompt.endswith("assistant\nAt")


def test_stop_reasons(qwen):
    with qwen.saying("One. Two."):
        stopped = ask(qwen, stop_sequences=["x", " Tw"])
        cut = ask(qwen, max_tokens=2)
    assert said(stopped) == ([{"type": "text", "text": "One."}], "stop_sequence", " Tw")
    assert said(cut) == ([{"type": "text", "text": "On"}], "max_tokens", None)
    with qwen.saying(CALL.partition("2")[0]):
        broken = client_of(qwen).messages.create(**arguments(tools=TOOLS))
    assert (broken.content[0].input, broken.stop_reason) == ({"port": "Brest"}, "max_tokens")


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "tide"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_demanded_tool_is_called(qwen, choice):
    [use] = ask(qwen, tools=TOOLS, tool_choice=choice).content
    assert use.input["port"] == "Brest"


def test_an_output_format_is_enforced(qwen):
    [text] = ask(qwen, output_config={"format": {"type": "json_schema", "schema": {"const": [7]}}}).content
    assert text.text == "[7]"


def test_what_claude_code_sends_gives_the_prompt_of_the_same_chat(qwen):
    billing = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=51a2f;"}
    system = [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    messages = [*user("When?"), {"role": "system", "content": "Be kind."}]
    fields = arguments(system=system, messages=messages, max_tokens=1, extra_body={"context_management": {"edits": []}})
    client_of(qwen).beta.messages.create(**fields)
    prompt = qwen.prompt
    create(
        qwen, messages=[{"role": "system", "content": "Be brief."}, *messages], reasoning_effort="none", max_tokens=1
    )
    assert prompt == qwen.prompt and "Be kind." in prompt
    assert qwen.metric("http_requests_total", route="/v1/messages", status="200") > 0


def test_pings_fill_the_silence_of_a_long_prompt(qwen, monkeypatch):
    monkeypatch.setattr(generation, "PAUSE_SECONDS", 0.001)
    outputs = Gate(monkeypatch, qwen.service.mailbox, "post")
    events = []
    with qwen.connect() as connection:
        connection.request(
            "POST", "/v1/messages", json.dumps({"messages": user("Hi"), "max_tokens": 1, "stream": True})
        )
        for line in connection.getresponse():
            if line.startswith(b"event: "):
                events.append(line.decode().removeprefix("event: ").strip())
            if len(events) == 2:
                outputs.opened.set()
    assert events[:2] == ["message_start", "ping"] and events[-2:] == ["message_delta", "message_stop"]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "error", "kind", "cause"),
    [
        ({"model": "claude"}, anthropic.NotFoundError, "not_found_error", "has 'tiny'"),
        ({"max_tokens": -1}, anthropic.BadRequestError, "invalid_request_error", "max_tokens"),
        ({"stop_sequences": [1]}, anthropic.BadRequestError, "invalid_request_error", "stop_sequences[0]"),
        ({"messages": user([IMAGE])}, anthropic.BadRequestError, "invalid_request_error", "'image'"),
        ({"messages": user("a" * 5000)}, anthropic.BadRequestError, "invalid_request_error", "prompt is too long"),
        (
            {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            anthropic.BadRequestError,
            "invalid_request_error",
            "can't run",
        ),
        ({"extra_headers": {"Origin": "null"}}, anthropic.PermissionDeniedError, "permission_error", "origin"),
    ],
)
def test_the_sdk_understands_the_errors(qwen, fields, error, kind, cause):
    with pytest.raises(error) as raised:
        client_of(qwen).messages.create(**arguments(**fields), stream=True)
    assert raised.value.body["type"] == "error" and raised.value.request_id
    assert raised.value.body["error"]["type"] == kind and cause in raised.value.body["error"]["message"]


def test_no_tokens_only_warm_the_cache(qwen):
    fields = {"messages": user("Only to be cached. " * 4)}
    first = client_of(qwen).messages.create(**arguments(max_tokens=0, **fields))
    assert said(first) == said(ask(qwen, max_tokens=0, **fields)) == ([], "max_tokens", None)
    assert first.usage.output_tokens == 0 and first.usage.input_tokens > 70
    assert client_of(qwen).messages.create(**arguments(max_tokens=1, **fields)).usage.input_tokens == 1


def test_an_answer_that_the_context_cuts_says_so(hosted):
    fields = {"messages": user("x" * 2000)}
    room = 2048 - client_of(hosted).messages.count_tokens(model="tiny", **fields).input_tokens
    with hosted.saying("y" * 100):
        assert ask(hosted, max_tokens=room + 1, **fields).stop_reason == "model_context_window_exceeded"
        assert ask(hosted, max_tokens=room - 1, **fields).stop_reason == "max_tokens"


@pytest.mark.parametrize("excess", [0, 1, 500, 100_000])
def test_a_prompt_that_is_too_long_gets_both_sizes_in_anthropics_words(hosted, excess):
    client = client_of(hosted)
    around = client.messages.count_tokens(model="tiny", messages=user("x")).input_tokens - 1
    with pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(**arguments(messages=user("x" * (2048 - around + excess))))
    sizes = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", raised.value.body["error"]["message"])
    assert int(sizes[1]) > int(sizes[2]) == (2048 if excess else 2047)
    assert int(sizes[1]) == 2048 + excess or excess > 10_000  # A very long one is estimated.


def test_the_models_card_has_its_context(hosted):
    client = client_of(hosted)
    [card] = client.models.list()
    assert ModelInfo.model_validate(card.to_dict()).max_input_tokens == 2048
    assert client.models.retrieve("tiny") == card


DOCUMENT = {
    "type": "document",
    "title": "Tides",
    "source": {"type": "text", "media_type": "text/plain", "data": "Noon"},
}
FOUND = {"type": "search_result", "title": "Almanac", "source": "page 3", "content": [{"type": "text", "text": "Dusk"}]}


@pytest.mark.parametrize("block", [DOCUMENT, FOUND], ids=["document", "search_result"])
def test_citations_are_refused(hosted, block):
    with pytest.raises(anthropic.BadRequestError, match="citations are not supported"):
        ask(hosted, messages=user([{**block, "citations": {"enabled": True}}]))


def test_all_the_text_of_documents_and_search_results_reaches_the_model(hosted):
    blocks = [{**DOCUMENT, "context": "Of Brest", "citations": {"enabled": False}}, FOUND]
    ask(hosted, messages=user(blocks), max_tokens=1)
    assert "Tides\nOf Brest\nNoon\nAlmanac\npage 3\nDusk" in hosted.prompt


@pytest.mark.parametrize(
    "source", [DOCUMENT["source"], {"type": "content", "content": "Noon"}], ids=["text", "content"]
)
def test_a_page_that_anthropics_own_tool_fetched_reaches_the_model(hosted, source):
    page = {"type": "web_fetch_result", "url": "tides.example", "content": {**DOCUMENT, "source": source}}
    fetched = {"role": "assistant", "content": [{"type": "web_fetch_tool_result", "tool_use_id": "1", "content": page}]}
    ask(hosted, messages=[*user("When?"), fetched, *user("And?")], max_tokens=1)
    assert "Tides" in hosted.prompt and "Noon" in hosted.prompt


def test_system_messages_change_the_tools_and_the_effort_and_may_expire(hosted):
    added = {
        "type": "tool_definition",
        "definition": {"name": "wind", "input_schema": {}, "input_examples": [{"at": 4}]},
    }
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}},
        {"type": "tool_addition", "tool": added},
    ]
    messages = [
        *user("When?"),
        {"role": "system", "content": "Expired", "clear_at": "next_user_message"},
        *user("Well?"),
        {"role": "system", "content": "Current", "clear_at": "next_user_message"},
        {"role": "system", "content": changes, "output_config": {"effort": "max"}},
    ]
    ask(hosted, messages=messages, tools=TOOLS, thinking=THINKING, max_tokens=1)
    words = ["tide", "Expired", "wind", "Example input", "Current"]
    assert [word for word in words if word in hosted.prompt] == words[2:]
    assert hosted.prompt.endswith("assistantmax\n")


@pytest.mark.parametrize(("keep", "kept"), [("all", ["one", "two"]), ({"type": "thinking_turns", "value": 1}, ["two"])])
def test_old_thinking_is_cleared_when_asked(hosted, keep, kept):
    messages = user("When?")
    for thought in ("one", "two"):
        blocks = [{"type": "thinking", "thinking": thought, "signature": ""}, {"type": "text", "text": "Soon."}]
        messages += [{"role": "assistant", "content": blocks}, *user("When?")]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    client_of(hosted).beta.messages.create(**arguments(messages=messages, context_management=edits, max_tokens=1))
    assert re.findall("<think>(.*?)</think>", hosted.prompt) == kept


def test_a_full_queue_and_a_failed_step(qwen, monkeypatch):
    def refuse(*_, beside):
        raise QueueFullError("The queue is full.")

    with monkeypatch.context() as patch, pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        patch.setattr(qwen.engine, "submit", refuse)
        client_of(qwen).messages.create(**arguments())
    fail_every_step(monkeypatch, qwen)
    with pytest.raises(anthropic.InternalServerError, match=r"A bad step.*api_error"):
        client_of(qwen).messages.create(**arguments())
    with pytest.raises(anthropic.APIStatusError, match=r"(?=.*api_error).*A bad step"):
        list(client_of(qwen).messages.create(**arguments(), stream=True))


def test_either_header_carries_the_key_and_keys_are_tenants(tmp_path):
    with hosting(save_dialect(tmp_path, "plain"), keys=["one", "two"]) as server:

        def cached(**key):
            return client_of(server, **key).messages.create(**arguments(max_tokens=1)).usage.cache_read_input_tokens

        assert cached(api_key="one") == cached(api_key="two") == 0 < cached(auth_token="one")
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            cached(api_key="three")
        assert json.loads(server.request("POST", "/v1/messages/count_tokens", {})[1])["type"] == "error"
