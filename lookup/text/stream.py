"""An answer's text, a token at a time."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # A character has at most as many.
_LONGEST_WINDOW = 32


class Detokenizer:
    """Decodes a short window of tokens and returns what the newest added, because a token's text depends on its
    neighbours: a character may span several, and some tokenizers drop a leading space.

    `anchor` is any whole word. It stands in for a prompt that ends with markup, or inside a character.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], anchor: Sequence[int] = ()) -> None:
        self._decode = decode
        self._window = list(prompt[-_CONTEXT_TOKENS:])
        # Part of a character in the prompt must not join with the answer's first bytes.
        if _UNFINISHED in (ending := decode(self._window)) or not ending:
            self._window = list(anchor) if decode(list(prompt)) else []
        self._settled = len(self._window)  # tokens of the window whose text is out
        self._sent = len(decode(self._window))  # and the length of that text

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        fresh = text.rstrip(_UNFINISHED)[self._sent :]  # What lies before an unfinished character can be released.
        if fresh and not text.endswith(_UNFINISHED):
            self._window = self._window[self._settled :]
            self._settled, self._sent = len(self._window), len(self._decode(self._window))
            return fresh
        self._sent += len(fresh)
        if not fresh and not self._decode([token, token]):  # a token that is skipped
            self._window.pop()
        return fresh + self._shorten() if len(self._window) > _LONGEST_WINDOW else fresh

    def _shorten(self) -> str:
        """In a run of tokens that each end with U+FFFD, only the last of those can still become a character."""

        def boundary(latest: int) -> int:
            """A place between characters, if there is one. Bytes that stop inside one may each be spelled as U+FFFD."""
            places = range(latest, latest - _CONTEXT_TOKENS, -1)
            return min(places, key=lambda place: len(self._decode(self._window[:place])))

        stop = boundary(len(self._window))
        start, head = boundary(stop - _CONTEXT_TOKENS), self._decode(self._window[:stop])
        fresh, dropped = head[self._sent : -1], len(head) - len(self._decode(self._window[start:stop]))
        self._window, self._settled, self._sent = self._window[start:], 0, self._sent + len(fresh) - dropped
        return fresh

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]


class _Reasoning:
    """Finds where the reasoning at an answer's start ends. An empty `opener` means that the prompt has begun it."""

    def __init__(self, opener: str, closer: str) -> None:
        self._opener, self._closer = opener, closer
        self._state, self._tail = "start", ""
        self.held = ""  # may yet become the opener

    def split(self, fresh: str) -> tuple[str, str]:
        """New text, as what is reasoning and what is the answer."""
        text, self.held = self.held + fresh, ""
        if self._state == "start":
            if text.lstrip().startswith(self._opener):
                self._state = "inside"
            elif self._opener.startswith(text.lstrip()):
                self.held, text = text, ""
            else:
                self._state = "answer"
        answer = text
        if self._state == "inside":
            seen = self._tail + text
            _, closed, answer = seen.partition(self._closer)
            self._state, self._tail = "after" if closed else "inside", seen[-len(self._closer) :]
        if self._state == "after":
            answer = answer.lstrip()
            self._state = "answer" if answer else "after"
        return text[: len(text) - len(answer)], answer


class TextStream:
    """Ends the text before the first stop string, and holds back whatever could still become one.

    Stop strings don't apply between the `reasoning` markers, if the text starts with them.
    """

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], reasoning: tuple[str, str] | None = None
    ) -> None:
        self._detokenizer, self._stops = detokenizer, stops
        self._reasoning = _Reasoning(*reasoning) if reasoning and stops else None
        self._held = ""
        self.stop_string: str | None = None  # the one that ended the text

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int, may_stop: bool = True) -> str:
        fresh = self._detokenizer.push(token)
        if not self._stops:
            return fresh
        reasoning, answer = self._reasoning.split(fresh) if self._reasoning else ("", fresh)
        return reasoning + self._release(answer, may_stop)

    def flush(self) -> str:
        """The rest of the text, once no token will follow."""
        if self.stopped:
            return ""
        reasoning, answer = "", self._detokenizer.flush()
        if self._reasoning:
            reasoning, answer = self._reasoning.split(answer)
            answer += self._reasoning.held
        return reasoning + self._release(answer, True) + self._held

    def _release(self, fresh: str, may_stop: bool) -> str:
        text, old = self._held + fresh, len(self._held)
        if may_stop:
            # The stop that is completed first wins, so that the cut doesn't depend on how the text is tokenized.
            starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
            if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                (_, start, self.stop_string), self._held = min(found), ""
                return text[:start]
        cut = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that more text could complete to `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
