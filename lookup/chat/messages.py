"""Fits a conversation to what a chat template accepts. What it accepts already is left as it is."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from lookup.chat.habits import Habits, Message

RESULT_MARKERS = ("<tool_response>", "</tool_response>")
_FILLER = "..."  # a turn that a template insists on. Some refuse an empty one.

_OFFER = "You can call these functions:\n<tools>\n{}\n</tools>\n\n"
_LESSON = "When a function helps with the request, call it in exactly this form, and wait for its result:\n{}"


def fit(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], habits: Habits) -> list[Message]:
    """Messages and tools are in transformers' form, with an assistant's reasoning as `reasoning_content`."""
    fitted = _with_results_first(messages)
    if tools and not (habits.tool_section and habits.knows_form):
        fitted = _with_lesson(fitted, tools, habits)
    fitted = list(_fit_calls(fitted, habits))
    for step in (_fit_results, _fit_systems, _fit_order):
        fitted = step(fitted, habits)
    return habits.in_parts([_fit_fields(message, habits) for message in fitted])


def written_calls(calls: Sequence[Message], habits: Habits) -> str:
    functions = (call["function"] for call in calls)
    return habits.form.write([(function["name"], _as_object(function["arguments"])) for function in functions])


def _as_object(arguments: Any) -> Mapping[str, Any]:
    """The arguments of a call that broke off are no JSON object."""
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}


def _joined(first: Message, second: Message, gap: str = "\n\n") -> Message:
    both: Message = {
        key: gap.join(message[key] for message in (first, second) if message.get(key))
        for key in ("content", "reasoning_content")
        if key in first or key in second
    }
    return {**first, **second, **both}


def _with_results_first(messages: Sequence[Message]) -> list[Message]:
    """Templates look for results right after their calls. What a client put between them comes after."""
    ordered: list[Message] = []
    place = None  # for the next result
    for message in messages:
        if message["role"] == "tool" and place is not None:
            ordered.insert(place, message)
            place += 1
        else:
            ordered.append(message)
        if message["role"] == "assistant":
            place = len(ordered) if message.get("tool_calls") else None
    return ordered


def _with_lesson(messages: list[Message], tools: Sequence[Mapping[str, Any]], habits: Habits) -> list[Message]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = habits.form.write([("function_name", {"argument_name": "value"})])
    lesson = {
        "role": "system",
        "content": ("" if habits.tool_section else _OFFER.format(listed)) + _LESSON.format(example),
    }
    first, *rest = messages
    return [_joined(first, lesson), *rest] if first["role"] == "system" else [lesson, *messages]


def _fit_calls(messages: list[Message], habits: Habits) -> Iterator[Message]:
    done = 0
    while done < len(messages):
        message, done = messages[done], done + 1
        calls = [_fit_arguments(call, habits) for call in message.get("tool_calls") or ()]
        if not calls:
            yield message
            continue
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if not habits.calls:
            yield _joined(_with_thought(rest, habits), {"content": written_calls(calls, habits)}, "\n")
            continue
        if rest["content"] and not habits.content_with_calls:
            yield {"role": "assistant", "content": rest["content"]}
            rest["content"] = ""
        if rest.get("reasoning_content") and not habits.reasoning_with_content:
            thought = _joined({"content": rest["reasoning_content"]}, rest)["content"]
            rest |= {"content": "", "reasoning_content": thought}
        if habits.several_calls:
            yield {**rest, "tool_calls": calls}
            continue
        # One call to a message, each followed by its result.
        results = list(
            takewhile(lambda each: each["role"] == "tool", map(messages.__getitem__, range(done, len(messages))))
        )
        done += len(results)
        order = {call["id"]: number for number, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for number, call in enumerate(calls):
            yield {**(rest if number == 0 else {"role": "assistant", "content": ""}), "tool_calls": [call]}
            yield from results[number : number + 1 if number + 1 < len(calls) else None]


def _with_thought(message: Message, habits: Habits) -> Message:
    """For a call that is written out. A model that reads its result needs to see why it called."""
    if habits.reasoning or not (habits.thinks and message.get("reasoning_content")):
        return message
    thought = "\n".join((habits.form.thinking.opener, message["reasoning_content"], habits.form.thinking.closer))
    return _joined({"content": thought}, message, "\n")


def _fit_arguments(call: Message, habits: Habits) -> Message:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str) and habits.calls and habits.broken_arguments:
        return call
    return {**call, "function": {**call["function"], "arguments": _as_object(arguments)}}


def _fit_results(messages: list[Message], habits: Habits) -> list[Message]:
    fitted: list[Message] = []
    calls: list[Message] = []
    count, in_results = 0, False
    for message in messages:
        if message["role"] != "tool":
            calls, count, in_results = message.get("tool_calls") or [], 0, False
            by_id = {call["id"]: call for call in calls}
        elif habits.results and calls:  # Where a client leaves out the id, the order tells.
            call, count = by_id.get(message.get("tool_call_id") or None, calls[min(count, len(calls) - 1)]), count + 1
            name = {} if habits.nameless_results else {"name": call["function"]["name"]}
            message = {**name, **message, "tool_call_id": call["id"]}
        elif not (habits.results and habits.results_without_calls):
            message = {"role": "user", "content": "\n".join((RESULT_MARKERS[0], message["content"], RESULT_MARKERS[1]))}
            message, in_results = _joined(fitted.pop(), message, "\n") if in_results else message, True
        fitted.append(message)
    return fitted


def _fit_systems(messages: list[Message], habits: Habits) -> list[Message]:
    """A later system message stays in its place, as the user's if need be, so that the prompt before it is cached."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = [
        {**message, "role": "user"} if message["role"] == "system" and not habits.later_systems else message
        for message in messages[len(leading) :]
    ]
    if not leading or (habits.system and (habits.several_systems or len(leading) == 1)):
        return leading + rest
    system = {"role": "system", "content": "\n\n".join(message["content"] for message in leading)}
    if habits.system:
        return [system, *rest]
    if rest and rest[0]["role"] == "user":
        return [_joined(system, rest[0]), *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def _fit_order(messages: list[Message], habits: Habits) -> list[Message]:
    fitted: list[Message] = []
    opened = habits.any_start
    for message in messages:
        role, before = message["role"], fitted[-1] if fitted else {"role": None}
        if not opened and role in ("assistant", "tool"):
            fitted.append({"role": "user", "content": _FILLER})
        elif role == "user" and before["role"] == "tool" and not habits.user_after_results:
            fitted.append({"role": "assistant", "content": _FILLER})
        elif role == before["role"] and role in ("user", "assistant") and not habits.repeated_roles:
            calls = before.get("tool_calls") or (message.get("tool_calls") and not habits.content_with_calls)
            message = message if calls else _joined(fitted.pop(), message)
        opened = opened or role != "system"
        fitted.append(message)
    return fitted if opened else [*fitted, {"role": "user", "content": _FILLER}]


def _fit_fields(message: Message, habits: Habits) -> Message:
    def short(item: Message, key: str) -> Message:
        """Mistral's templates insist on ids of nine letters and digits."""
        if habits.long_ids or re.fullmatch("[A-Za-z0-9]{9}", item.get(key, "")):
            return item
        return {**item, key: hashlib.sha256(item.get(key, "").encode()).hexdigest()[:9]}

    message = short(message, "tool_call_id") if message["role"] == "tool" else message
    if calls := message.get("tool_calls"):
        calls = [short(habits.call(call), "id") for call in calls]
        message = {**message, "content": message["content"] or habits.no_content, "tool_calls": calls}
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return habits.with_reasoning(rest, message["reasoning_content"]) if message.get("reasoning_content") else rest
