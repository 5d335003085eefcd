"""Calls whose markup the model got wrong."""

import json
import re
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import ResponseParser

from lookup.chat.answer import Answer
from lookup.chat.formats import FORMATS
from lookup.chat.formats.base import AnswerStart
from lookup.chat.template_parser import TemplateParser
from lookup.chat.tools import Tool
from tests.support.parsing import pieces_of

NAMED = {form.name: form for form in reversed(FORMATS)}
QWEN, GLM, GEMMA, LFM2, HERMES = map(NAMED.get, ("qwen-coder", "glm", "gemma4", "lfm2", "hermes"))
MISTRAL = next(form for form in FORMATS if form.name == "mistral")
DEEPSEEK = NAMED["deepseek-v3.1"]
each_format = pytest.mark.parametrize("form", FORMATS, ids=[form.name for form in FORMATS])

STRING = {"type": "string"}
CREW = {"type": "array", "items": {"type": "object", "properties": {"who": STRING, "age": {"type": "integer"}}}}
PROPERTIES = {"pier": STRING, "note": STRING, "days": {"type": "integer"}, "crew": CREW}
TOOL = Tool("moor", "", {"type": "object", "properties": {**PROPERTIES, "flags": {"type": "array", "items": STRING}}})
NORTH = {"pier": "north"}
BOTH = {"pier": "north", "days": 2}
NOTED = {"pier": "north", "note": "calm"}


def new_parser(form, tool=TOOL):
    return Answer(partial(form.read, start=AnswerStart.FRESH), [tool], drops_space=False)


def parse(form, text, tool=TOOL):
    pieces = pieces_of(new_parser(form, tool), [text])
    assert pieces == pieces_of(new_parser(form, tool), text)
    return pieces


def calls_in(pieces):
    """The arguments of each call, or None if the answer would not end with `tool_calls`."""
    if ("incomplete", "") in pieces:
        return None
    return [json.loads(text) for kind, text in pieces if kind == "arguments"]


def qwen(body):
    return f"<tool_call>\n<function=moor>\n<parameter=pier>\n{body}"


def gemma(body):
    return "<|tool_call>call:moor" + body.replace("~", '<|"|>') + "<tool_call|>"


