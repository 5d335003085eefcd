"""Which schemas and grammars are served, and what is said of the others."""

import json
import re
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import AnyUrl, BaseModel, SecretStr

from lookup import RequestError
from lookup.chat.constraints import Json
from lookup.chat.conversation import Chat
from lookup.chat.flatten import lark_as_regex
from lookup.chat.tools import Tool
from tests.support.asking import user
from tests.support.published import published


class Upload(BaseModel):
    data: bytes
    path: Path
    secret: SecretStr
    url: AnyUrl
    price: Decimal


UPLOAD = {"data": "a", "path": "b", "secret": "c", "url": "http://localhost/", "price": "1.5"}
EMAIL = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+\.[a-z]{2,}$"}
LOOKAHEAD = {"type": "string", "pattern": "^(?!-)[a-z-]{3}$"}


def answering(schema):
    return Chat(messages=user("Hi"), constraint=Json(schema, "response_format"))


def record(names):
    return {"type": "object", "propertyNames": {"type": "string", **names}, "additionalProperties": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (Upload.model_json_schema(), UPLOAD, {**UPLOAD, "path": 1}),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "1.5", "."),
        (EMAIL, "a.b@c.de", "a..b@c.de"),
        (record({}), {"a": 1}, {"a": "1"}),
        (record({"enum": ["a"]}), {"a": 1}, {"b": 1}),
        (record({"pattern": "^a"}), {"ab": 1}, {"b": 1}),
        ({"type": "array", "uniqueItems": False, "minContains": 1, "then": {}}, [1, 1], 1),
        ({"properties": {"format": {"const": 1}, "if": {"const": 2}}}, {"format": 1, "if": 2}, {"format": 2}),
    ],
)
def test_annotations_and_keywords_that_constrain_nothing_are_no_reason_to_refuse(schema, good, bad):
    model = published("smollm2")
    chat = answering(schema)
    assert model.admits(chat, json.dumps(good)) and not model.admits(chat, json.dumps(bad))


@pytest.mark.parametrize(
    ("part", "keyword"),
    [
        (LOOKAHEAD, "pattern"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "text"}, "type"),
        ({"$ref": "#/missing"}, "$ref"),
        ({"oneOf": [{"type": "string"}, {"type": "string", "minLength": 2}]}, "oneOf"),
    ],
)
@pytest.mark.parametrize("name", ["smollm2", "qwen3_coder", "gemma4"])
def test_what_cannot_be_enforced_is_named_with_its_place_or_passed_over(name, part, keyword):
    properties = {"a": {"$ref": "#/$defs/a"}, "b": {"enum": [1]}}
    schema = {"properties": properties, "required": ["a", "b"], "$defs": {"a": {"anyOf": [part, {"type": "string"}]}}}
    model = published(name)

    def calling(strict):
        return Chat(messages=user("Hi"), tools=[Tool("f", "", schema, strict)], required=True)

    for chat in (answering(schema), calling(strict=True)):
        with pytest.raises(RequestError, match=re.escape(f"`{keyword}` at #/$defs/a/anyOf/0: ")) as raised:
            model.format.prepare(chat)
        assert not re.search(r"%json|start:|x-guidance|rule\d", str(raised.value))
    good, bad = (model.format.capabilities.form.write([("f", {"a": "-ab", "b": b})]) for b in (1, 2))
    assert model.admits(calling(strict=False), good) and not model.admits(calling(strict=False), bad)


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2_2_5_v4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, {"any": "x", "more": [1]}, None),
        ({"properties": {"a": {"type": "integer"}}, "additionalProperties": True}, {"a": 1, "ab": "x"}, None),
        ({"properties": {"next": {"$ref": "#"}, "n": {"enum": [1]}}}, {"next": {"next": {"n": 1}}}, {"next": {"n": 2}}),
        ({"anyOf": [{"required": [k], "properties": {k: {"enum": [k]}}} for k in "ab"]}, {"b": "b"}, {"c": "b"}),
        (
            {"properties": {"a": {"type": "array", "prefixItems": [{"enum": [1]}], "items": False}}},
            {"a": [1]},
            {"a": [1, 1]},
        ),
        ({"properties": {"a": {"type": "string", "format": "date"}}}, {"a": "2026-01-31"}, {"a": "2026-13-01"}),
        ({"properties": {"a": {"type": "string", "pattern": "b+"}}}, {"a": "abc"}, {"a": "ac"}),
        ({"properties": {"a": {"type": "string", "pattern": "^b"}}}, {"a": "bc"}, {"a": "ab"}),
    ],
)
def test_schemas_hold_where_arguments_are_not_json(name, schema, good, bad):
    model = published(name)
    chat = Chat(messages=user("Hi"), tools=[Tool("f", "", schema, True)], required=True)
    assert model.admits(chat, model.format.capabilities.form.write([("f", good)]))
    assert bad is None or not model.admits(chat, model.format.capabilities.form.write([("f", bad)]))


