"""Fits a conversation to what a chat template accepts. What it accepts already is left as it is."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from lookup.chat.capabilities import Message, TemplateCapabilities
from lookup.chat.documents import Document, documents_as_text
from lookup.chat.results import as_user_message, with_results_in_place
from lookup.chat.texts import FILLER, joined, with_name_in_text
from lookup.text.pacing import pace

_TOOL_LIST = "You can call these functions:\n<tools>\n{}\n</tools>\n\n"
_CALL_INSTRUCTIONS = (
    "When a function helps with the request, call it in exactly this form, and wait for its result:\n{}"
)


def fit(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    documents: Sequence[Document],
    capabilities: TemplateCapabilities,
) -> list[Message]:
    """Messages and tools are in transformers' form, with an assistant's reasoning as `reasoning_content`."""
    if tools and capabilities.tool_section:
        capabilities = replace(capabilities, any_start=capabilities.any_start_with_tools)
    fitted = with_results_in_place(_fit_names(messages, capabilities))
    if documents and not capabilities.document_fields:
        fitted = _with_instructions(fitted, documents_as_text(documents))
    if tools and not (capabilities.tool_section and capabilities.knows_form):
        fitted = _with_instructions(fitted, _tool_instructions(tools, capabilities))
    fitted = list(_fit_calls(fitted, capabilities))
    for step in (_fit_systems, _fit_start, _fit_results, _fit_order, _fit_lone_answer, _fit_empty):
        fitted = step(fitted, capabilities)
    return capabilities.in_parts([_fit_fields(message, capabilities) for message in fitted])


def written_calls(calls: Sequence[Message], capabilities: TemplateCapabilities) -> str:
    functions = (call["function"] for call in calls)
    return capabilities.form.write([(function["name"], _as_object(function["arguments"])) for function in functions])


def _as_object(arguments: Any) -> Mapping[str, Any]:
    """The arguments of a call that broke off are no JSON object."""
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}


def _fit_names(messages: Sequence[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """A lone assistant's name is left out. It tells no speakers apart, and the model would imitate it."""
    assistants = {message["name"] for message in messages if message["role"] == "assistant" and message.get("name")}
    unchanged = {"tool", *capabilities.named_roles, *(["assistant"] if len(assistants) < 2 else [])}
    return [message if message["role"] in unchanged else with_name_in_text(message) for message in messages]


def _tool_instructions(tools: Sequence[Mapping[str, Any]], capabilities: TemplateCapabilities) -> str:
    listed = []
    for tool in tools:
        pace()
        listed.append(json.dumps(tool["function"], ensure_ascii=False))
    example = capabilities.form.write([("function_name", {"argument_name": "value"})])
    return ("" if capabilities.tool_section else _TOOL_LIST.format("\n".join(listed))) + _CALL_INSTRUCTIONS.format(
        example
    )


def _with_instructions(messages: list[Message], text: str) -> list[Message]:
    instructions = {"role": "system", "content": text}
    first, *rest = messages
    return [joined([first, instructions]), *rest] if first["role"] == "system" else [instructions, *messages]


def _fit_calls(messages: list[Message], capabilities: TemplateCapabilities) -> Iterator[Message]:
    answers = (at for at, each in enumerate(messages) if each["role"] == "assistant" and not each.get("tool_calls"))
    last_answer = max(answers, default=0)
    done = 0
    while done < len(messages):
        message = messages[done]
        done = done + 1
        calls = [_fit_arguments(call, capabilities) for call in message.get("tool_calls") or ()]
        if not calls:
            yield message
            continue
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if not capabilities.calls:
            yield joined([_with_thought(rest, capabilities), {"content": written_calls(calls, capabilities)}], "\n")
            continue
        keeps_content = capabilities.content_with_calls and (
            capabilities.content_with_earlier_calls or done > last_answer
        )
        if rest["content"] and not keeps_content:
            yield {"role": "assistant", "content": rest["content"]}
            rest["content"] = ""
        if rest.get("reasoning_content") and not capabilities.reasoning_with_content:
            thought = joined([{"content": rest["reasoning_content"]}, rest])["content"]
            rest |= {"content": "", "reasoning_content": thought}
        if capabilities.several_calls:
            yield {**rest, "tool_calls": calls}
            continue
        # One call to a message, each followed by its result.
        for number, call in enumerate(calls):
            yield {**(rest if number == 0 else {"role": "assistant", "content": ""}), "tool_calls": [call]}
            if done < len(messages) and messages[done]["role"] == "tool":
                yield messages[done]
                done += 1