CLOSED = "\n</function>\n</tool_call>"
REPAIRED = [
    (QWEN, qwen(f"north{CLOSED}"), [NORTH]),
    (QWEN, qwen(f"north\n{CLOSED}"), [NORTH]),
    (QWEN, qwen(f"a\nb\n{CLOSED}"), [{"pier": "a\nb\n"}]),
    (QWEN, qwen("north\n</function>"), [NORTH]),
    (QWEN, qwen("north\n</tool_call>"), [NORTH]),
    (QWEN, qwen("north\n</parameter>\n</tool_call>"), [NORTH]),
    (QWEN, qwen("north\n</function>\n</parameter>\n</tool_call>"), [NORTH]),
    (QWEN, qwen(f"north\n</parameter>\n</parameter>{CLOSED}"), [NORTH]),
    (QWEN, qwen(f"north\n</parameter>\n</function>{CLOSED}\n</tool_call>"), [NORTH]),
    (QWEN, qwen(f"<parameter=pier>\nnorth\n</parameter>{CLOSED}"), [NORTH]),
    (QWEN, qwen(f"north\n<parameter=days>\n2\n</parameter>{CLOSED}"), [BOTH]),
    (QWEN, qwen(f"north\n<parameter=days>\n2{CLOSED}"), [BOTH]),
    (QWEN, qwen(f"north\n<parameter=days>\n2\n</parameter>\n</parameter>{CLOSED}"), [BOTH]),
    (QWEN, qwen(f"north\n</parameter>\n</function>\n<parameter=days>\n2\n</parameter>{CLOSED}"), [BOTH]),
    (QWEN, qwen(f"north{CLOSED}\n") + qwen(f"south\n</parameter>{CLOSED}"), [NORTH, {"pier": "south"}]),
    (GLM, "<tool_call>moor<arg_key>pier</arg_key><arg_value>north</tool_call>", [NORTH]),
    (GLM, "<tool_call>moor<arg_key>pier<arg_value>north</arg_value><arg_key>days</arg_key>2</tool_call>", [BOTH]),
    (GEMMA, gemma("{pier:~north}"), [NORTH]),
    (GEMMA, gemma("{pier:north~}"), [NORTH]),
    (GEMMA, gemma("{pier:north}"), [NORTH]),
    (GEMMA, gemma("{pier:~north~~}"), [NORTH]),
    (GEMMA, gemma("{pier:~~north~}"), [NORTH]),
    (GEMMA, gemma("{pier:~north}~"), [NORTH]),
    (GEMMA, gemma("{pier:~north~}~"), [NORTH]),
    (GEMMA, gemma("{pier:~north~,~}"), [NORTH]),
    (GEMMA, gemma("{pier:~north~"), [NORTH]),
    (GEMMA, gemma("{~pier:~north~}"), [NORTH]),
    (GEMMA, gemma("{pier~:~north~}"), [NORTH]),
    (GEMMA, gemma("{pier:~north,days:2}"), [BOTH]),
    (GEMMA, gemma("{pier:~north,~days:2}"), [BOTH]),
    (GEMMA, gemma("{pier:~north~days:2}"), [BOTH]),
    (GEMMA, gemma("{pier:~north~,days:2~}"), [BOTH]),
    (GEMMA, gemma("{pier:~north~,days:~2}"), [BOTH]),
    (GEMMA, gemma("{pier:~north,note:~calm~}"), [NOTED]),
    (GEMMA, gemma("{pier:12 Quay St, Brest~,days:2}"), [{"pier": "12 Quay St, Brest", "days": 2}]),
    (GEMMA, gemma("{flags:[a,b]}"), [{"flags": ["a", "b"]}]),
    (GEMMA, gemma("{other:north~}"), [{"other": "north"}]),
    (GEMMA, gemma("{pier:~north}") + gemma("{pier:~south~}"), [NORTH, {"pier": "south"}]),
    (LFM2, "<|tool_call_start|>[moor(pier='north, note='calm')]<|tool_call_end|>", [NOTED]),
    (LFM2, "<|tool_call_start|>[moor(pier='north, days=2)]<|tool_call_end|>", [BOTH]),
    (MISTRAL, '[TOOL_CALLS]moor{"pier": "north"}', [NORTH]),
    (HERMES, '<tool_call>{"name": "moor", "arguments": {"pier": "north"}}}</tool_call></tool_call>', [NORTH]),
]


@pytest.mark.parametrize(("form", "text", "meant"), REPAIRED, ids=range(len(REPAIRED)))
def test_a_damaged_call_gives_the_values_that_the_model_meant(form, text, meant):
    pieces = parse(form, text)
    assert calls_in(pieces) == meant
    assert [kind for kind, _ in pieces] == ["call", "arguments"] * len(meant)


def test_text_after_an_unclosed_value_is_content_unless_the_answer_was_cut():
    text = qwen(f"north{CLOSED}\nDone.")
    assert parse(QWEN, text)[1:] == [("arguments", json.dumps(NORTH)), ("content", "Done.")]
    for form, answer in ((QWEN, text), (GEMMA, gemma("{pier:~north}") + "Done.")):
        parser = new_parser(form)
        assert (parser.feed(answer) + parser.finish(cut=True))[-1].kind == "incomplete"


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN, qwen(f"nor</parameter>th{CLOSED}")),
        (QWEN, qwen(f"north\n</parameter>\n2\n</parameter>{CLOSED}")),
        (HERMES, '<tool_call>{"name": "moor", "arguments": {"pier": "north"}, "days": 2}}</tool_call>'),
        (GEMMA, gemma("{pier:~north~},days:2}")),
    ],
)
def test_a_call_whose_values_are_in_doubt_is_incomplete(form, text):
    assert calls_in(parse(form, text, Tool("moor", "", {**TOOL.parameters, "required": ["pier", "days"]}))) is None


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (MISTRAL, '[TOOL_CALLS]moor{"[ARGS]pier": "north"}'),
        (MISTRAL, '[TOOL_CALLS]moor[CALL_ID]a1{"pier": "[ARGS]north"}'),
        (DEEPSEEK, DEEPSEEK.write([("moor", NORTH)]).replace('"}' + DEEPSEEK.call.tail, DEEPSEEK.call.tail + '"}')),
    ],
    ids=["key", "value", "tail"],
)
def test_a_call_whose_markup_has_moved_into_its_json_is_incomplete(form, text):
    assert calls_in(parse(form, text)) is None


