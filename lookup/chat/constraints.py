"""What a client can demand of an answer's content."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lookup.chat.lark import NOTHING, Lark, either, quoted, regex_terminal
from lookup.errors import RequestError, first_line
from lookup.text.grammar import grammar_fault, pace_compiling

MAX_SOURCE_CHARACTERS = 2**18


class Constraint(Protocol):
    @property
    def param(self) -> str:
        """The request's field that it came from."""

    def expression(self, lark: Lark) -> str: ...


@dataclass(frozen=True)
class Json:
    schema: Mapping[str, Any]
    param: str

    def expression(self, lark: Lark) -> str:
        return lark.json(lark.schema(self.schema, False, "The schema", self.param))


@dataclass(frozen=True)
class OneOf:
    choices: Sequence[str]
    param: str

    def expression(self, lark: Lark) -> str:
        if not self.choices:
            raise RequestError(f"{self.param} must hold at least one choice.", self.param)
        return lark.terminal(_checked(either(map(quoted, self.choices)), "start: ", self.param))


@dataclass(frozen=True)
class Regex:
    pattern: str
    param: str

    def expression(self, lark: Lark) -> str:
        return _checked(regex_terminal(self.pattern) if self.pattern else NOTHING, "start: ", self.param)


@dataclass(frozen=True)
class Grammar:
    source: str  # GBNF or Lark
    param: str

    def expression(self, lark: Lark) -> str:
        from llguidance.gbnf_to_lark import gbnf_to_lark

        source = _bounded(self.source, self.param).removeprefix("\ufeff").replace("\r\n", "\n")
        if re.search(r"^[ \t]*[\w-]+\s*::=", source, re.MULTILINE):
            pace_compiling(source)
            try:
                source = gbnf_to_lark(source)
            except Exception as error:  # The converter raises no type of its own.
                raise RequestError(f"{self.param} is not valid GBNF: {first_line(error)}", self.param) from error
        return lark.rule(f"%lark {{\n{_checked(source, '', self.param)}\n}}")


def _bounded(source: str, param: str) -> str:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise RequestError(f"{param} may have at most {MAX_SOURCE_CHARACTERS} characters.", param)
    return source


def _checked(source: str, lead: str, param: str) -> str:
    if reason := grammar_fault(lead + _bounded(source, param)):
        raise RequestError(f"{param} can't be enforced: {reason}", param)
    return source