def _with_thought(message: Message, capabilities: TemplateCapabilities) -> Message:
    """For a call that is written out. A model that reads its result needs to see why it called."""
    if capabilities.reasoning or not (capabilities.thinks and message.get("reasoning_content")):
        return message
    thought = "\n".join(
        (capabilities.form.thinking.opener, message["reasoning_content"], capabilities.form.thinking.closer)
    )
    return joined([{"content": thought}, message], "\n")


def _fit_arguments(call: Message, capabilities: TemplateCapabilities) -> Message:
    pace()
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str) and capabilities.calls and capabilities.broken_arguments:
        return call
    return {**call, "function": {**call["function"], "arguments": _as_object(arguments)}}


def _fit_results(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    fitted: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        before = fitted[-1] if fitted else {"role": None}
        calls = before.get("tool_calls")
        if not are_results:
            fitted += run
        elif capabilities.results and calls:
            for call, result in zip(calls, run, strict=True):
                fitted.append(result if capabilities.nameless_results else {"name": call["function"]["name"], **result})
        elif capabilities.results and before["role"] in capabilities.results_after:
            fitted += run
        else:
            fitted.append(joined([as_user_message(result) for result in run], "\n"))
    return fitted


def _fit_systems(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """A later system message stays in its place, as the user's if need be, so that the prompt before it is cached."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = [
        {**message, "role": "user"} if message["role"] == "system" and not capabilities.later_systems else message
        for message in messages[len(leading) :]
    ]
    if not leading or (capabilities.system and (capabilities.several_systems or len(leading) == 1)):
        return leading + rest
    system = {"role": "system", "content": "\n\n".join(message["content"] for message in leading)}
    if capabilities.system:
        return [system, *rest]
    if rest and rest[0]["role"] == "user":
        return [joined([system, rest[0]]), *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def _fit_start(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if capabilities.any_start or (rest and rest[0]["role"] == "user"):
        return messages
    return [*leading, {"role": "user", "content": FILLER}, *rest]


def _fit_order(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    turns: list[list[Message]] = []  # The messages of each are joined.
    for message in messages:
        role = message["role"]
        before = turns[-1][-1] if turns else {"role": None}
        if role == "user" and before["role"] == "tool" and not capabilities.user_after_results:
            turns.append([{"role": "assistant", "content": FILLER}])
        repeats = role == before["role"] and role in ("user", "assistant") and not capabilities.repeated_roles
        calls = before.get("tool_calls") or (message.get("tool_calls") and not capabilities.content_with_calls)
        if repeats and not calls:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [joined(turn) if turn[1:] else turn[0] for turn in turns]


def _fit_lone_answer(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Some templates let the assistant open a conversation only if another message follows."""
    if capabilities.lone_answer or len(messages) != 1 or messages[0]["role"] != "assistant":
        return messages
    return [{"role": "user", "content": FILLER}, *messages]


def _fit_empty(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """A last answer stays empty, since it may be there to be continued."""

    def is_refused(message: Message) -> bool:
        if message["role"] not in capabilities.needs_text or message["content"] or message.get("tool_calls"):
            return False
        thought = capabilities.reasoning and message.get("reasoning_content")
        return message["role"] != "assistant" or not (thought or message is messages[-1])

    return [{**message, "content": FILLER} if is_refused(message) else message for message in messages]


def _fit_fields(message: Message, capabilities: TemplateCapabilities) -> Message:
    def short(item: Message, key: str) -> Message:
        """Mistral's templates insist on ids of nine letters and digits."""
        pace()
        if capabilities.long_ids or re.fullmatch("[A-Za-z0-9]{9}", item.get(key, "")):
            return item
        return {**item, key: hashlib.sha256(item.get(key, "").encode()).hexdigest()[:9]}

    pace()
    message = short(message, "tool_call_id") if message["role"] == "tool" else message
    if calls := message.get("tool_calls"):
        calls = [short(capabilities.call(call), "id") for call in calls]
        message = {**message, "content": message["content"] or capabilities.no_content, "tool_calls": calls}
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return capabilities.with_reasoning(rest, message["reasoning_content"]) if message.get("reasoning_content") else rest
