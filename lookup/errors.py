"""The errors that the library raises on purpose. Their messages are written for the user."""


class LoadError(Exception):
    """The engine can't start. The message gives the cause and the remedy."""


class UnsupportedError(Exception):
    """The native runners do not implement something in this model. The message says what."""


class RequestError(ValueError):
    """A request is invalid. `param` names the field at fault, and `code` the kind of fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class EngineError(RuntimeError):
    """A valid request could not be completed."""


class QueueFullError(EngineError):
    """Too many requests are waiting. The same request may succeed later."""


class ContextError(RequestError):
    """A prompt of `tokens` leaves no room for an answer in a `context` of so many."""

    context: int
    tokens: int


def context_exceeded(context: int, tokens: int, estimated: bool = False) -> ContextError:
    """Gateways match on this error's code and first sentence. A prompt that was not read to its end is `estimated`."""
    error = ContextError(
        f"This model's maximum context length is {context} tokens. The prompt has {'about ' * estimated}{tokens} "
        "tokens, which leaves no room for an answer. Shorten it.",
        "prompt",
        "context_length_exceeded",
    )
    error.context, error.tokens = context, tokens
    return error


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote as a sentence."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return line[:300].rstrip(" .:") + "."
