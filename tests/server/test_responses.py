import re

import openai
import pytest
from openai.types.beta import BetaResponseInputItemParam
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from lookup_server.api import generation
from tests.support.asking import asked, create, in_every_mode, user
from tests.support.hosting import Gate
from tests.support.sdk_types import least_objects

TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


class Verdict(BaseModel):
    holds: bool


def said(response):
    def part(item):
        if item.type == "custom_tool_call":
            return item.name, item.input
        return (item.name, item.arguments) if item.type == "function_call" else item.content[0].text

    return response.status, [(item.type, part(item)) for item in response.output], response.usage.total_tokens


def respond(server, **fields):
    """A response that is the same streamed or not, in every mode, and that has each field of the SDK's types."""
    responses = []

    def ask(mode):
        arguments = asked(server, mode, **{"input": "Hi", "max_output_tokens": 100, **fields})
        responses.append(server.client.responses.create(**arguments))
        events = list(server.client.responses.create(**arguments, stream=True))
        Response.model_validate(responses[-1].to_dict())
        TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert said(events[-1].response) == said(responses[-1])
        assert responses[-1].output_text == "".join(e.delta for e in events if e.type == "response.output_text.delta")
        return said(responses[-1])

    in_every_mode(ask)
    return responses[-1]


def test_text_is_the_chat_routes_and_a_cut_answer_is_incomplete(hosted):
    response = respond(hosted, instructions="Be brief.", max_output_tokens=9)
    chat = create(hosted, messages=[{"role": "system", "content": "Be brief."}, *user("Hi")], max_tokens=9)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_reasoning_text_and_a_call_come_as_items_and_go_back_as_one_message(hosted):
    with hosted.saying(f"<think>Hm.</think>Let me see.\n{CALL}"):
        response = respond(hosted, tools=TOOLS)
    items = [("reasoning", "Hm."), ("message", "Let me see."), ("function_call", ("weather", '{"city": "Oslo"}'))]
    assert said(response)[:2] == ("completed", items)

    result = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "Sleet"}
    with hosted.saying("It sleets."):
        assert respond(hosted, tools=TOOLS, input=[*user("Hi"), *response.output, result]).output_text == "It sleets."
    assert f"assistant\n<think>Hm.</think>Let me see.{CALL}<|im_end|>\n<|im_start|>tool\nSleet" in hosted.prompt


def test_a_named_function_is_called(dialect):
    tools = [{**TOOLS[0], "parameters": Verdict.model_json_schema()}]
    [call] = respond(dialect("plain"), tools=tools, tool_choice={"type": "function", "name": "weather"}).output
    assert call.name == "weather" and Verdict.model_validate_json(call.arguments)


def test_the_sdks_helpers_parse_structured_output(dialect):
    server = dialect("plain")

    def ask(mode):
        arguments = asked(server, mode, input="Hi", text_format=Verdict)
        with server.client.responses.stream(**arguments) as stream:
            parsed = stream.get_final_response().output_parsed
        assert server.client.responses.parse(**arguments).output_parsed == parsed
        return parsed

    assert isinstance(in_every_mode(ask), Verdict)


def test_previous_response_id_is_refused_with_the_remedy(hosted):
    with pytest.raises(openai.BadRequestError, match="Send the whole conversation") as raised:
        hosted.client.responses.create(model="tiny", input="Hi", previous_response_id="resp_1")
    assert raised.value.param == "previous_response_id"


GOALS = {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [{**TOOLS[0], "name": "get"}]}
HOSTED = {"type": "web_search", "external_web_access": False}


