import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup.chat.answer import Answer
from lookup.chat.formats import FORMATS
from lookup.chat.formats.base import AnswerStart
from lookup.chat.schema import type_of
from lookup.chat.tools import Tool
from tests.support.parsing import pieces_of

NAMED = {form.name: form for form in reversed(FORMATS)}
HERMES, LLAMA, MISTRAL, MISTRAL_NAMED = map(NAMED.get, ("hermes", "llama3", "mistral-list", "mistral"))
QWEN, GLM, GEMMA, LFM2, HARMONY = map(NAMED.get, ("qwen-coder", "glm", "gemma4", "lfm2", "harmony"))
CALL = [("call", "f"), ("arguments", '{"a": 1}')]
BROKE_OFF = ("incomplete", "")
QWEN_CALL = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"


def parse(form, parts, schema=None):
    tool = Tool("f", "", {"properties": {"a": schema or {}}})
    return pieces_of(Answer(partial(form.read, start=AnswerStart.FRESH), [tool], drops_space=False), parts)


def each_format(test):
    return pytest.mark.parametrize("form", FORMATS, ids=[form.name for form in FORMATS])(test)


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, 'So.\n<tool_call>{"name":"f","arguments":{"a": 1}}</tool_call>', [("content", "So."), *CALL]),
        (HERMES, '<tool_call>\n{"arguments": {"a": 1}, "name": "f"}\n</tool_call>\nOK', [*CALL, ("content", "OK")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', CALL),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', [("call", "f"), ("arguments", "{}")]),
        (HERMES, '<think>a</think><tool_call>{"name": "f", "arguments": {"a": 1}}', [("reasoning", "a"), *CALL]),
        (LLAMA, '{"name": "f", "parameters": {"a": 1}}', CALL),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}', CALL),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abc"}]', CALL),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"a": 1}', CALL),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "\n"}}', [CALL[0], ("arguments", r'{"a": "\n"}')]),
        (QWEN, "So.\n<function=f><parameter=a>1</parameter></function></tool_call>", [("content", "So."), *CALL]),
        (GLM, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", CALL),
        (
            GEMMA,
            '<|channel>thought\nHm.<channel|><|tool_call>call:f{ "a": 1 }<tool_call|>',
            [("reasoning", "Hm."), *CALL],
        ),
        (LFM2, "<|tool_call_start|>[f(a = 1,)]<|tool_call_end|>So.", [*CALL, ("content", "So.")]),
        (HARMONY, '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}', CALL),
        (
            HARMONY,
            "<|channel|>commentary<|message|>So.<|end|>"
            '<|start|>assistant to=functions.f<|channel|>analysis<|message|>{"a": 1}<|call|>',
            [("content", "So."), *CALL],
        ),
        (HARMONY, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin", [("reasoning", "Hm.")]),
        (QWEN, f"<think>Hm.\n{QWEN_CALL}\n", [("reasoning", "Hm."), *CALL]),
        (QWEN, f"<think>Hm.\n{QWEN_CALL}</think>", [("reasoning", "Hm."), *CALL]),
        (QWEN, f"<think>Like {QWEN_CALL}?</think>No.", [("reasoning", f"Like {QWEN_CALL}?"), ("content", "No.")]),
    ],
)
def test_the_ways_in_which_models_write_a_call(form, text, expected):
    assert parse(form, [text]) == parse(form, text) == expected


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "a < b, and <tool is no tag \n"),
        (HERMES, "Write <tool_call> to call one."),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": oops}</tool_call>'),
        (LLAMA, '{"name": "f", "age": 3}'),
        (LLAMA, '{"answer": 42}'),
        (MISTRAL, "[TOOL_CALLS] are written so."),
        (HERMES, '<tool_call>{"name": "f", "arguments": {oops}}</tool_call>'),
        (QWEN, QWEN_CALL.replace("=f", "=unknown")),
        (QWEN, "<tool_call>\n<function=f>\noops</function>"),
        (QWEN, "<tool_call>\n<function=f>\n<param"),
        (GEMMA, "<|tool_call>call:f(1)<tool_call|>"),
        (LFM2, "<|tool_call_start|>[f('positional')]<|tool_call_end|>"),
        (HARMONY, "<|channel|>commentary to=browser.open<|message|>{}"),
        (HARMONY, "No header at all."),
    ],
)
def test_what_is_no_call_comes_back_whole_as_content(form, text):
    assert parse(form, [text]) == parse(form, text) == [("content", text)]


