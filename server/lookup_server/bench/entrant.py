"""A server with the settings that it races under, and how its tokens are counted."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lookup import LoadError
from lookup.errors import first_line
from lookup.progress import Progress
from lookup_server.bench.client import Endpoint, RefusedError, Stream
from lookup_server.bench.tasks import PlainMessage, user

CountTokens = Callable[[str], int]

_WARM_UP = "Count from one to twenty in words: one, two, three,"


@dataclass(frozen=True)
class Entrant:
    name: str
    endpoint: Endpoint
    body: Mapping[str, Any] = field(default_factory=dict)  # extra fields of every request
    to_the_limit: Mapping[str, Any] = field(default_factory=dict)  # the fields that make it ignore its end token
    is_lookup: bool = False
    remembers: bool = True  # It may have a prefix cache that no `cache_salt` separates.
    takes_stream_options: bool = True
    when_warm: Mapping[str, Any] = field(default_factory=dict)  # the fields that turn on a cache which `body` turns off
    drafter: Mapping[str, str] | None = None  # the name and kind of a lookup server's trained drafter

    def request(self, messages: list[PlainMessage], max_tokens: int, salt: str, /, **fields: Any) -> dict[str, Any]:
        """Other servers get only OpenAI's fields and the user's, because some refuse the rest."""
        return {
            "temperature": 0,
            **({"stream_options": {"include_usage": True}} if self.takes_stream_options else {}),
            **fields,
            **self.body,
            **({"cache_salt": salt} if self.is_lookup else {}),
            "messages": messages,
            "max_tokens": max_tokens,
        }

    def warm(self) -> "Entrant":
        return replace(self, body={**self.body, **self.when_warm})

    def in_mode(self, mode: str, name: str) -> "Entrant":
        return replace(self, name=name, body={**self.body, "speculation": {"mode": mode}})


def probe_entrant(entrant: Entrant, count: CountTokens | None) -> Entrant:
    """Warm the server up, and learn its model, what it is, and whether its tokens can be counted."""
    if "model" not in entrant.body:
        entrant = replace(entrant, body={"model": _only_model(entrant), **entrant.body})
    messages = [user(_WARM_UP)]
    try:
        stream = entrant.endpoint.stream(entrant.request(messages, 8, ""))
    except RefusedError as error:
        if error.status not in (400, 422):
            raise
        entrant = replace(entrant, takes_stream_options=False)
        stream = entrant.endpoint.stream(entrant.request(messages, 8, ""))
    if "num_decode_steps" in stream.speculation:
        drafter = _drafter(entrant)
        return replace(entrant, is_lookup=True, remembers=False, to_the_limit={"ignore_eos": True}, drafter=drafter)
    if not (count or _completion_tokens(stream.usage)):
        _ask_again(entrant, entrant.request(messages, 1, ""))
    return entrant


def require_mode(entrant: Entrant) -> None:
    """Raises the server's own refusal, so that a mode which it lacks is reported once and before the race."""
    entrant.endpoint.usage(entrant.request([user(_WARM_UP)], 1, ""))


def _drafter(entrant: Entrant) -> Mapping[str, str] | None:
    with contextlib.suppress(RefusedError):  # A proxy may pass on only the chat route.
        return next((card.get("drafter") for card in entrant.endpoint.models()), None)
    return None


def _only_model(entrant: Entrant) -> str:
    names = [str(card.get("id")) for card in entrant.endpoint.models()]
    if len(names) != 1:
        choice = f"""--body '{entrant.name}={{"model": "{names[0] if names else "NAME"}"}}'"""
        raise LoadError(f"{entrant.endpoint.url} lists {len(names)} models. Choose one, as in {choice}.")
    return names[0]


def load_counter(model: str, progress: Progress) -> CountTokens:
    from tokenizers import Tokenizer

    from lookup.models.download import fetch
    from lookup.models.tokenizer import load_tokenizer

    path = fetch(model, progress, weights=False)
    of_gguf = load_tokenizer(model, path).backend_tokenizer if path.is_file() else None
    try:
        tokenizer = of_gguf or Tokenizer.from_file(str(path / "tokenizer.json"))
    except Exception as error:  # It raises nothing narrower.
        raise LoadError(f"Can't read the tokenizer.json of {model}: {first_line(error)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False))


def count_tokens(
    entrant: Entrant, body: Mapping[str, Any], stream: Stream, count: CountTokens | None
) -> tuple[int, str]:
    """An answer's tokens, and what counted them. Never its chunks: one may hold several tokens, or part of one."""
    if tokens := _completion_tokens(stream.usage):
        return tokens, "usage"
    if count:  # The end token took a step too, and `usage` includes it.
        return count(stream.text) + (stream.finish_reason == "stop"), "tokenizer"
    return _ask_again(entrant, body), "second request"


def first_chunk_tokens(entrant: Entrant, stream: Stream, tokens: int, count: CountTokens | None) -> int:
    """They had come when the decoding's clock started, so they don't count toward its speed."""
    if len(stream.pieces) < 2:
        return tokens
    if entrant.is_lookup or len(stream.pieces) >= tokens - 1:
        return 1
    first = stream.pieces[0][1]
    return min(tokens, max(1, count(first) if count else round(tokens * len(first) / len(stream.text))))


def _ask_again(entrant: Entrant, body: Mapping[str, Any]) -> int:
    """A server that leaves `usage` out of a stream still has it in a plain answer."""
    if tokens := _completion_tokens(entrant.endpoint.usage(body)):
        return tokens
    raise RefusedError(f"{entrant.endpoint.url} does not say how many tokens it makes. Pass --tokenizer MODEL.")


def _completion_tokens(usage: Mapping[str, Any]) -> int:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return int(usage["completion_tokens"])
    return 0
