"""Finds a cut or broken chat template at the start, so that no request is blamed for it."""

import re
from typing import Any

import jinja2

from lookup.errors import LoadError, first_line

_QUESTION = "Question1"
_CONVERSATIONS = (
    [{"role": "user", "content": _QUESTION}],
    [{"role": "user", "content": [{"type": "text", "text": _QUESTION}]}],
    [{"role": "system", "content": "Rule1"}, {"role": "user", "content": _QUESTION}],
)
_REMEDY = "It may be cut short. Get it again, or serve with a whole one in --chat-template FILE."


def check_syntax(tokenizer: Any, subject: str) -> None:
    """Of each template: a model may have a second one for tools. `subject` names them in the error."""
    templates = tokenizer.chat_template
    for template in templates.values() if isinstance(templates, dict) else [templates]:
        try:
            tokenizer.apply_chat_template(_CONVERSATIONS[0], chat_template=template, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            reason = str(error.message).rstrip(".")
            raise LoadError(f"{subject} is not valid Jinja, at line {error.lineno}: {reason}. {_REMEDY}") from error
        except Exception:  # It compiled. Whether it runs is for `sample_prompt` to say.
            continue


def sample_prompt(tokenizer: Any, subject: str) -> str:
    """The prompt for one question, or nothing if the template asks more of a request than that."""
    faults = []
    for messages in _CONVERSATIONS:
        try:
            prompt = str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # A template is a program, and can fail in any way.
            if not _asks_for_more(error, str(tokenizer.chat_template)):
                faults.append(f"fails on a single question: {first_line(error)}")
            continue
        if _QUESTION.casefold() in prompt.casefold():
            return prompt
        faults.append("leaves the user's message out of the prompt.")
    if len(faults) == len(_CONVERSATIONS):
        raise LoadError(f"{subject} {faults[0]} {_REMEDY}")
    return ""


def _asks_for_more(error: Exception, template: str) -> bool:
    """Whether the template called `raise_exception`, or missed a variable that a request can give it."""
    if type(error) is jinja2.TemplateError:
        return True
    missing = re.fullmatch(r"'(\w+)' is undefined", str(error))
    return missing is not None and f"{missing[1]}(" not in template