@pytest.mark.parametrize(
    ("form", "text", "arguments", "rest"),
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>', '{"a": 1', "</tool_call>"),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": oops}}', '{"a": oops}', "}"),
        (QWEN, "<tool_call><function=f><parameter=a>\nsome te", '{"a": "some te', ""),
        (QWEN, "<tool_call><function=f><parameter=a>\nx\n</parameter> oops", r'{"a": "x\n</parameter> oops', ""),
        (GEMMA, "<|tool_call>call:f{a:[1,oops]}<tool_call|>", '{"a": [1, ', "oops]}<tool_call|>"),
        (LFM2, "<|tool_call_start|>[f(a=1 + 2)]", '{"a": 1', " + 2)]"),
    ],
)
def test_a_call_that_breaks_after_it_was_sent_is_incomplete_and_nothing_is_lost(form, text, arguments, rest):
    expected = [CALL[0], ("arguments", arguments), BROKE_OFF, *([("content", rest)] if rest else [])]
    assert parse(form, [text]) == parse(form, text) == expected


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "1", "1"),
        ({"type": "string"}, '{"a": null}', '{"a": null}'),
        ({"type": "integer"}, " 7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/a/$defs/n", "$defs": {"n": {"type": "string"}}}, "true", "true"),
        ({"type": "object"}, "{'k': ('v', False)}", {"k": ["v", False]}),
        ({"type": ["string", "array"]}, "[link](url)", "[link](url)"),
        ({"$ref": "#/properties/a"}, "1.5", 1.5),
        ({"type": ["string", "array"]}, "[1, 2]", [1, 2]),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_bare_value_is_typed_by_the_schema(schema, written, value):
    [_, (_, arguments)] = parse(QWEN, QWEN_CALL.replace("\n1\n", f"\n{written}\n"), schema)
    assert arguments == json.dumps({"a": value})


def test_a_literal_of_another_type_than_the_schemas_is_converted():
    assert parse(LFM2, "<|tool_call_start|>[f(a='1')]<|tool_call_end|>", {"type": "integer"}) == CALL
    assert parse(GEMMA, "<|tool_call>call:f{a:1}", {"type": "string"})[1] == ("arguments", '{"a": "1"}')


TEXT = st.lists(st.sampled_from([*" \n\t\\'\"<>{}[](),:=aé🦜\0", "</tool_call>", "</think>", "[TOOL_CALLS]"])).map(
    "".join
)
VALUES = st.recursive(
    TEXT | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=5,
)


@each_format
@settings(max_examples=30)
@given(value=VALUES)
def test_any_value_comes_back_exactly(form, value):
    text = form.write([("f", {"a": value})] * 2)
    schema = {"type": type_of(value)}
    pieces = parse(form, text, schema)
    assert pieces == parse(form, [text], schema) and pieces[::2] == [CALL[0]] * 2
    assert [json.loads(arguments) for _, arguments in pieces[1::2]] == [{"a": value}] * 2


@each_format
@pytest.mark.parametrize("value", ["a long line " * 9, [{"old": "a long line " * 9}]], ids=["string", "nested"])
def test_a_string_streams_as_it_is_written(form, value):
    tool = Tool("f", "", {"properties": {"a": {"type": type_of(value)}}})
    text = form.write([("f", {"a": value})])
    pieces = Answer(partial(form.read, start=AnswerStart.FRESH), [tool], False).feed(text[: text.rindex("line")])
    assert "".join(piece.text for piece in pieces).endswith("a long line " * 8 + "a long ")


@each_format
@settings(max_examples=60)
@given(data=st.data())
def test_the_result_does_not_depend_on_how_the_text_is_cut(form, data):
    call = form.write([("f", {"a": "x", "b": [1, {"c": None}]})])
    cuts = st.integers(0, len(call))
    markup = [call, form.opener, form.separator, form.end, *form.markers, form.thinking.opener, form.thinking.closer]
    fragment = (
        st.sampled_from([*markup, *'{}[]",; \nf<\\']) | cuts.map(lambda n: call[:n]) | cuts.map(lambda n: call[n:])
    )
    fragments = data.draw(st.lists(fragment, max_size=8))
    text = "".join(fragments)
    assert parse(form, fragments) == parse(form, text) == parse(form, [text])


@pytest.mark.parametrize("form", [HERMES, QWEN], ids=["json", "tagged"])
def test_a_tool_that_takes_text_is_given_the_text_alone(form):
    text = '*** "🦜"\n\t\\n\n'
    written = form.write([("f", {"input": text})])
    for answer in (written, written.replace("🦜", r"\ud83e\udd9c") if form is HERMES else written):
        parser = Answer(partial(form.read, start=AnswerStart.FRESH), [Tool.for_text("f", "", None)], False)
        assert pieces_of(parser, answer) == [CALL[0], ("arguments", text)]
