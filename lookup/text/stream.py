"""Incremental detokenization, and stop strings."""

import bisect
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
            self._settled = len(self._window)
            self._sent = len(self._decode(self._window))
            return fresh
        self._sent += len(fresh)
        if not fresh and not self._decode([token, token]):  # a token that is skipped
            self._window.pop()
        return fresh + self._shorten() if len(self._window) > _LONGEST_WINDOW else fresh

    def _shorten(self) -> str:
        """In a run of tokens that each end with U+FFFD, only the last of those can still become a character."""

        def boundary(latest: int) -> int:
            """A place between characters, if there is one. Bytes that stop inside one may each decode as U+FFFD."""
            places = range(latest, latest - _CONTEXT_TOKENS, -1)
            return min(places, key=lambda place: len(self._decode(self._window[:place])))

        stop = boundary(len(self._window))
        start = boundary(stop - _CONTEXT_TOKENS)
        head = self._decode(self._window[:stop])
        fresh = head[self._sent : -1]
        dropped = len(head) - len(self._decode(self._window[start:stop]))
        self._window = self._window[start:]
        self._settled = 0
        self._sent = self._sent + len(fresh) - dropped
        return fresh

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]


class _Reasoning:
    """Finds where the reasoning at an answer's start ends. An empty `opener` means that the prompt has begun it."""

    def __init__(self, opener: str, closer: str) -> None:
        self._opener = opener
        self._closer = closer
        self._state = "start"
        self._tail = ""
        self.held = ""  # may yet become the opener

    def split(self, fresh: str) -> tuple[str, str]:
        """New text, as what is reasoning and what is the answer."""
        text = self.held + fresh
        self.held = ""
        if self._state == "start":
            if text.lstrip().startswith(self._opener):
                self._state = "inside"
            elif self._opener.startswith(text.lstrip()):
                self.held = text
                text = ""
            else:
                self._state = "answer"
        answer = text
        if self._state == "inside":
            seen = self._tail + text
            _, closed, answer = seen.partition(self._closer)
            self._state = "after" if closed else "inside"
            self._tail = seen[-len(self._closer) :]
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
        self._detokenizer = detokenizer
        self._stops = tuple(sorted(stops))
        self._reasoning: _Reasoning | None = None
        if reasoning and stops:
            opener, closer = reasoning
            self._reasoning = _Reasoning(opener, closer)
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
        reasoning = ""
        answer = self._detokenizer.flush()
        if self._reasoning:
            reasoning, answer = self._reasoning.split(answer)
            answer += self._reasoning.held
        return reasoning + self._release(answer, True) + self._held

    def _release(self, fresh: str, may_stop: bool) -> str:
        """The text that can be sent now. Only stop strings that end within `fresh` are searched for."""
        text = self._held + fresh
        # The stop that is completed first wins, so that the cut doesn't depend on how the text is tokenized.
        for end in range(len(self._held) + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):
                self.stop_string = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self._held = ""
                return text[: end - len(self.stop_string)]
        cut = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, text: str) -> bool:
        following = bisect.bisect_right(self._stops, text)
        return following < len(self._stops) and self._stops[following].startswith(text)
