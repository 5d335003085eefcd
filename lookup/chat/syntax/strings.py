"""Reads a quoted string as in JSON, Python or Gemma, also where a quote is missing or doubled."""

from collections.abc import Sequence

import regex

from lookup.chat.answer import Answer
from lookup.chat.reader import END, SPACE, Emit, MismatchError, Reading, loosely
from lookup.chat.syntax.ending import Ending, pattern_for
from lookup.chat.syntax.members import Members
from lookup.chat.syntax.scalars import SCALAR, in_string

GEMMA_QUOTE = '<|"|>'
QUOTE_TOKEN = regex.escape(GEMMA_QUOTE)
QUOTE = rf"""{SPACE}(?P<quote>{QUOTE_TOKEN}|'''|\"\"\"|'(?=[^']|'[^'])|"(?=[^"]|"[^"]))"""
PLAIN_KEY = rf"{SPACE}(?P<key>[\w.$-]{{1,128}}){SPACE}[:=]"

_DELIMITER = rf"{SPACE}[,:)\]}}{END}]"
_ESCAPE = rf"\\(?:u[0-9a-fA-F]{{4}}|U000[0-9a-fA-F]{{5}}|x[0-9a-fA-F]{{2}}|[^uUx{END}])"
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{same: same for same in "\\'\"/"}}


class StringReader:
    """One string, after its opening quote. `around` holds the objects and lists that it is in, the outermost first.

    Models often leave a quote unescaped, so one ends the string only where a value may end. Given the call's `ending`,
    the string also ends where the call visibly goes on and no closing quote is to come.
    """

    def __init__(self, answer: Answer, quote: str, around: Sequence[Members], ending: Ending | None) -> None:
        self._answer = answer
        self._quote = quote
        self._pattern = regex.escape(quote)
        self._escape = "" if quote == GEMMA_QUOTE else f"|{_ESCAPE}"
        self._around = around
        self._ending = ending
        self._inner_quotes = 0
        self._holds_brace = False

    def read(self, emit: Emit, unopened: bool = False) -> Reading[None]:
        """`unopened` says that the opening quote is missing."""

        def keep(text: str) -> None:
            self._holds_brace |= "{" in text
            emit(in_string(text))

        answer = self._answer
        may_be_unclosed = self._ending is not None
        emit('"')
        if self._quote == GEMMA_QUOTE and (yield from answer.peek(QUOTE_TOKEN)) and not (yield from self._closes()):
            answer.take(len(GEMMA_QUOTE))
            answer.repaired = True
        while True:
            punctuation = r"|[,)\]}]" if may_be_unclosed else ""
            found = yield from answer.until(self._pattern + self._escape + punctuation, keep)
            if found is None:
                raise MismatchError
            if found[0] == "\\":
                emit(_unescaped(answer.take(len(found))))
                continue
            if found == self._quote:
                if (yield from self._read_closer()):
                    break
            elif (yield from answer.look_ahead(self._call_goes_on(unopened))):
                if (yield from answer.look_ahead(self.is_unclosed())):
                    answer.repaired = True
                    break
                may_be_unclosed = False
            keep(answer.take(1))
        emit('"')

    def is_unclosed(self) -> Reading[bool]:
        """Whether the next quote opens another string, or the model closes the call and writes no quote any more."""
        answer = self._answer
        last = self._ending.last if self._ending else pattern_for("")
        call_closed = False
        while found := (yield from answer.until(rf"(?:[:=,\[(]{SPACE})?{self._pattern}{self._escape}|{last}", len)):
            answer.take(len(found))
            if found[0] == "\\":
                continue
            if not found.endswith(self._quote):
                call_closed = True
            elif (yield from answer.peek(_DELIMITER)):
                return False
            elif found != self._quote:
                return True
        return call_closed and not answer.cut

    def _read_closer(self) -> Reading[bool]:
        """Read the quote that comes next, if it closes the string."""
        answer = self._answer
        if (yield from self._closes()):
            answer.take(len(self._quote))
            return True
        if self._quote != GEMMA_QUOTE:
            # Within brackets, models escape their quotes. This one may belong to a later string.
            answer.repaired |= self._ending is None or len(self._around) > 1
        elif self._inner_quotes % 2 == 0 and (yield from self._closes(times=2)):
            answer.take(2 * len(GEMMA_QUOTE))
            answer.repaired = True
            return True
        self._inner_quotes += 1
        return False

    def _closes(self, times: int = 1) -> Reading[bool]:
        answer = self._answer
        quotes = self._pattern * times
        if (yield from answer.peek(quotes + _DELIMITER)):
            return True
        if self._quote != GEMMA_QUOTE or self._ending is None:
            return False
        # The comma after the string may be missing, or the brace.
        if key := (yield from answer.peek(quotes + PLAIN_KEY)):
            return self._around[-1].declares(key["key"])
        closed = quotes + pattern_for(self._ending.tail)
        return bool((yield from answer.peek(closed + SPACE + END))) or (
            yield from self._ending.call_follows(answer, closed)
        )

    def _call_goes_on(self, unopened: bool) -> Reading[bool]:
        """Whether what comes next would be right after the string's end: closing brackets, then a member or the end."""
        answer = self._answer
        ending = self._ending
        for members in reversed(self._around):
            if not (yield from answer.match(loosely(members.closer))):
                return (yield from self._member_follows(members, unopened))
        if ending is None:
            return False
        if not self._holds_brace:  # The quote has slipped behind the call's own brace.
            yield from answer.match(QUOTE_TOKEN)
        return bool((yield from answer.peek(ending.last))) or (yield from ending.call_follows(answer))

    def _member_follows(self, members: Members, unopened: bool) -> Reading[bool]:
        answer = self._answer
        if not (yield from answer.match(f"{SPACE},")):
            return False
        if members.keyed:
            yield from answer.match(QUOTE_TOKEN)
            key = yield from answer.match(PLAIN_KEY)
            if not key or not (unopened or members.expects(key["key"])):
                return False
        value = rf"{SPACE}(?:{self._pattern}|[\[{{])|{SCALAR}{SPACE}[,)\]}}]"
        return unopened or bool((yield from answer.peek(value)))


def _unescaped(escape: str) -> str:
    """As it stands between JSON's quotes."""
    if escape[1] == "u":  # It may be half of a pair.
        return escape
    return in_string(chr(int(escape[2:], 16)) if len(escape) > 2 else _ESCAPED.get(escape[1], escape))
