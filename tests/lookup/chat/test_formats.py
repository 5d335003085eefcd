"""Each format against its published templates."""

import json
import re

import pytest

from lookup.chat.constraints import Json
from lookup.chat.conversation import Chat
from lookup.chat.flatten import lark_as_regex
from lookup.chat.tools import Tool
from tests.support.asking import user
from tests.support.parsing import pieces_of
from tests.support.published import published

TEMPLATES = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_5_think": "qwen-coder",
    "qwen3_6": "qwen-coder",
    "qwen3_coder": "qwen-coder",
    "nemotron_3_nano": "qwen-coder",
    "muse_glimmer": "muse-glimmer",
    "granite4": "hermes",
    "lfm3": "qwen-coder",
    "nemotron_nano_2": "nemotron",
    "gemma4": "gemma4",
    "gemma4_v5": "gemma4",
    "gptoss": "harmony",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "lfm2_2_5_v4": "lfm2",
    "olmo3_instruct": "olmo3",
    "mistral_medium_3_5": "mistral",
    "llama3_1": "llama3",
    "deepseekv3": "deepseek-v3",
    "deepseekv3_v5": "deepseek-v3.1",
    "deepseekv4_1_flash": "deepseek-dsml",
}
each_template = pytest.mark.parametrize("name", TEMPLATES)

PROPERTIES = {
    "port": {"type": "string", "enum": ["Brest", "Oslo"]},
    "code": {"type": "string"},
    "digits": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 5},
    "days": {"type": "integer", "maximum": 9},
    "metric": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
    "unused": {"type": "number"},
    "marks": {"type": "array", "items": {"$ref": "#/$defs/mark"}, "maxItems": 2},
}
MARK = {"type": "object", "properties": {"at": {"type": "number"}, "by": {"type": "string"}}, "required": ["at"]}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["port", "days"], "$defs": {"mark": MARK}}
TOOLS = [Tool("tide", "A port's tides.", SCHEMA), Tool("clock", "The time.", {"type": "object", "properties": {}})]
VALUES = {
    "port": "Brest",
    "code": "    if a < b:\n        print('é', \"\\n\")\n",
    "digits": "007",
    "days": 3,
    "metric": True,
    "note": None,
    "marks": [{"at": 1.5, "by": "me"}, {"at": 2}],
}
ASKING = Chat(messages=user("When?"), tools=TOOLS, required=True)


def calling(*calls, as_text=False, **fields):
    def call(number, name, values):
        function = {"name": name, "arguments": json.dumps(values, ensure_ascii=False) if as_text else values}
        return {"id": f"abcdefgh{number}", "type": "function", "function": function}

    calls = [call(number, *each) for number, each in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def rendered(name, messages, tools=TOOLS, **options):
    tools = [tool.for_template() for tool in tools] or None
    return published(name).reference.apply_chat_template(messages, tools=tools, tokenize=False, **options)


def generated(name, *calls):
    """What the template itself writes for calls, as a model would go on from the prompt."""
    model = published(name)
    form = model.format.capabilities.form
    prompt = model.prompt(ASKING).rstrip()
    text = rendered(name, [*user("When?"), calling(*calls, as_text="deepseekv3" in name)]).partition("When?")[2]
    text = text[text.index(form.write(calls)[:8]) :]
    text = re.split(r"\n?<\|(?:im_end|eot_id|eot|tool_response|call)\|?>|<.end▁of", text)[0]
    return (f"Hm.{form.thinking.closer}" if prompt.endswith(form.thinking.opener) else "") + text


@each_template
def test_the_format_is_chosen_from_the_template(name):
    capabilities = published(name).format.capabilities
    assert (capabilities.form.name, capabilities.knows_form, capabilities.calls) == (TEMPLATES[name], True, True)


@each_template
def test_prompts_are_the_templates_own(name):
    model = published(name)
    as_text = "deepseekv3" in name
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "name": "tide", "content": "At noon."}
    key = "thinking" if name == "gptoss" or "lfm2" in name else "reasoning_content"
    tools = TOOLS if model.format.capabilities.tool_section else []
    assert as_text or tools

    def conversation(**fields):
        return [{"role": "system", "content": "Be brief."}, *user("When?"), calling(("tide", VALUES), **fields), result]

    for length in (2, 4):
        ours = model.format.render(Chat(messages=conversation(reasoning_content="Hm.")[:length], tools=tools))
        theirs = rendered(
            name, conversation(as_text=as_text, **{key: "Hm."})[:length], tools, add_generation_prompt=True
        )
        assert ours == model.tokenizer.encode_fragment(theirs)


@each_template
def test_calls_that_the_template_writes_parse_back_and_are_admitted(name):
    model = published(name)
    calls = [("tide", VALUES), ("clock", {})]
    calls = calls if model.format.capabilities.several_calls else calls[:1]
    text = generated(name, *calls)
    turn = model.format.prepare(ASKING)
    for parts in ([text], text):
        pieces = [piece for piece in pieces_of(turn.new_parser(), parts) if piece != ("reasoning", "Hm.")]
        assert [kind for kind, _ in pieces] == ["call", "arguments"] * len(calls)
        assert [(n, json.loads(a)) for (_, n), (_, a) in zip(pieces[::2], pieces[1::2], strict=True)] == calls
    assert model.admits(ASKING, text.replace('invoke name="clock">\n\n', 'invoke name="clock">\n'))