def custom(syntax, definition):
    return {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


def test_a_namespaces_call_has_its_namespace_and_a_hosted_tool_is_left_out(hosted):
    written = CALL.replace("weather", "goals.get")
    tools = [*TOOLS, GOALS, HOSTED]
    with hosted.saying(written):
        [call] = respond(hosted, tools=tools, include=["reasoning.encrypted_content"]).output
    assert (call.namespace, call.name) == ("goals", "get")
    assert "Goals." in hosted.prompt and "web_search" not in hosted.prompt
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "None"}
    respond(hosted, tools=tools, input=[*user("Hi"), call, result], max_output_tokens=1)
    assert written in hosted.prompt
    with pytest.raises(openai.BadRequestError, match=r"web_search.*can't run"):
        respond(hosted, tools=tools, tool_choice={"type": "web_search"})


def test_a_custom_tool_takes_free_text_and_goes_back_as_a_call(hosted):
    written = CALL.replace('"city": "Oslo"', r'"input": "a\n\"b\""')
    tools = [{"type": "custom", "name": "weather"}]
    with hosted.saying(written):
        [call] = respond(hosted, tools=tools).output
        events = hosted.client.responses.create(**asked(hosted, "off", input="Hi", tools=tools, stream=True))
        deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert (call.type, call.input, deltas) == ("custom_tool_call", 'a\n"b"', [*'a\n"b"'])
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    respond(hosted, tools=tools, input=[*user("Hi"), call, result], max_output_tokens=1)
    assert f"{written}<|im_end|>\n<|im_start|>tool\nDone" in hosted.prompt


@pytest.mark.parametrize("name", ["plain", "qwen3_coder"])
@pytest.mark.parametrize(
    "tool", [custom("regex", r'("[a-c]"\n){2}'), custom("lark", 'start: line~2\nline: /"[a-c]"/ "\\n"')]
)
def test_a_custom_tools_input_follows_its_grammar(dialect, name, tool):
    fields = {"tool_choice": {"type": "custom", "name": "patch"}, "temperature": 1, "extra": {"seed": 1}}
    [call] = respond(dialect(name), tools=[tool], **fields, max_output_tokens=200).output
    assert re.fullmatch(r'("[a-c]"\n){2}', call.input)


def test_a_call_that_breaks_off_is_an_incomplete_item(hosted):
    with hosted.saying(CALL.replace("}}", "")):
        call, rest = respond(hosted, tools=TOOLS).output
    assert (call.status, call.arguments, rest.content[0].text) == ("incomplete", '{"city": "Oslo"\n', "</tool_call>")


def test_instructions_and_a_developer_message_both_reach_the_model(dialect):
    server = dialect("qwen3_5_think")
    developer = {"role": "developer", "content": "Be kind."}
    respond(server, instructions="Be brief.", input=[developer, *user("Hi")], max_output_tokens=1)
    assert "system\nBe brief.\n\nBe kind.<|im_end|>" in server.prompt


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(hosted):
    turns = [{"role": role, "content": f"{role}{n} " + "x" * 200} for n in range(9) for role in ("assistant", "user")]
    fields = {"instructions": "Be brief.", "input": turns, "max_output_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        respond(hosted, **fields)
    assert 1800 < respond(hosted, truncation="auto", **fields).usage.input_tokens < 2048
    assert "Be brief." in hosted.prompt and "user8" in hosted.prompt and "user0" not in hosted.prompt


def test_logprobs_are_included_for_the_text_alone(hosted):
    with hosted.saying(f"<think>Hm.</think>\n\nIt is so.\n{CALL}"):
        _, message, _ = respond(hosted, tools=TOOLS, include=["message.output_text.logprobs"], top_logprobs=2).output
    [part] = message.content
    assert "".join(entry.token for entry in part.logprobs) == part.text == "It is so."
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


def test_a_silent_stream_says_that_it_is_still_in_progress(hosted, monkeypatch):
    monkeypatch.setattr(generation, "PAUSE_SECONDS", 0.001)
    outputs = Gate(monkeypatch, hosted.service.mailbox, "post")
    events = hosted.client.responses.create(**asked(hosted, input="Hi", max_output_tokens=1, stream=True))
    before_any_output = [next(events).type for _ in range(3)]
    outputs.opened.set()
    assert before_any_output == ["response.created", "response.in_progress", "response.in_progress"]
    assert list(events)[-1].type in ("response.completed", "response.incomplete")


def test_response_format_is_enforced_as_on_chat(hosted):
    extra = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": [7]}}}}
    assert respond(hosted, extra=extra).output_text == "[7]"
    with pytest.raises(openai.BadRequestError, match="can't both be met"):
        respond(hosted, extra=extra, text={"format": {"type": "json_schema", "name": "a", "schema": {"const": 8}}})


@pytest.mark.parametrize("item", [{"type": "additional_tools", "role": "developer"}, {"type": "tool_search_output"}])
def test_tools_that_come_in_an_item_are_offered_and_called(hosted, item):
    with hosted.saying(CALL.replace("weather", "goals.get")):
        [call] = respond(hosted, tools=TOOLS, input=[{**item, "tools": [*TOOLS, GOALS, HOSTED]}, *user("Hi")]).output
    assert (call.namespace, call.name) == ("goals", "get")
    assert re.findall(r'"name": "([\w.]+)"', hosted.prompt) == ["weather", "goals.get"]


def test_a_configuration_update_sets_the_tools_the_effort_and_the_format(hosted):
    update = {
        "type": "configuration_update",
        "reasoning": {"effort": "max"},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {"const": 8}}},
        "tools": {"remove": [{"type": "function", "name": "weather"}], "add": [{"definition": GOALS}]},
    }
    fields = {"tools": TOOLS, "reasoning": {"effort": "low"}, "input": [update, *user("Hi")]}
    respond(hosted, **fields, max_output_tokens=1)
    assert re.findall(r'"name": "([\w.]+)"', hosted.prompt) == ["goals.get"] and hosted.prompt.endswith("max\n")
    assert respond(hosted, **fields, tool_choice="none").output_text == "8"


