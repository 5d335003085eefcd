"""Grammars, through llguidance. It is imported only when a request has one."""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lookup.errors import RequestError
from lookup.text.stack import with_stack_for


def grammar_fault(source: str) -> str:
    """Why llguidance would refuse a grammar, or nothing."""
    from llguidance import LLMatcher

    return _without_source(with_stack_for(source, lambda: LLMatcher.validate_grammar(source)))


def _without_source(error: str) -> str:
    """A grammar is mostly of our own writing, so its lines would tell a client nothing."""
    reason = re.split(r"\n *\d+ \| ", error, maxsplit=1)[0]
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
    reason = re.sub(r"(?s)(invalid regex .*)?regex parse error:.*\nerror: ", "bad regex: ", reason)
    return " ".join(reason.split())[:300]


class Matcher:
    """Follows one answer through a grammar. A mask has bit t % 32 of word t // 32 set where token t may come next."""

    def __init__(self, start: Any, end_ids: frozenset[int], rolls_back: bool) -> None:
        self._rolls_back = rolls_back
        self.end_ids = end_ids  # allowed where the grammar is satisfied; they always end the answer
        self._start, self._state = start, start.deep_copy()
        self._tokens: list[int] = []
        self._mask: np.ndarray | None = None

    def copy(self) -> "Matcher":
        """A matcher at the grammar's start."""
        return Matcher(self._start, self.end_ids, self._rolls_back)

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._state.consume_token(token)
        self._mask = None

    def mask(self) -> np.ndarray:
        if self._mask is None:
            self._mask = self._compute_mask()
        return self._mask

    def error(self) -> str:
        """Why no token can come next, if so. Some grammars exceed llguidance's limits only deep in an answer."""
        self.mask()
        return str(self._state.get_error()).partition("\n")[0][:300]

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return list(self._state.compute_ff_tokens())

    def explore(self, tokens: Sequence[int], parents: Sequence[int]) -> dict[int, np.ndarray]:
        """The mask after each node of a tree that the grammar allows. The matcher itself stays where it is."""
        children: dict[int, list[int]] = {}
        for node, parent in enumerate(parents):
            children.setdefault(parent, []).append(node)
        masks: dict[int, np.ndarray] = {}

        def visit(parent: int, mask: np.ndarray) -> None:
            for node in children.get(parent, ()):
                token = tokens[node]
                if token not in self.end_ids and mask[token // 32] >> token % 32 & 1:
                    before = None if self._rolls_back else self._state.deep_copy()
                    self._state.consume_token(token)
                    masks[node] = self._compute_mask()
                    visit(node, masks[node])
                    if before is None:
                        self._state.rollback(1)
                    elif not self._state.is_error():
                        self._state = before

        visit(-1, self.mask())
        if self._state.is_error():  # A guess ran into a limit. The answer may never go there.
            self._state = self._start.deep_copy()
            self._state.consume_tokens(self._tokens)
            return {}
        return masks

    def _compute_mask(self) -> np.ndarray:
        return np.frombuffer(self._state.compute_bitmask(), np.int32)


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer_json: Callable[[], str | None], vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer_json, self._vocab_size, self._eos_ids = tokenizer_json, vocab_size, eos_ids
        self._lock = threading.Lock()

    def compile(self, source: str) -> Matcher:
        return with_stack_for(source, lambda: self._compile(source))

    def _compile(self, source: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:
            vocabulary = self._vocabulary
        try:
            state = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        except UnicodeError:
            raise RequestError("The grammar holds a lone surrogate, which is not valid Unicode.", "grammar") from None
        if state.is_error():
            raise RequestError(f"The grammar is not supported: {_without_source(state.get_error())}", "grammar")
        # llguidance rolls back too little after an ordinary token that the grammar names by its id.
        named = re.findall(r"<\[([-\d,^* ]+)\]>", source)
        special = (len(ids) < 9 and ids.isdecimal() and vocabulary.is_special_token(int(ids)) for ids in named)
        matcher = Matcher(state, self._eos_ids, rolls_back=all(special))
        if error := matcher.error():
            raise RequestError(f"The grammar is not supported: {error}", "grammar")
        return matcher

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
