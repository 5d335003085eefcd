"""Compiles grammars, through llguidance. It is imported only when a request has one."""

import functools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

from lookup.errors import RequestError
from lookup.text.matcher import CompiledGrammar, LimitError, Matcher, compute_allowed
from lookup.text.pacing import pace
from lookup.text.stack import with_stack_for

# For a grammar that exceeds llguidance's default limits. These suffice for the widest schema that a request may hold.
_HIGHER_LIMITS = {"max_items_in_row": 100_000, "step_max_items": 5_000_000, "step_lexer_fuel": 4_000_000}
_SECONDS_PER_CHARACTER = 1e-5  # to compile a schema with thousands of properties


def pace_compiling(source: str) -> None:
    pace(len(source) * _SECONDS_PER_CHARACTER)


def grammar_fault(source: str) -> str:
    """Why llguidance would refuse a grammar, or nothing."""
    from llguidance import LLMatcher

    pace_compiling(source)
    return _without_source(with_stack_for(source, lambda: LLMatcher.validate_grammar(source)))


def _without_source(error: str) -> str:
    """A grammar is mostly of our own writing, so its lines would tell a client nothing."""
    reason = re.split(r"\n *\d+ \| ", error, maxsplit=1)[0]
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
    reason = re.sub(r"(?s)(invalid regex .*)?regex parse error:.*\nerror: ", "bad regex: ", reason)
    return " ".join(reason.split())[:300]


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer_json: Callable[[], str | None], vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._lock = threading.Lock()

    def compile(self, source: str) -> Matcher:
        pace_compiling(source)
        return with_stack_for(source, lambda: self._compile(source))

    def _compile(self, source: str) -> Matcher:
        parser = self._parser(source, {})
        if parser.is_error():
            raise RequestError(f"The grammar is not supported: {_without_source(parser.get_error())}", "grammar")
        costly = False
        try:
            first = compute_allowed(parser)
        except LimitError:
            costly = True
            parser = self._parser(source, _HIGHER_LIMITS)
            try:
                first = compute_allowed(parser)
            except LimitError as error:
                raise RequestError(f"The grammar is not supported: {error}", "grammar") from None

        def recompile() -> Any:
            return with_stack_for(source, lambda: self._parser(source, _HIGHER_LIMITS))

        # llguidance rolls back too little after an ordinary token that the grammar names by its id.
        named = re.findall(r"<\[([-\d,^* ]+)\]>", source)
        rolls_back = all(
            len(ids) < 9 and ids.isdecimal() and self._vocabulary.is_special_token(int(ids)) for ids in named
        )
        return Matcher(CompiledGrammar(parser, first, recompile, self._eos_ids, rolls_back, costly))

    def _parser(self, source: str, limits: Mapping[str, Any]) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:
            vocabulary = self._vocabulary
        try:
            return LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False, **limits))
        except UnicodeError:
            raise RequestError("The grammar holds a lone surrogate, which is not valid Unicode.", "grammar") from None

    @functools.cached_property
    def _vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        description = self._tokenizer_json()
        if description is None or not self._eos_ids:
            raise RequestError("Grammars need a model with a tokenizer.json and an end-of-sequence token.", "grammar")
        try:
            vocabulary = LLTokenizer(description, eos_token=sorted(self._eos_ids))
            if vocabulary.vocab_size < self._vocab_size:  # Many models pad their vocabulary.
                vocabulary = LLTokenizer(description, n_vocab=self._vocab_size, eos_token=sorted(self._eos_ids))
        except ValueError as error:
            raise RequestError(f"Grammars don't work with this model's tokenizer: {error}", "grammar") from error
        return vocabulary
