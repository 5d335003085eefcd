"""Reads values that are written as in JSON, Python or Gemma, and emits them as JSON while they arrive."""

import ast
import json
from collections.abc import Collection

import regex

from lookup.chat.reader import END, SPACE, Emit, MismatchError, Reader, Reading
from lookup.chat.schema import type_of

MAX_DEPTH = 64
GEMMA_QUOTE = '<|"|>'
QUOTE = rf"""{SPACE}(?P<quote>{regex.escape(GEMMA_QUOTE)}|'''|\"\"\"|'(?=[^']|'[^'])|"(?=[^"]|"[^"]))"""
NUMBER = r"-?(?:0|[1-9][0-9]{0,400})(?:\.[0-9]{1,400})?(?:[eE][-+]?[0-9]{1,3})?"
WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
SCALAR = rf"{SPACE}(?P<scalar>{NUMBER}|(?i:{'|'.join(WORDS)}))"

_BARE_KEY = rf"""{SPACE}(?P<key>[^\s:=,(){{}}\[\]<"'{END}][^:=,(){{}}<\n{END}]{{0,256}})(?=[:=])"""
_ESCAPE = rf"\\(?:u[0-9a-fA-F]{{4}}|U000[0-9a-fA-F]{{5}}|x[0-9a-fA-F]{{2}}|[^uUx{END}])"
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{same: same for same in "\\'\"/"}}


def in_string(text: str) -> str:
    """As it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def typed(text: str, types: Collection[str]) -> str:
    """Bare text as JSON: a value of one of the types if it reads as one, and otherwise a string."""
    word = text.strip()
    for load in (json.loads, ast.literal_eval):
        try:
            value = load(WORDS.get(word.lower(), word))
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        kind = type_of(json.loads(written))
        if kind != "string" and ("string" not in types or kind in types or (kind == "integer" and "number" in types)):
            return written
    return json.dumps(text, ensure_ascii=False)


def read_value(reader: Reader, emit: Emit, depth: int = 0) -> Reading[None]:
    if depth > MAX_DEPTH:
        raise MismatchError
    if (yield from reader.peek(QUOTE)):
        yield from read_string(reader, emit)
    elif (yield from reader.match(rf"{SPACE}\{{")):
        emit("{")
        count = 0
        while not (yield from reader.match(rf"{SPACE},?{SPACE}\}}")):
            emit(f"{', ' if count else ''}{(yield from read_key(reader, count))}: ")
            yield from read_value(reader, emit, depth + 1)
            count += 1
        emit("}")
    elif (yield from reader.match(rf"{SPACE}[\[(]")):
        emit("[")
        count = 0
        while not (yield from reader.match(rf"{SPACE},?{SPACE}[\])]")):
            if count:
                yield from reader.expect(f"{SPACE},")
                emit(", ")
            yield from read_value(reader, emit, depth + 1)
            count += 1
        emit("]")
    else:
        scalar = yield from read_scalar(reader)
        emit(WORDS.get(scalar.lower(), scalar))


def read_scalar(reader: Reader) -> Reading[str]:
    return (yield from reader.expect(rf"{SCALAR}(?=[\s,)\]}}])"))["scalar"]


def read_key(reader: Reader, count: int) -> Reading[str]:
    """The key of a member after `count` others, as JSON. Its comma and its colon are read too."""
    if count:
        yield from reader.expect(f"{SPACE},")
    parts: list[str] = []
    if (yield from reader.peek(QUOTE)):
        yield from read_string(reader, parts.append)
    else:
        parts.append(json.dumps((yield from reader.expect(_BARE_KEY))["key"].rstrip(), ensure_ascii=False))
    yield from reader.expect(f"{SPACE}[:=]")
    return "".join(parts)


def read_string(reader: Reader, emit: Emit) -> Reading[None]:
    """Models often leave a quote unescaped, so one ends the string only where a value may end."""
    quote = (yield from reader.expect(QUOTE))["quote"]
    closer = rf"{regex.escape(quote)}(?={SPACE}[,:)\]}}{END}])"
    special = closer if quote == GEMMA_QUOTE else f"{closer}|{_ESCAPE}"
    emit('"')
    while (found := (yield from reader.through(special, lambda text: emit(in_string(text))))) != quote:
        if found[1] == "u":  # It may be half of a pair.
            emit(found)
        else:
            emit(in_string(chr(int(found[2:], 16)) if len(found) > 2 else _ESCAPED.get(found[1], found)))
    emit('"')
