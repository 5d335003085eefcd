"""Runs a chat template so that a server can pause or stop it. Some take quadratic time in the messages."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

from lookup.errors import RequestError, first_line
from lookup.text.pacing import pace

_SECONDS_PER_MESSAGE = 1e-5  # for the copies that transformers makes before the template runs


def render_paced(tokenizer: Any, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> str:
    """The text that transformers' `tokenizer` makes of a conversation."""
    pace(len(messages) * _SECONDS_PER_MESSAGE)
    try:
        template = _compile_jinja_template(tokenizer.get_chat_template(tools=arguments.get("tools")))
        _pace_lookups(template.environment)
        return str(tokenizer.apply_chat_template(list(messages), tokenize=False, **arguments))
    except Exception as error:  # A template is a program, and can fail in any way on what it doesn't expect.
        if any(frame.f_code is pace.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise  # The template was stopped, and is not at fault.
        raise RequestError(f"The chat template rejected the conversation: {first_line(error)}", "messages") from error


def _pace_lookups(environment: jinja2.Environment) -> None:
    """transformers keeps one environment for each template, and every field of a message is read through it."""

    def paced(name: str) -> Any:
        look_up = getattr(type(environment), name)

        def call(container: object, key: object) -> Any:
            pace()
            return look_up(environment, container, key)

        return call

    for name in ("getattr", "getitem"):
        if name not in vars(environment):
            setattr(environment, name, paced(name))
