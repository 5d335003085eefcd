"""What stands after a call's arguments. It tells where a value ends whose own closer is missing."""

from dataclasses import dataclass

from lookup.chat.answer import Answer
from lookup.chat.reader import Reading, loosely

NEVER = "(?!)"


@dataclass(frozen=True, kw_only=True)
class Ending:
    tail: str = ""  # closes one call
    end: str  # comes after the last call
    next_call: str  # a pattern for what leads to another call. Once the call's head is added, it has a group `name`.

    @property
    def last(self) -> str:
        """A pattern for the last markup of the calls."""
        return pattern_for(self.end or self.tail)

    def call_follows(self, answer: Answer, before: str = "", after: str = "") -> Reading[bool]:
        """Whether a call to an offered tool starts between these patterns."""
        head = yield from answer.peek(before + self.next_call + after)
        return head is not None and head["name"] in answer.tools


def pattern_for(markup: str) -> str:
    """It never matches where a format has no such markup."""
    return loosely(markup) or NEVER
