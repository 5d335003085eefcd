"""From the engine's tokens to what a client is told of one choice."""

from dataclasses import dataclass, field

from lookup import Output, Token
from lookup.chat.reply import Parser, Piece
from lookup.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Delta:
    """A stretch of one choice: a step's worth, or all of it."""

    index: int
    pieces: list[Piece] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    scored: list[tuple[Token, bytes]] = field(default_factory=list)  # each token with its part of the text
    prompt_logprobs: tuple[Token, ...] = ()
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.tokens += later.tokens
        self.scored += later.scored
        self.prompt_logprobs += later.prompt_logprobs
        self.finish_reason = later.finish_reason

    def text(self, kind: str) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)


class Choice:
    """`markers` are the special tokens that stay in the text, or None for all. Calls beyond `max_calls` are dropped."""

    def __init__(
        self, index: int, parser: Parser, tokenizer: Tokenizer, markers: frozenset[int] | None, max_calls: float
    ) -> None:
        self._index, self._parser, self._tokenizer, self._max_calls = index, parser, tokenizer, max_calls
        self._hidden = frozenset() if markers is None else tokenizer.special_ids - markers
        self._calls = self.reasoning_tokens = 0
        self._unscored: list[tuple[Token, bytes]] = []
        self._released = 0  # bytes of text that those tokens have released

    def read(self, output: Output) -> Delta:
        delta = Delta(self._index, tokens=list(output.tokens), prompt_logprobs=output.prompt_logprobs)
        pieces = []
        for token in output.tokens:
            text, was_reasoning = token.text, self._parser.reasoning
            if token.id in self._hidden:
                text = text.replace(self._tokenizer.token_bytes(token.id).decode(errors="replace"), "")
            pieces += self._parser.feed(text)
            self.reasoning_tokens += was_reasoning or self._parser.reasoning
            if token.logprob is not None:
                delta.scored += self._score(token, text)
        if output.finish_reason:
            pieces += self._parser.finish()
            delta.scored += self._score_rest()
        for piece in pieces:
            self._calls += piece.kind == "call"
            if self._calls <= self._max_calls or piece.kind not in ("call", "arguments"):
                delta.pieces.append(piece)
        delta.finish_reason = "tool_calls" if self._calls and output.finish_reason == "stop" else output.finish_reason
        return delta

    def _score(self, token: Token, text: str) -> list[tuple[Token, bytes]]:
        """A token's logprob waits until its text is out, so that it gives away no part of a stop string."""
        self._unscored.append((token, b"" if token.id in self._hidden else self._tokenizer.token_bytes(token.id)))
        self._released += len(text.encode())
        whole = b"".join(data for _, data in self._unscored).decode(errors="replace")
        return self._score_rest() if self._released >= len(whole.encode()) else []

    def _score_rest(self) -> list[tuple[Token, bytes]]:
        scored = []
        for token, data in self._unscored:
            scored.append((token, data[: self._released]))
            self._released = max(0, self._released - len(data))
        self._unscored, self._released = [], 0
        return scored
