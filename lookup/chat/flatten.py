"""Writes a Lark grammar as one regex, for a tool whose input follows it.

That input stands inside a call, often as a JSON string. llguidance can hold a regex over escapes and up to a closing
tag, but not a grammar: its lexer takes the longest match and never goes back. A recursive rule is unrolled, so the
regex may match only a part of the language, and never anything outside it.
"""

import json
import re
from collections import Counter

from lookup.errors import RequestError
from lookup.text.pacing import pace

MAX_CHARACTERS = 2**17
_UNROLLED_CHARACTERS = 2**15  # Recursion is unrolled one level more while the regex stays below this,
_MAX_LEVELS = 16  # and at most this often.

_TOKEN = re.compile(
    r"""(?P<skip>(?://|\#)[^\n]*|[ \t\r]+|\n\s*(?=\|)|->[ \t]*\w+(?=\s|$))|\n\s*
    |"(?:[^"\\\n]|\\.)*"i?|/(?:[^/\\]|\\.)+/[imsux]*|%?[A-Za-z_][\w.]*(?:-\w+)*
    |~\s*\d+(?:\s*\.\.\s*\d+)?|\{\d*(?:,\d*)?\}|\.\.|(?s:.)""",
    re.VERBOSE,
)
_INT = "[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_INT}[eE][-+]?{_INT}|{_DECIMAL}(?:[eE][-+]?{_INT})?)"
_NUMBERS = {"INT": _INT, "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|{_INT})"}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[-+]?{pattern}" for name, pattern in _NUMBERS.items()},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "DECIMAL": _DECIMAL, "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"'},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+"},
    **{"CNAME": "[A-Za-z_][A-Za-z0-9_]*", "WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+"},
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+", "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/"},
    **{"SH_COMMENT": r"#[^\n]*", "CPP_COMMENT": r"//[^\n]*", "SQL_COMMENT": r"--[^\n]*"},
}


class _TooLargeError(Exception):
    pass


def lark_as_regex(source: str, tool: str) -> str:
    try:
        grammar = _Grammar(source)
        pattern = None
        for levels in range(1, _MAX_LEVELS + 1):
            try:
                deeper = grammar.regex(levels, _UNROLLED_CHARACTERS if pattern else MAX_CHARACTERS)
            except (_TooLargeError, RecursionError):
                if pattern is None:
                    raise ValueError("it is too large") from None
                break
            if deeper == pattern and pattern is not None:
                break
            pattern = deeper
        if pattern is None:
            raise ValueError("no text matches it")
    except ValueError as error:
        raise RequestError(f"The grammar of the tool {tool} can't be enforced: {error}.", "tools") from None
    return pattern


class _Grammar:
    def __init__(self, source: str) -> None:
        self._rules: dict[str, list[str]] = {}
        self._ignored: list[str] = []
        lines: list[list[str]] = [[]]
        for token in _TOKEN.finditer(source.removeprefix("\ufeff")):
            pace()
            if token["skip"]:
                continue
            if token[0] in ('"', "/"):
                raise ValueError("a string or a regex is not closed")
            if token[0][0] == "\n":
                lines.append([])
            else:
                lines[-1].append(token[0])
        for line in filter(None, lines):
            pace()
            match line[1:] if line[0] in ("?", "!") else line:
                case ["|", *_] if self._rules:
                    self._rules[next(reversed(self._rules))] += line
                case [name, ":", *body]:
                    self._rules[name.partition(".")[0]] = body  # without its priority
                case ["%ignore", *body]:
                    self._ignored += ["|", *body] if self._ignored else body
                case ["%import", module, *_] if module.startswith("common"):
                    pass
                case _:
                    raise ValueError(f"the line {' '.join(line)!r:.100} is no rule, %ignore or %import of common")
        self._levels = 0
        self._room = 0
        self._open: Counter[str] = Counter()
        self._gap = ""

    def regex(self, levels: int, room: int) -> str | None:
        """With each rule inside itself fewer than `levels` times."""
        self._levels = levels
        self._room = room
        self._open = Counter()
        self._gap = ""
        if self._ignored:
            self._gap = f"(?:{self._whole(self._ignored, '')})*"
        pattern = self._name("start", "")
        return None if pattern is None else pattern + self._gap

    def _name(self, name: str, gap: str) -> str | None:
        if name not in self._rules:
            if name not in _COMMON:
                raise ValueError(f"{name!r:.100} is not defined")
            return gap + _COMMON[name]
        if self._open[name] == self._levels:
            return None
        self._open[name] += 1
        terminal = name.isupper()
        pattern = self._whole(self._rules[name], "" if terminal else self._gap)
        self._open[name] -= 1
        return None if pattern is None else (gap if terminal else "") + pattern

    def _whole(self, tokens: list[str], gap: str) -> str | None:
        return self._choice(["", *reversed(tokens)], "", gap)

    def _choice(self, rest: list[str], closer: str, gap: str) -> str | None:
        """Takes tokens from the end of `rest`. None matches nothing. `gap` may stand before each terminal."""
        choices: list[list[str | None]] = [[]]
        while (token := rest.pop()) != closer:
            items = choices[-1]
            if token == "|":
                self._spend(1)
                choices.append([])
            elif token[:1] in ("?", "*", "+", "~", "{") and items:
                times = (
                    f"{{{','.join(re.findall('[0-9]+', token))}}}" if token[0] == "~" else token.replace("{,", "{0,")
                )
                self._spend(len(token) + 4)
                optional = re.match(r"[?*]|\{0\b", times)
                items[-1] = f"(?:{items[-1]}){times}" if items[-1] is not None else "" if optional else None
            else:
                items.append(self._atom(token, rest, gap))
        patterns = ["".join(map(str, items)) for items in choices if None not in items]
        return f"(?:{'|'.join(patterns)})" if patterns else None

    def _spend(self, characters: int) -> None:
        pace()
        self._room -= characters
        if self._room < 0:
            raise _TooLargeError

    def _atom(self, token: str, rest: list[str], gap: str) -> str | None:
        self._spend(len(token) + len(gap) + 4)
        if token == "(":
            return self._choice(rest, ")", gap)
        if token == "[":
            return f"{inner}?" if (inner := self._choice(rest, "]", gap)) else ""
        if len(token) > 1 and token[0] == '"':
            if rest[-1] == ".." and len(rest) > 2:
                rest.pop()
                return f"{gap}[{_literal(token)}-{_literal(rest.pop())}]"
            return f"{gap}(?{'i' * token.endswith('i')}:{_literal(token)})"
        if len(token) > 1 and token[0] == "/":
            body, _, flags = token[1:].rpartition("/")
            return f"{gap}(?{flags}:{body})"
        if re.fullmatch(r"[\w-]+", token):
            return self._name(token, gap)
        raise ValueError(f"{token!r:.100} is not expected there" if token else "a bracket is not closed")


def _literal(token: str) -> str:
    text = json.loads(re.sub(r"\\(?:x([0-9a-fA-F]{2})|.)", _as_json, token.removesuffix("i")), strict=False)
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in str(text))


def _as_json(escape: re.Match[str]) -> str:
    return f"\\u00{escape[1]}" if escape[1] else escape[0] if escape[0][1] in '"\\bfnrtu' else f"\\{escape[0]}"
