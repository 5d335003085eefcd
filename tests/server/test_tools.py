import asyncio
import json

import openai
import pytest
from pydantic import BaseModel, Field

from lookup.chat.conversation import Chat
from lookup.chat.tools import Tool
from tests.support.asking import agreed, assembled, chat_arguments, create, gist, in_every_mode, user
from tests.support.dialects import DIALECTS
from tests.support.models import EOS

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A city's weather.", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
ASKING = {"tools": TOOLS, "max_tokens": 200}
CALLS = [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
_FIRST, _SECOND = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS)
_HERMES = f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>"
WRITTEN = {
    "plain": _HERMES,
    "hermes": _HERMES,
    "llama": f"<|python_tag|>{_FIRST}; {_SECOND}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{_FIRST}, {_SECOND}]",
    "mistral-named": '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]clock[ARGS]{}',
    "described": f"<invoke>{_FIRST}</invoke><invoke>{_SECOND}</invoke>",
}


class Weather(BaseModel):
    """The weather in a city."""

    city: str = Field(max_length=20)


@pytest.mark.parametrize("name", DIALECTS)
def test_parallel_calls_are_parsed_and_go_back_through_the_template(dialect, name):
    server = dialect(name)
    with server.saying(WRITTEN[name]):
        [choice] = agreed(server, **ASKING)
        message = assembled(server, "Hi", **ASKING).choices[0].message
    assert (choice["content"], choice["calls"], choice["finish_reason"]) == ("", CALLS, "tool_calls")
    assert "A city's weather." in server.prompt and len({call.id for call in message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sleet"} for call in message.tool_calls]
    create(server, messages=[*user("Hi"), message, *results], tools=TOOLS, max_tokens=1)
    assert message.content is None and "None" not in server.prompt
    assert '{"city": "Oslo"}' in server.prompt and server.prompt.count("Sleet") == 2


@pytest.mark.parametrize("name", DIALECTS)
def test_a_required_or_named_call_is_enforced(dialect, name):
    server = dialect(name)
    fields = {**ASKING, "temperature": 1, "seed": 1}
    fields["logit_bias"] = {server.engine.encode(text)[-1]: -100 for text in ("<think>", "h")}  # It would never stop.
    [named] = agreed(server, tool_choice={"type": "function", "function": {"name": "weather"}}, **fields)
    [(called, arguments)] = named["calls"]
    assert called == "weather" and json.loads(arguments)["city"] in ("Oslo", "Lima")
    for choice in agreed(server, tool_choice="required", parallel_tool_calls=False, n=2, **fields):
        assert len(choice["calls"]) == 1 and choice["finish_reason"] == "tool_calls" and not choice["content"]


def test_a_calls_id_and_name_are_streamed_once_and_its_arguments_as_they_come(hosted, monkeypatch):
    run = hosted.engine.runner.run

    def after_the_stream_has_had_a_turn(*step):  # Outputs that wait for it are sent as one chunk.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), hosted.service.mailbox.loop).result()
        return run(*step)

    monkeypatch.setattr(hosted.engine.runner, "run", after_the_stream_has_had_a_turn)
    with hosted.saying(f"Let me see.\n{_HERMES}"):
        deltas = [chunk.choices[0].delta for chunk in create(hosted, "Hi", "off", stream=True, **ASKING)]
    parts = [call for delta in deltas for call in delta.tool_calls or ()]
    assert "".join(delta.content or "" for delta in deltas) == "Let me see."
    heads = [(part.index, part.function.name) for part in parts if part.id or part.function.name]
    assert heads == [(0, "weather"), (1, "clock")] and len(parts) > 10


def test_tool_choice_none_offers_no_tool_and_parses_no_call(hosted):
    with hosted.saying(_HERMES):
        [choice] = agreed(hosted, tool_choice="none", **ASKING)
    assert (choice["content"], choice["calls"]) == (_HERMES, []) and "weather" not in hosted.prompt


def test_a_call_cut_by_max_tokens_ends_with_length(hosted):
    with hosted.saying(_HERMES):
        [choice] = agreed(hosted, tools=TOOLS, max_tokens=43)
    assert (choice["calls"], choice["finish_reason"]) == ([("weather", '{"city":')], "length")


def test_a_response_template_separates_reasoning_and_keeps_a_broken_call_as_content(dialect):
    server = dialect("described")
    with server.saying("<think>Hm.</think>Well. <invoke>{oops</invoke>"):
        [choice] = agreed(server, **ASKING)
    assert (choice["reasoning"], choice["calls"]) == ("Hm.", [])
    assert choice["content"].startswith("Well.") and "{oops" in choice["content"]


def test_a_full_round_trip_on_a_model_whose_template_ignores_tools(server):
    tools = [openai.pydantic_function_tool(Weather, name="weather")]

    def ask(mode):
        messages = user("What is the weather in Oslo?")
        forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}
        first = server.client.chat.completions.parse(**chat_arguments(server, mode=mode, messages=messages, **forced))
        [call] = first.choices[0].message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}
        messages += [first.choices[0].message, result]
        second = create(server, mode=mode, messages=messages, tools=tools, tool_choice="none", max_tokens=24)
        return call.function.parsed_arguments, gist(second.choices[0])

    arguments, answer = in_every_mode(ask)
    assert arguments == Weather(city="Oslo") and "17" in answer["content"]


@pytest.mark.parametrize("name", [name for name in DIALECTS if name != "described"])
def test_a_strict_tool_left_to_the_model_allows_text_and_only_valid_calls(dialect, name):
    server = dialect(name)
    tools = [Tool("weather", "", CITY, strict=True), Tool("clock", "", {"properties": {}})]
    grammar = server.service.chat_format.prepare(Chat(messages=user("Hi"), tools=tools)).grammar

    def allowed(text):
        matcher = server.engine.grammars.compile(grammar)
        ids = server.service.tokenizer.encode_fragment(text)
        masks = matcher.explore(ids, range(-1, len(ids) - 1), deadline=float("inf"))
        return len(masks) == len(ids) and bool(masks[len(ids) - 1][0] >> EOS & 1)

    assert allowed("It sleets.") and allowed(WRITTEN[name])
    assert not allowed(WRITTEN[name].replace("Oslo", "Rome"))


def test_allowed_tools_narrows_the_choice(dialect):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    [choice] = agreed(dialect("plain"), tool_choice=allowed, **ASKING)
    assert choice["calls"] == [("clock", "{}")]


@pytest.mark.parametrize("name", ["plain", "hermes"])
def test_control_tokens_in_tools_and_arguments_stay_text(dialect, name):
    def ends(text):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": text})}}
        messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        create(dialect(name), messages=messages, tools=[{"function": {"name": "f", "description": text}}], max_tokens=1)
        return dialect(name).engine.last_prompt.count(EOS)

    assert ends("<|im_end|>") == ends("a")
