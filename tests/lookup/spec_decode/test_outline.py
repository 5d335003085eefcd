"""Drafts for the markup, the name and the keys of a tool call."""

import pytest

from lookup import RequestError, SamplingParams
from lookup.chat.formats import FORMATS
from lookup.chat.outline import call_outline
from lookup.chat.tools import Tool
from lookup.limits import MAX_OUTLINE_LENGTH
from lookup.offline.replay import Auto, Recording, modelled_costs, replay
from lookup.offline.tokenizer import open_tokenizer
from lookup.progress import silent
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.ngram.texts.outline import index_outline
from tests.support.answers import answer
from tests.support.models import SMOL


def tool(name, **types):
    return Tool(name, "", {"properties": {key: {"type": kind} for key, kind in types.items()}})


TOOLS = [
    tool("run_command", command="string"),
    tool("read_file", path="string", first_line="integer", encoding="string"),
    tool("list_folder", path="string"),
]


@pytest.fixture(scope="module")
def tokenizer():
    return open_tokenizer(SMOL, silent)[0]


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_a_first_call_takes_less_than_half_the_steps_in_every_format(tokenizer, form):
    def steps(outline):
        costs = modelled_costs("gpu")
        rule = Auto(default_speculator(tokenizer.size, None, None, tokenizer), costs)
        return replay(rule, [Recording("all", prompt, call, outline)], costs)["all"].steps

    prompt = tokenizer.encode_fragment("Show me the notes from line 7.")
    call = tokenizer.encode_fragment(form.write([("read_file", {"path": "notes", "first_line": 7, "encoding": "utf"})]))
    assert steps(index_outline(call_outline(TOOLS, form), tokenizer)) < steps(None) / 2


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_any_tools_have_an_outline_within_the_limit(form):
    odd = [{}, {"properties": 7}, {"properties": {"%s": True, "b": {"type": ["string", "null"]}, "c": {"$ref": "#"}}}]
    for parameters in odd:
        assert "odd" in call_outline([Tool("odd", "", parameters)], form)
    assert len(call_outline(TOOLS * 1000, form)) == MAX_OUTLINE_LENGTH
    assert call_outline([], form) is None


def test_an_outline_saves_the_engine_steps_and_never_changes_the_answer(start_engine):
    def ask(mode, outline):
        fields = {"logit_bias": letters, "temperature": 2, "seed": 1, "max_tokens": 60, "cache_prompt": False}
        return answer(engine, [20, 30, 40], mode, outline=outline, **fields)

    engine = start_engine(use_history=False)
    letters = dict.fromkeys(engine.encode("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"), 100)
    plain = ask("off", None)
    right = ask("auto", plain.text[:30] + "0" + plain.text[33:])
    assert right.ids == plain.ids and right.summary.decode_steps < 20
    for wrong in ("0", "wrong 0 " * 9, "\ud800<|im_end|>"):
        assert ask("auto", wrong).ids == plain.ids


def test_an_outline_past_the_limit_is_refused():
    with pytest.raises(RequestError, match=f"outline may have at most {MAX_OUTLINE_LENGTH}"):
        SamplingParams(outline="x" * (MAX_OUTLINE_LENGTH + 1))
