"""What the two processes say to each other: pickled tuples, each led by its kind.

To the model: (method, call number, *arguments), for submit, cancel, status and close.
From it: ("progress", stage, done, total), and ("reply", call number, result or error). Then an engine sends
("step", reports, events), and a pooler ("done", call number, result or error).
"""

import contextlib
import pickle
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from lookup import Failure, Output, Token

LOADED = 0  # the call that is answered once the model has loaded


class Wire:
    """Any thread may send. What is sent to a dead process is lost, and its reader finds that out."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def send(self, *message: object) -> None:
        data = pickle.dumps(message)
        with self._lock, contextlib.suppress(OSError):
            self._connection.send_bytes(data)

    def messages(self) -> Iterator[tuple[Any, ...]]:
        with contextlib.suppress(EOFError, OSError):
            while True:
                yield self._connection.recv()


def flatten(event: Output | Failure) -> Any:
    """Tuples pickle ten times faster than frozen dataclasses."""
    if isinstance(event, Failure):
        return event
    return event.choice, _rows(event.tokens), event.finish_reason, event.summary, _rows(event.prompt_logprobs)


def restore(flat: Any) -> Output | Failure:
    if isinstance(flat, Failure):
        return flat
    choice, new, reason, summary, prompt = flat
    return Output(
        choice=choice, tokens=_tokens(new), finish_reason=reason, summary=summary, prompt_logprobs=_tokens(prompt)
    )


def _rows(tokens: tuple[Token, ...]) -> list[Any]:
    return [(token.id, token.text, token.source, token.logprob, token.top_logprobs) for token in tokens]


def _tokens(rows: list[Any]) -> tuple[Token, ...]:
    tokens = [
        Token(id=token_id, text=text, source=source, logprob=logprob, top_logprobs=top_logprobs)
        for token_id, text, source, logprob, top_logprobs in rows
    ]
    return tuple(tokens)