def test_an_output_with_no_call_id_answers_the_call_of_its_name_or_the_first_open_one(hosted):
    calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "abc"]
    outputs = [{"name": "b", "output": "Second"}, {"call_id": None, "output": "First"}, {"output": "Third"}]
    items = [*user("Hi"), *calls, *({"type": "function_call_output", **output} for output in outputs)]
    respond(hosted, input=items, max_output_tokens=1)
    assert re.findall("First|Second|Third", hosted.prompt) == ["First", "Second", "Third"]


def test_the_calls_of_openais_own_tools_are_shown_as_those_of_functions(hosted):
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"query": "tides"}}
    shell = {"type": "shell_call", "call_id": "sh", "action": {"commands": ["date"]}}
    output = {"type": "shell_call_output", "call_id": "sh", "output": [{"stdout": "Monday"}]}
    respond(hosted, input=[*user("Hi"), search, shell, output], max_output_tokens=1)
    assert '{"name": "web_search", "arguments": {"action": {"query": "tides"}}}' in hosted.prompt
    assert '{"name": "shell", "arguments": {"action": {"commands": ["date"]}}}' in hosted.prompt
    assert re.findall("tool\n(.*)<", hosted.prompt) == ['{"status": "completed"}', '{"output": [{"stdout": "Monday"}]}']


def test_every_input_item_of_the_sdk_is_taken_but_those_that_need_a_store(dialect):
    server = dialect("qwen3_5_think")
    statuses = {}
    for item in least_objects(BetaResponseInputItemParam):
        body = {"input": [*user("Hi"), item, *user("Go on.")], "max_output_tokens": 1}
        statuses[item["type"]] = max(server.request("POST", "/v1/responses", body)[0], statuses.get(item["type"], 0))
    assert len(statuses) > 30
    assert {kind: status for kind, status in statuses.items() if status != 200} == {
        "item_reference": 400,
        "compaction_trigger": 400,
    }


def test_prewarming_computes_the_prompt_and_says_nothing(hosted):
    fields = asked(hosted, input="Only to be warmed. " * 4)
    warmed = hosted.client.responses.create(**fields, prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    usage = hosted.client.responses.create(**fields, max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1