SUMS = """
// A comment
?start: sum
sum.2: sum "+" term
     | term -> single
term: NUMBER | "(" sum ")" | "pi"i | ("a".."c")~1..2 ["!"]
%import common.NUMBER
%ignore " "
"""


@pytest.mark.parametrize(
    ("text", "matches"), [("1 + (2.5+PI) + ab!", True), ("1 +", False), ("abc", False), ("1 2", False)]
)
def test_a_lark_grammar_is_held_as_a_regex(text, matches):
    model = published("smollm2")
    chat = Chat(messages=user("Hi"), tools=[Tool.for_text("f", "", lark_as_regex(SUMS, "f"))], required=True)
    assert model.admits(chat, model.format.capabilities.form.write([("f", {"input": text})])) == matches


@pytest.mark.parametrize(
    ("source", "cause"),
    [("start: x", "'x' is not defined"), ('start: ("a"', "not closed"), ("start: start", "no text"), ("oops", "oops")],
)
def test_a_bad_lark_grammar_is_refused_with_the_cause(source, cause):
    with pytest.raises(RequestError, match=f"tool f .*{cause}"):
        lark_as_regex(source, "f")


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, [0, -(9 * 10**18), 1234567890123456789], [2**63, -(2**63) - 1]),
        ({"minimum": -(2**63)}, [-5, 10**25], [-(10**19)]),
        ({"minimum": 2**62 + 1}, [2**62 + 5000], [2**62]),
        ({"maximum": -(2**62) - 1}, [-(2**62) - 5000], [-(2**62)]),
        ({"minimum": 0, "maximum": 2**53 + 3}, [2**53], [2**53 + 4]),
        ({"exclusiveMinimum": -3.4e38, "exclusiveMaximum": 3.4e38}, [-1, 10**18], [10**39]),
        ({"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, [-(10**30), 10**30], ["a"]),
    ],
)
def test_huge_bounds_are_served_and_never_exceeded(kind, bounds, good, bad):
    model = published("smollm2")
    chat = answering({"type": kind, **bounds})
    assert [value for value in good + bad if model.admits(chat, json.dumps(value))] == good


def test_a_length_that_no_answer_can_reach_is_no_reason_to_refuse():
    assert published("smollm2").admits(answering({"type": "string", "maxLength": 2**63 - 1}), '"a"')


@pytest.mark.parametrize("value", [2**53 + 1, 2**64 - 1, -(2**63) + 1, 10**30, {"id": [2**60 + 1]}])
def test_a_constant_that_would_be_written_as_another_number_is_refused(value):
    with pytest.raises(RequestError, match="`enum` at #"):
        published("smollm2").format.prepare(answering({"enum": [1, value]}))


@pytest.mark.parametrize("value", [2**53, 2**60, 2**63 - 1, -(2**62)])
@pytest.mark.parametrize("kind", [{}, {"type": "integer"}, {"type": "number"}])
def test_other_huge_constants_are_written_exactly(kind, value):
    assert published("smollm2").admits(answering({**kind, "const": value}), str(value))
