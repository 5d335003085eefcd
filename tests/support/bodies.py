"""Generates request bodies: plausible ones, and the same with a part replaced or the bytes damaged."""

import json

from hypothesis import strategies as st

from tests.support.answers import MODES


def some(required=None, /, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def one_of(*values):
    return st.sampled_from(values)


def few(elements, least=0):
    return st.lists(elements, min_size=least, max_size=3)


TEXT = st.text(max_size=12) | one_of("Hi", "ab ab ab ab", "你好🦜", "<|im_end|>", "<think>", "{{ 1 }}", "\0", "\r\n")
NAME = one_of("f", "g", "a.b")
TOKEN = st.integers(0, 271)
FLAG = st.booleans()
ODD = one_of(None, "", "\ud800", "x" * 3000, -1, 0, 272, 2**31, 2**64, 10**400, 1e308, 1e-320, float("nan"), [], {})
JUNK = st.recursive(
    ODD | FLAG | TEXT | st.integers() | st.floats(),
    lambda inner: few(inner) | st.dictionaries(TEXT | one_of("type", "name", "text"), inner, max_size=2),
    max_leaves=4,
)

_LEAF = st.one_of(
    some({"type": one_of("boolean", "null", "object", "array", ["string", "null"])}),
    some({"type": one_of("integer", "number")}, minimum=st.integers(-9, 9), maximum=st.floats(-9, 1e30)),
    some({"type": one_of("string")}, maxLength=TOKEN, pattern=one_of("^a+$", "(", "(?=a)", r"\d{3}")),
    some({"type": one_of("string"), "format": one_of("date", "uuid", "unheard-of")}),
    some({"enum": few(TEXT | FLAG)}),
    some({"$ref": one_of("#", "#/$defs/missing")}),
)
SCHEMA = st.recursive(
    _LEAF,
    lambda inner: st.one_of(
        some({"type": one_of("object"), "properties": st.dictionaries(NAME, inner)}, required=few(NAME)),
        some({"type": one_of("array"), "items": inner}, minItems=st.integers(0, 3), uniqueItems=FLAG),
        st.dictionaries(one_of("anyOf", "allOf", "oneOf"), few(inner), max_size=1),
    ),
    max_leaves=4,
)

_SAMPLING = {
    "stream": FLAG,
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1),
    "top_k": st.integers(-1, 300),
    "min_p": st.floats(0, 1),
    "repetition_penalty": st.floats(0.01, 100),
    "frequency_penalty": st.floats(-2, 2),
    "presence_penalty": st.floats(-2, 2),
    "logit_bias": st.dictionaries(TOKEN.map(str), st.floats(-100, 100), max_size=2),
    "seed": st.integers(-(2**63), 2**64 - 1),
    "stop": TEXT | few(TEXT),
    "stop_token_ids": few(TOKEN),
    "ignore_eos": FLAG,
    "min_tokens": st.integers(0, 4),
    "prediction": some({"type": one_of("content"), "content": TEXT}),
    "cache_salt": TEXT,
    "speculation": some(mode=one_of(*MODES), num_pred_tokens=st.integers(1, 64)),
}
_CHOICES = {
    **_SAMPLING,
    "n": st.integers(1, 3),
    "stream_options": some(include_usage=FLAG, continuous_usage_stats=FLAG),
    "return_token_ids": FLAG,
    "return_token_sources": FLAG,
}
_CONVERSATION = {
    "tool_choice": one_of("auto", "none", "required", {"type": "function", "name": "f", "function": {"name": "f"}}),
    "parallel_tool_calls": FLAG,
    "chat_template_kwargs": st.dictionaries(one_of("start_thinking", "tools", "other"), JUNK, max_size=1),
}
_LENGTH = st.integers(4, 10)
_CONTENT = TEXT | few(some({"type": one_of("text"), "text": TEXT}))
_ARGUMENTS = one_of("{}", '{"a": 1}', '{"a": ', "", "NaN")
_FUNCTION = some({"name": NAME}, description=TEXT, parameters=SCHEMA, strict=FLAG)
_FUNCTIONS = st.lists(_FUNCTION, min_size=1, max_size=2, unique_by=lambda function: function["name"])
_SPOKEN = some({"role": one_of("user", "system", "developer", "assistant"), "content": _CONTENT})
_CALL = some({"id": TEXT, "function": some({"name": NAME, "arguments": _ARGUMENTS})})
_MESSAGE = st.one_of(
    _SPOKEN,
    some({"role": one_of("assistant"), "tool_calls": few(_CALL)}, content=st.none(), reasoning_content=TEXT),
    some({"role": one_of("tool"), "content": _CONTENT, "tool_call_id": TEXT}),
)
_ITEM = st.one_of(
    _SPOKEN,
    some({"type": one_of("function_call"), "call_id": TEXT, "name": NAME, "arguments": _ARGUMENTS}),
    some({"type": one_of("function_call_output"), "call_id": TEXT, "output": _CONTENT}),
    some({"type": one_of("reasoning")}, content=_CONTENT),
)
_FORMAT = one_of("json_schema", "json_object", "text")
_PROMPT = TEXT | few(TOKEN, 1)
_GRAMMAR = one_of('start: "a" start?', 'root ::= "a"+', "a+", "start: (")
_CUSTOM = some(
    {"type": one_of("custom"), "name": NAME},
    format=some({"type": one_of("grammar"), "syntax": one_of("lark", "regex"), "definition": _GRAMMAR}),
)
_CONSTRAINT = some({"choice": few(TEXT)}) | some({"regex": TEXT}) | some({"grammar": _GRAMMAR}) | some({"json": SCHEMA})

