"""What sets Muse Glimmer's format apart: its messages and their recipients."""

import dataclasses

import pytest

from lookup.chat.constraints import Json
from lookup.chat.conversation import Chat
from lookup.chat.tools import Tool
from lookup.text.stream import Detokenizer, TextStream
from tests.support.asking import user
from tests.support.parsing import pieces_of
from tests.support.published import published

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
CHAT = Chat(messages=user("When?"), tools=[Tool("tide", "", PARAMETERS), Tool("user", "", PARAMETERS)])
NEXT = "<|eom|><|start|>assistant"
INVOKE = '<atem:invoke name="tide">\n<atem:parameter name="port">Brest</atem:parameter>\n</atem:invoke>\n'
MARKUP = f"<atem:function_calls>\n{INVOKE}</atem:function_calls>"
CALL = f" to=tide<|message|>{MARKUP}"
CALLED = [("call", "tide"), ("arguments", '{"port": "Brest"}')]
THOUGHT = f" to=self<|message|>Hm.{NEXT}"
ANSWERS = {
    "no recipient": ("<|message|>Hi.", [("content", "Hi.")]),
    "no header": (" Hi.", [("content", " Hi.")]),
    "a remark and a call": (
        f"{THOUGHT} to=user<|message|>Wait.{NEXT}{CALL}",
        [("reasoning", "Hm."), ("content", "Wait."), *CALLED],
    ),
    "an aside": (f" to=commentary<|message|>Wait.{NEXT}{CALL}", [("content", "Wait."), *CALLED]),
    "two calls in a message": (CALL.replace(INVOKE, INVOKE * 2), CALLED * 2),
    "a missing closer": (CALL.replace("</atem:parameter>", "") + NEXT + CALL, CALLED * 2),
    "a missing end of message": (f" to=self<|message|>Hm.<|start|>assistant{CALL}", [("reasoning", "Hm."), *CALLED]),
    "a tool named user": (CALL.replace("tide", "user"), [("call", "user"), CALLED[1]]),
    "markup for the user": (f" to=user<|message|>{MARKUP}", [("content", MARKUP)]),
    "markup in reasoning": (f" to=self<|message|>{MARKUP}", [("reasoning", MARKUP)]),
    "an unknown tool": (CALL.replace("tide", "moon"), [("content", CALL.replace("tide", "moon"))]),
    "a cut header": (f"{THOUGHT} to=ti", [("reasoning", "Hm.")]),
    "a cut call": (CALL.partition("est")[0], [CALLED[0], ("arguments", '{"port": "Br'), ("incomplete", "")]),
}


@pytest.fixture
def model():
    return published("muse_glimmer")


@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_is_read_alike_however_it_arrives(model, name):
    text, expected = ANSWERS[name]
    new_parser = model.format.prepare(CHAT).new_parser
    assert pieces_of(new_parser(), [text]) == pieces_of(new_parser(), text) == expected


def test_the_parser_sees_the_headers_without_tools_and_only_the_end_of_a_turn_stops(model):
    turn = model.format.prepare(Chat(messages=user("Hi")))
    assert turn.markers == set(model.tokenizer.marker_ids(["<|start|>", "<|message|>", "<|eom|>"]))
    assert turn.stop_ids == [model.tokenizer.marker_id("<|eot|>")]


def test_the_grammar_heeds_a_required_call_and_a_single_one(model):
    single = dataclasses.replace(CHAT, parallel=False)
    remark = f" to=user<|message|>Wait.{NEXT}"
    assert model.admits(single, THOUGHT + remark + CALL) and not model.admits(single, CALL + NEXT + CALL)
    required = dataclasses.replace(CHAT, required=True)
    assert model.admits(required, THOUGHT + CALL) and not model.admits(required, " to=user<|message|>No.")


def test_a_continued_answer_has_no_header(model):
    messages = [*user("Count."), {"role": "assistant", "content": "Up"}]
    chat = Chat(messages=messages, variables={"continue_final_message": True})
    assert pieces_of(model.format.prepare(chat).new_parser(), " to") == [("content", " to")]
    assert model.admits(dataclasses.replace(chat, constraint=Json({"const": 7}, "response_format")), "7")


def test_stop_strings_apply_neither_to_reasoning_nor_to_headers(model):
    markers = model.format.prepare(CHAT).reasoning_markers
    stream = TextStream(Detokenizer(model.reference.decode, []), ["Hm", "user"], markers)
    before = f"{THOUGHT} to=user<|message|>A "
    assert "".join(map(stream.push, model.tokenizer.encode_fragment(f"{before}user"))) == before
    assert stream.stop_string == "user"
