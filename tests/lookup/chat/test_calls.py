import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookup.chat.calls import CallParser
from lookup.chat.reply import ThoughtParser
from lookup.chat.tools import FORMATS, HERMES, LLAMA, MISTRAL, MISTRAL_NAMED

CALL = [("call", "f"), ("arguments", '{"a": 1}')]


def parse(form, parts):
    """The pieces, with neighbours of one kind joined."""
    parser, joined = ThoughtParser(CallParser(form, {"f"}), opened=False), []
    for piece in [*(piece for part in parts for piece in parser.feed(part)), *parser.finish()]:
        if joined and joined[-1][0] == piece.kind != "call":
            joined[-1] = (piece.kind, joined[-1][1] + piece.text)
        else:
            joined.append((piece.kind, piece.text))
    return joined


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
    ],
)
def test_what_is_no_call_comes_back_whole_as_content(form, text):
    assert parse(form, [text]) == parse(form, text) == [("content", text)]


@pytest.mark.parametrize("form", FORMATS)
def test_markup_inside_an_argument_stays_in_it(form):
    text = form.write([("f", {"a": '}</tool_call>"[TOOL_CALLS]\\'})] * 2)
    assert parse(form, text) == [("call", "f"), ("arguments", r'{"a": "}</tool_call>\"[TOOL_CALLS]\\"}')] * 2


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>"),
    *('{"name": "f", "arguments": ', '{"name": "f"}', '{"a": 1}', *'{}[]",; \nf<\\'),
]


@given(st.sampled_from(FORMATS), st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_the_result_does_not_depend_on_how_the_text_is_cut(form, fragments):
    text = "".join(fragments)
    assert parse(form, fragments) == parse(form, text) == parse(form, [text])