@pytest.mark.parametrize("form", [form for form in FORMATS if form.name in ("qwen-coder", "deepseek-dsml")])
def test_a_repeated_parameter_that_swallows_the_next_call_is_incomplete(form):
    opener = form.call.arguments.opener % "pier"
    before, _, after = form.write([("moor", BOTH), ("moor", NORTH)]).rpartition(opener)
    assert calls_in(parse(form, before.replace(form.call.tail, opener + form.call.tail) + after)) is None


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        ("north\n</parameter>\n<parameter=days>\n2", '{"pier": "north", "days": '),
        ("north", r'{"pier": "north\n</parameter>\n<oops>"'),
    ],
)
def test_a_repair_that_leaves_a_tag_in_a_value_does_not_close_the_arguments(body, sent):
    pieces = parse(QWEN, qwen(f"{body}\n</parameter>\n<oops>\n</tool_call>"))
    assert pieces[1:3] == [("arguments", sent), ("incomplete", "")]


@each_format
@pytest.mark.parametrize(
    "text",
    [
        "Close it with </parameter>",
        "a\n</parameter>\nb",
        "<parameter=other>\n1\n</parameter>",
        "Write <parameter=note> first.",
        "a\n<parameter=days>\nb",
        "a\n<parameter=note>\nb\n</parameter>\nc",
        "<parameter name='a'>\n1\n</parameter>",
        "a\n</function>",
        "a\n</function>\n</tool_call>\nb",
        "a</arg_value>b<arg_key>days</arg_key><arg_value>c</tool_call>",
        'a <|"|> b',
        "f({a:1,note:2})}<tool_call|>",
        "g(a, note='b', days=2)]<|tool_call_end|>",
        "a,note:",
    ],
)
def test_markup_in_the_strings_of_an_undamaged_call_is_text(form, text):
    values = {"pier": text, "days": 2, "flags": [text, text]}
    assert calls_in(parse(form, form.write([("moor", values)] * 2))) == [values] * 2


@each_format
def test_a_string_that_mentions_markup_still_streams(form):
    text = form.write([("moor", {"pier": "<b>f(a, b=1)</b>, </function> or </parameter> in a long line"})])
    pieces = new_parser(form).feed(text[: text.rindex("line")])
    assert "".join(piece.text for piece in pieces).endswith("in a long ")


WORDS = st.sampled_from(["north", "", "12", "Brest, France", "a\n  b", "x = {1: [2]}", "é < 🦜"])
ARGUMENTS = st.fixed_dictionaries(
    {"pier": WORDS},
    optional={
        "days": st.integers(0, 99),
        "note": WORDS,
        "flags": st.lists(WORDS, max_size=2),
        "crew": st.lists(st.fixed_dictionaries({"who": WORDS}, optional={"age": st.just(7)}), max_size=2),
    },
)
TAG = r"<[^<>\n]*[^<>\s]>|\[[A-Z_]{4,}\]"
DELIMITER = rf"""{TAG}|```|[{{}}()\[\],:="']"""


def damaged(data, text):
    """The text with one tag or delimiter missing, doubled or moved, or with a stray copy of one."""
    parts = [part for part in re.split(f"({DELIMITER})", text) if part]
    pattern = data.draw(st.sampled_from([TAG, DELIMITER])) if re.search(TAG, text) else DELIMITER
    at = data.draw(st.sampled_from([at for at, part in enumerate(parts) if re.fullmatch(pattern, part)]))
    damage = data.draw(st.sampled_from(["missing", "doubled", "moved", "stray"]))
    part = parts.pop(at) if damage in ("missing", "moved") else parts[at]
    if damage != "missing":
        parts.insert(at if damage == "doubled" else max(at + data.draw(st.integers(-4, 4)), 0), part)
    return "".join(parts)


