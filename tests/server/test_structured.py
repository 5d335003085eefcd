import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.asking import agreed, chat_arguments, create, in_every_mode

DOCUMENT = "Extract the order as JSON. Order 4417 of 3 brass hinges was shipped to Lisbon."


class Order(BaseModel):
    number: int
    city: str = Field(max_length=20)
    status: Literal["shipped", "waiting"]


def under(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_sdk_parses_an_extraction(server):
    def ask(mode):
        arguments = chat_arguments(server, DOCUMENT, mode, response_format=Order, max_tokens=60)
        parsed = server.client.chat.completions.parse(**arguments).choices[0].message.parsed
        with server.client.chat.completions.stream(**arguments) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == parsed
        return parsed

    order = in_every_mode(ask)
    assert (order.number, order.city) == (4417, "Lisbon")


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_follows_a_schema_with_logprobs_and_several_choices(dialect, seed):
    schema = Order.model_json_schema() | {"additionalProperties": False}
    schema["properties"]["number"] |= {"minimum": 0, "maximum": 999}
    fields = {"temperature": 1, "seed": seed, "n": 2, "logprobs": True, "max_tokens": 200}
    for choice in agreed(dialect("plain"), response_format=under(schema), **fields):
        assert Order.model_validate_json(choice["content"]).number <= 999 and choice["finish_reason"] == "stop"


def test_json_object_gives_an_object(server):
    [choice] = agreed(server, "Give a JSON object with the key a set to 1.", response_format={"type": "json_object"})
    assert isinstance(json.loads(choice["content"]), dict)


def test_what_the_grammar_forces_is_drafted_and_counted_by_source(dialect):
    plain = dialect("plain")
    value = "the quick brown fox jumps"
    before = plain.metric("spec_decode_num_accepted_tokens_total", source="grammar")
    completion = create(plain, "Hi", extra={"return_token_sources": True}, response_format=under({"const": value}))
    [choice] = completion.choices
    figures = completion.metrics["speculative_decoding"]
    forced = sum(token["source"] == "grammar" for token in choice.token_sources)
    assert json.loads(choice.message.content) == value and figures["num_decode_steps"] <= 3
    assert plain.metric("spec_decode_num_accepted_tokens_total", source="grammar") - before == forced > 20
    assert plain.metric("spec_decode_num_draft_tokens_total", source="grammar") >= forced


def test_a_model_may_think_before_its_json(hosted):
    close = hosted.service.tokenizer.marker_id("</think>")
    extra = {"chat_template_kwargs": {"start_thinking": True}}
    [choice] = agreed(hosted, extra=extra, response_format=under({"const": 7}), logit_bias={close: 8})
    assert choice["content"] == "7"


def test_min_tokens_and_ignore_eos_give_way_to_a_finished_grammar(dialect):
    extra = {"min_tokens": 9, "ignore_eos": True}
    [choice] = agreed(dialect("plain"), extra=extra, response_format=under({"const": 7}))
    assert (choice["content"], choice["finish_reason"]) == ("7", "stop")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
    ],
)
def test_an_unsupported_schema_is_refused_before_the_stream(hosted, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as raised:
        create(hosted, response_format=under(schema), stream=True)
    assert raised.value.param == "response_format"


def test_a_long_chain_of_references_does_not_overflow_the_stack(server):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(4900)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**links, "d4900": {"const": 7}}}
    assert create(server, "Hi", response_format=under(schema)).choices[0].message.content == "7"


@pytest.mark.parametrize(("low", "high"), [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (-1e308, 1e308), (2**62, 2**63 - 1)])
def test_an_integer_may_have_the_bounds_of_a_machine_word(dialect, low, high):
    schema = {"type": "integer", "minimum": low, "maximum": high}
    fields = {"temperature": 1, "seed": 0, "n": 4, "max_tokens": 400}
    for choice in agreed(dialect("plain"), response_format=under(schema), **fields):
        assert low <= int(choice["content"]) <= high and choice["finish_reason"] == "stop"


def test_a_schema_may_have_hundreds_of_optional_properties(dialect):
    properties = {f"p{number}": {"type": "boolean"} for number in range(510)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    [choice] = agreed(dialect("plain"), response_format=under(schema), temperature=1, seed=0, max_tokens=400)
    assert choice["finish_reason"] == "stop" and set() < json.loads(choice["content"]).keys() <= properties.keys()