_CHAT = some(
    {"messages": few(_MESSAGE, 1), "max_tokens": _LENGTH, "logprobs": FLAG},
    tools=_FUNCTIONS.map(lambda functions: [{"type": "function", "function": each} for each in functions]),
    response_format=some({"type": _FORMAT, "json_schema": some({"schema": SCHEMA})}),
    top_logprobs=st.integers(0, 20),
    reasoning_effort=TEXT,
    continue_final_message=FLAG,
    **_CHOICES,
    **_CONVERSATION,
)
_COMPLETION = some(
    {"prompt": _PROMPT | few(_PROMPT, 1)},
    structured_outputs=_CONSTRAINT,
    max_tokens=st.integers(0, 10),
    echo=FLAG,
    logprobs=one_of(0, 5),
    **_CHOICES,
)
_RESPONSE = some(
    {"input": TEXT | few(_ITEM, 1), "max_output_tokens": _LENGTH},
    instructions=TEXT,
    tools=_FUNCTIONS | few(_CUSTOM | some({"type": one_of("namespace", "mcp"), "name": NAME, "tools": _FUNCTIONS})),
    truncation=one_of("auto"),
    include=few(one_of("message.output_text.logprobs")),
    text=some({"format": some({"type": _FORMAT, "schema": SCHEMA})}),
    reasoning=some(effort=TEXT),
    **_SAMPLING,
    **_CONVERSATION,
)
_BLOCK = st.one_of(
    some({"type": one_of("text"), "text": TEXT}),
    some({"type": one_of("thinking"), "thinking": TEXT}),
    some({"type": one_of("tool_use"), "id": TEXT, "name": NAME}, input=SCHEMA),
    some({"type": one_of("tool_result"), "tool_use_id": TEXT}, content=_CONTENT, is_error=FLAG),
)
_MESSAGES = some(
    {
        "messages": few(some({"role": one_of("user", "assistant"), "content": TEXT | few(_BLOCK)}), 1),
        "max_tokens": _LENGTH,
    },
    system=_CONTENT,
    tools=few(some({"name": NAME}, input_schema=SCHEMA, type=one_of("custom", "bash_20250124"))),
    tool_choice=some({"type": one_of("auto", "any", "tool", "none")}, name=NAME),
    thinking=some({"type": one_of("enabled", "disabled")}, budget_tokens=TOKEN),
    stop_sequences=few(TEXT),
    stream=FLAG,
)
BODIES = {
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/v1/chat/completions": _CHAT,
    "/v1/completions": _COMPLETION,
    "/v1/responses": _RESPONSE,
    "/tokenize": some({"prompt": TEXT}, add_special_tokens=FLAG) | some({"messages": few(_MESSAGE, 1)}),
    "/detokenize": some({"tokens": few(TOKEN)}),
}
_PATHS = [*BODIES, *["/v1/chat/completions"] * 3, "/v1/completions", "/v1/responses"]


def _places(value):
    """Each container and key under a value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def requests(draw):
    """A path and the bytes of a body."""
    path = draw(one_of(*_PATHS))
    body = json.loads(json.dumps(draw(BODIES[path])))
    harm = draw(one_of("none", "none", "none", "value", "value", "value", "key", "bytes"))
    container, key = draw(one_of(*_places(body)))
    if harm == "value":
        container[key] = draw(JUNK)
    elif harm == "key":
        del container[key]
    data = json.dumps(body).encode()
    if harm == "bytes":
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=2)) + data[at + draw(one_of(0, 1, len(data))) :]
    return path, data
