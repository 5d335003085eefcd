"""From the engine's tokens to what a client is told of one choice."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lookup import Output, Token
from lookup.chat.reply import Piece
from lookup.text.tokenizer import Tokenizer
from lookup_server.api.job import Job

Scored = tuple[Token, bytes]  # a token with its logprobs, and its part of the text


@dataclass(frozen=True, slots=True)
class ScoredContent(Piece):
    scored: tuple[Scored, ...]


@dataclass(slots=True)
class Delta:
    """A stretch of one choice: the tokens of one or more steps, or all of it."""

    index: int
    pieces: list[Piece] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    prompt_logprobs: tuple[Token, ...] = ()
    finish_reason: str | None = None
    stop_string: str | None = None  # the one that ended it
    broke_off: bool = False  # whether it ended with a call incomplete
    context_full: bool = False  # whether the context cut it short of its limit

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.tokens += later.tokens
        self.scored += later.scored
        self.prompt_logprobs += later.prompt_logprobs
        self.finish_reason = later.finish_reason
        self.stop_string = later.stop_string
        self.broke_off = later.broke_off
        self.context_full = later.context_full

    @property
    def chat_finish_reason(self) -> str | None:
        """`length` is the only way in which these APIs can say that a call must not be run."""
        return "length" if self.broke_off else self.finish_reason

    def text(self, kind: str) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)


class ChoiceParser:
    """Turns the engine's outputs for one choice into deltas."""

    def __init__(self, index: int, job: Job, tokenizer: Tokenizer) -> None:
        self._index = index
        self._job = job
        self._parser = job.new_parser()
        self._tokenizer = tokenizer
        self._hidden = frozenset() if job.markers is None else tokenizer.special_ids - job.markers
        self._calls = 0
        self.reasoning_tokens = 0
        self._broke_off = False
        self._unscored: list[Scored] = []
        self._released = 0  # bytes of text that those tokens have released
        self._unplaced: list[Scored] = []  # tokens whose text the parser holds

    def read(self, outputs: Sequence[Output]) -> Delta:
        """The outputs are consecutive."""
        last = outputs[-1]
        tokens = [token for output in outputs for token in output.tokens]
        delta = Delta(self._index, tokens=tokens, prompt_logprobs=outputs[0].prompt_logprobs)
        if last.summary:
            delta.stop_string = last.summary.stop_string
            delta.context_full = last.summary.context_full
        for token in tokens:
            text = token.text
            was_reasoning = self._parser.reasoning
            if delta.stop_string and self._job.keeps_stop_string and token is tokens[-1]:
                text += delta.stop_string
            if token.id in self._hidden:
                text = text.replace(self._tokenizer.token_bytes(token.id).decode(errors="replace"), "")
            self._add(delta, self._parser.feed(text), [] if token.logprob is None else self._score(token, text))
            self.reasoning_tokens += was_reasoning or self._parser.reasoning
        if last.finish_reason:
            cut = last.finish_reason != "stop" or delta.stop_string is not None
            self._add(delta, self._parser.finish(cut), self._score_rest())
            delta.broke_off = self._broke_off
        delta.finish_reason = "tool_calls" if self._calls and last.finish_reason == "stop" else last.finish_reason
        return delta

    def _add(self, delta: Delta, pieces: list[Piece], scored: list[Scored]) -> None:
        delta.scored += scored
        self._unplaced += scored
        for piece in pieces:
            self._calls += piece.kind == "call"
            if piece.kind == "content" and self._unplaced:
                delta.pieces.append(ScoredContent(piece.kind, piece.text, self._place(piece.text)))
            elif self._calls <= self._job.max_calls or piece.kind in ("content", "reasoning"):
                delta.pieces.append(piece)
                self._broke_off |= piece.kind == "incomplete"
        if pieces and pieces[-1].kind != "content":
            self._unplaced = []

    def _place(self, text: str) -> tuple[Scored, ...]:
        """The tokens of a piece of content. Those before it were markup, and those after it are held."""
        unplaced_bytes = b"".join(data for _, data in self._unplaced)
        wanted = text.encode()
        start = unplaced_bytes.rfind(wanted)
        start, stop = (start, start + len(wanted)) if start >= 0 else (0, len(unplaced_bytes))
        placed = []
        held = []
        offset = 0
        for token, data in self._unplaced:
            if offset >= stop:
                held.append((token, data))
            elif offset + len(data) > start:
                placed.append((token, data))
            offset += len(data)
        self._unplaced = held
        return tuple(placed)

    def _score(self, token: Token, text: str) -> list[Scored]:
        """A token's logprob waits until its text is out, so that it gives away no part of a stop string."""
        self._unscored.append((token, b"" if token.id in self._hidden else self._tokenizer.token_bytes(token.id)))
        self._released += len(text.encode())
        whole = b"".join(data for _, data in self._unscored).decode(errors="replace")
        return self._score_rest() if self._released >= len(whole.encode()) else []

    def _score_rest(self) -> list[Scored]:
        scored = []
        for token, data in self._unscored:
            scored.append((token, data[: self._released]))
            self._released = max(0, self._released - len(data))
        self._unscored = []
        self._released = 0
        return scored