@each_template
def test_the_grammar_holds_a_call_to_its_schema(name):
    least = {"port": "Oslo", "days": 1}
    mark = {"at": 1}
    wrong = [{"port": "Rome"}, {"days": 10}, {"days": "x"}, {"other": 1}, {"marks": [{}]}, {"marks": [mark] * 3}]
    wrong = [{**least, **each} for each in wrong] + [{"port": "Oslo"}]
    wrong += [{"port": "Oslo", "digits": digits, "days": 1} for digits in ("1x", "123456")]
    assert published(name).admits(ASKING, generated(name, ("tide", least)))
    assert [values for values in wrong if published(name).admits(ASKING, generated(name, ("tide", values)))] == []


@each_template
def test_the_markup_of_a_call_is_forced_and_so_drafted(name):
    model = published(name)
    text = generated(name, ("clock", {}))
    matcher = model.matcher(Chat(messages=user("When?"), tools=TOOLS, required=True, parallel=False))
    for token in model.tokenizer.encode_fragment(text[: text.index("clock") + 1]):
        matcher.advance(token)
    matcher.update()
    assert model.tokenizer.decode(matcher.forced(16)).startswith("lock")


PATCH = """start: "*** Begin" LF line+ "*** End" LF?
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""


@each_template
def test_free_text_follows_its_grammar_and_text_may_come_instead(name):
    model = published(name)
    patch = '*** Begin\n+say("a\\n")\n-\tit\'s\n*** End\n'
    chat = Chat(messages=user("When?"), tools=[Tool.for_text("patch", "", lark_as_regex(PATCH, "patch"))])

    def written(text):
        call = generated(name, ("patch", {"input": text}))
        return re.sub("'.*'", lambda _: json.dumps(text), call) if "lfm2" in name else call  # as its grammar demands

    assert model.admits(chat, written(patch)) and not model.admits(chat, written(patch.replace("+", "?")))
    assert pieces_of(model.format.prepare(chat).new_parser(), written(patch))[-1] == ("arguments", patch)
    headers = {"gptoss": "<|channel|>final<|message|>", "muse_glimmer": " to=user<|message|>"}
    reasoning = "Hm.</think>" if written(patch).startswith("Hm.") else headers.get(name, "")
    assert model.admits(chat, f"{reasoning}No need.")


THOUGHTS = {
    "gptoss": "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>",
    "muse_glimmer": " to=self<|message|>Hmm.<|eom|><|start|>assistant to=user<|message|>",
    "gemma4": "<|channel>thought\nHmm.\n<channel|>",
    "mistral_medium_3_5": "[THINK]Hmm.[/THINK]",
    "glm4moe": "\n<think>Hmm.</think>\n",
    "lfm2_2_5_v4": "<think>Hmm.</think>",
    "lfm3": "Hmm.</think>",
    "nemotron_nano_2": "Hmm.\n</think>\n\n",
    "qwen3_5_think": "Hmm.\n</think>\n\n",
    "deepseek_r1_distill": "Hmm.\n</think>\n\n",
}


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_is_apart_from_content_and_may_come_before_json(name):
    model = published(name)
    chat = Chat(messages=user("Hi"), constraint=Json({"const": 7}, "response_format"))
    parser = model.format.prepare(Chat(messages=user("Hi"))).new_parser()
    assert pieces_of(parser, THOUGHTS[name] + "Hello.") == [("reasoning", "Hmm."), ("content", "Hello.")]
    assert model.admits(chat, THOUGHTS[name] + "7") and not model.admits(chat, THOUGHTS[name] + "Hello.")


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3_5_nothink", "low", {"enable_thinking": True}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("gemma4", "medium", {"enable_thinking": True}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("gptoss", "max", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("muse_glimmer", "none", {"reasoning_strength": "low"}),
        ("lfm3", "none", {"enable_thinking": False}),
        ("glm5_3", "none", {"reasoning_effort": "low"}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("nemotron_3_super", "low", {"low_effort": True}),
    ],
)
def test_an_effort_reaches_the_switch_that_the_template_has(name, effort, variables):
    expected = rendered(name, user("Hi"), [], add_generation_prompt=True, **variables)
    assert published(name).prompt(Chat(messages=user("Hi"), effort=effort)) == expected


@each_template
def test_markers_in_what_clients_send_stay_text(name):
    model = published(name)
    markers = {token: text for text, token in model.reference.get_added_vocab().items() if "image" not in text}

    def control_tokens(text):
        messages = [*user(text), calling(("f", {"a": text})), {"role": "tool", "content": text}]
        prompt = model.format.render(Chat(messages=messages, tools=[Tool("f", text, TOOLS[1].parameters)]))
        return [token for token in prompt if token in markers]

    assert control_tokens("a" + " ".join(markers.values()) + "a") == control_tokens("a")