def split(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def strings_in(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def bare(text):
    return re.sub(r"""\s|\\n|\\|["']""", "", text)


@each_format
@settings(max_examples=100)
@given(data=st.data(), calls=st.lists(ARGUMENTS, min_size=1, max_size=2))
def test_a_damaged_call_that_completes_has_json_arguments_without_markup(form, data, calls):
    text = damaged(data, form.write([("moor", values) for values in calls]))
    pieces = parse(form, text)
    assert pieces == pieces_of(new_parser(form), split(data, text))
    for values in calls_in(pieces) or ():
        assert isinstance(values, dict)
        if any(re.search(TAG, string) for string in strings_in(values)):
            # The damage has made a faultless call, with a tag in a string. No parser could tell.
            whole = form.call.write("moor", values)
            assert bare(whole).rstrip("}") in bare(text)


@pytest.mark.parametrize("form", [form for form in FORMATS if form.name in ("qwen-coder", "glm", "deepseek-dsml")])
@settings(max_examples=40)
@given(data=st.data(), calls=st.lists(ARGUMENTS, min_size=1, max_size=2), times=st.sampled_from([0, 2]))
def test_any_one_closing_tag_may_be_missing_or_doubled(form, data, calls, times):
    text = form.write([("moor", values) for values in calls])
    # Without its last tag, a call of GLM's can't be told from one that was cut.
    tags = [tag for tag in re.finditer("</[^<>]*>", text) if times or form.end or tag.end() < len(text)]
    tag = data.draw(st.sampled_from(tags))
    before = text[: tag.start()]
    after = text[tag.end() :]
    after = after.removeprefix("\n") if before.endswith("\n") and not times else after
    assert calls_in(parse(form, before + tag[0] * times + after)) == calls


@settings(max_examples=150)
@given(data=st.data(), calls=st.lists(ARGUMENTS, min_size=1, max_size=2), times=st.sampled_from([0, 2]))
def test_any_one_of_gemmas_quotes_may_be_missing_or_doubled(data, calls, times):
    text = GEMMA.write([("moor", values) for values in calls])
    quote = data.draw(st.sampled_from(list(re.finditer(r'<\|"\|>', text))))
    assert calls_in(parse(GEMMA, text[: quote.start()] + quote[0] * times + text[quote.end() :])) == calls


def described_parser():
    fields = {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<invoke>", "close": "</invoke>", "content": "json", "repeats": True},
        "content": {"content": "text"},
    }
    return TemplateParser(ResponseParser({"start_anchor": "<start>", "fields": fields}, prefix=""), [TOOL])


@settings(max_examples=100)
@given(data=st.data(), calls=st.lists(ARGUMENTS, min_size=1, max_size=2), as_text=st.booleans())
def test_a_response_template_gives_only_json_arguments_however_the_text_is_cut(data, calls, as_text):
    written = [json.dumps({"name": "moor", "arguments": json.dumps(each) if as_text else each}) for each in calls]
    text = "<think>Hm.</think>So. " + damaged(data, "".join(f"<invoke>{call}</invoke>" for call in written))
    pieces = pieces_of(described_parser(), [text])
    assert pieces == pieces_of(described_parser(), split(data, text))
    assert pieces[0] == ("reasoning", "Hm.") and all(isinstance(values, dict) for values in calls_in(pieces))


def test_a_call_that_a_response_template_cannot_read_keeps_its_markup():
    text = '<invoke>{"name": "moor", "arguments": "{oops"}</invoke>'
    assert pieces_of(described_parser(), text) == [("content", text)]


@pytest.mark.parametrize(
    ("form", "start", "unit"),
    [
        (QWEN, "<think>", "<tool_call><function=moor><parameter=days>1"),
        (QWEN, "", "<tool_call><function=moor><parameter=days>1"),
        (QWEN, qwen(""), "</function></tool_call>a"),
        (QWEN, qwen(""), "\n<parameter=note>\na"),
        (HERMES, "", '<tool_call>{"id":\\"'),
        (GEMMA, "<|channel>thought", '<|tool_call>call:moor{pier:"a'),
        (GEMMA, '<|tool_call>call:moor{pier:<|"|>', "a,days:1,"),
        (GEMMA, "<|tool_call>call:moor{other:[", "a,"),
    ],
)
def test_the_work_of_parsing_is_linear_in_the_answer(form, start, unit):
    def characters_read(times):
        parser = new_parser(form)
        lengths = []
        take = parser.take
        parser.take = lambda length: lengths.append(length) or take(length)
        pieces_of(parser, [start, *[unit] * times])
        return sum(lengths)

    assert characters_read(800) <= 5 * characters_read(200)
