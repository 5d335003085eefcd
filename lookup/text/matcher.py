"""Follows an answer through a compiled grammar.

llguidance builds its lexer as it goes, and stops for good at a limit. Every copy of a parser shares that lexer, so
drafts and other choices use it up too. A matcher that meets a limit therefore compiles the grammar again, with
higher limits, and replays its answer. Only a failure after that is the grammar's.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

COSTLY_SECONDS = 0.05  # for one mask. A slower grammar's masks move to a background thread.
_LONG_HOLD_SECONDS = 0.005
_NO_TOKENS = np.empty(0, np.int32)


class LimitError(Exception):
    """llguidance has given up. The message says why."""


class Allowed(NamedTuple):
    """What may come next. Token t may, if bit t % 32 of the mask's word t // 32 is set."""

    mask: np.ndarray
    forced: np.ndarray  # the run of tokens that must come next, if there is one

    def permits(self, token: int) -> bool:
        return bool(self.mask[token // 32] >> token % 32 & 1)

    def after_forced_token(self) -> "Allowed | None":
        """The rest of the run. llguidance would tokenize all of it again for each of its tokens."""
        if len(self.forced) < 2:
            return None
        token = int(self.forced[1])
        mask = np.zeros(len(self.mask), np.uint32)
        mask[token // 32] = 1 << token % 32
        return Allowed(mask.view(np.int32), self.forced[1:])


def compute_allowed(parser: Any) -> Allowed:
    """Raises LimitError. A parser that has failed would allow the end of the answer, as if it were complete."""
    mask = np.frombuffer(parser.compute_bitmask(), np.int32)
    forced = _NO_TOKENS
    if np.count_nonzero(mask) == 1:
        forced = np.array(parser.compute_ff_tokens(), np.int32)
    if len(forced):  # A limit that was met within the run shows only when a token is consumed.
        parser = parser.deep_copy()
        parser.consume_token(int(forced[0]))
    if parser.is_error():
        raise LimitError(str(parser.get_error()).partition("\n")[0][:300])
    return Allowed(mask, forced)


@dataclass(eq=False)
class CompiledGrammar:
    """What the choices of a request share."""

    parser: Any  # at the grammar's start
    first: Allowed
    recompile: Callable[[], Any]  # gives such a parser with a lexer of its own, and higher limits
    end_ids: frozenset[int]
    rolls_back: bool
    costly: bool = False  # whether its masks could hold up a step
    queued: int = 0  # its matchers that another thread has yet to update
    background_seconds: float = 0.0


class Matcher:
    """One thread at a time may use it."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.grammar = grammar
        self.end_ids = grammar.end_ids  # allowed where the grammar is satisfied; they always end the answer
        self.error = ""  # why no token can come next
        self.cancelled = False
        self._tokens: list[int] = []
        self._allowed: Allowed | None = grammar.first
        # The parser catches up with the tokens only when a mask is needed.
        self._parser: Any = None
        self._copied_from: Any = None
        self._consumed = 0
        # The last draft's nodes by their parent and token, and the one that the answer has reached.
        self._explored: dict[tuple[int, int], tuple[int, Allowed]] = {}
        self._node: int | None = None

    @property
    def ready(self) -> bool:
        """Whether the next mask is known."""
        return self._allowed is not None

    @property
    def runs_inline(self) -> bool:
        """Whether the engine's thread may call llguidance. Otherwise it could wait long, if only for the lexer."""
        return not (self.grammar.costly or self.grammar.queued)

    def copy(self) -> "Matcher":
        """A matcher at the grammar's start."""
        return Matcher(self.grammar)

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        if self._node is not None and (self._node, token) in self._explored:
            self._node, self._allowed = self._explored[self._node, token]
        else:
            self._node = None
            self._allowed = self._allowed and self._allowed.after_forced_token()

    def mask(self) -> np.ndarray:
        assert self._allowed
        return self._allowed.mask

    def forced(self, limit: int) -> list[int]:
        """Up to `limit` of the tokens that must come next."""
        assert self._allowed
        return list(self._allowed.forced[:limit].tolist())

    def try_update(self) -> bool:
        """Compute the next mask, unless that meets a limit."""
        start = time.thread_time()
        try:
            self._allowed = compute_allowed(self._caught_up())
        except LimitError:
            return False
        finally:
            self.grammar.costly |= time.thread_time() - start > COSTLY_SECONDS
        return True

    def update(self) -> None:
        """Compute the next mask, or set `error`. It can take seconds."""
        if self.ready or self.try_update() or self.cancelled:
            return
        self.grammar.costly = True
        self.grammar.parser = self.grammar.recompile()
        try:
            self._allowed = compute_allowed(self._caught_up())
        except LimitError as error:
            self.error = str(error)

    def explore(self, tokens: Sequence[int], parents: Sequence[int], deadline: float) -> dict[int, np.ndarray]:
        """The mask after each node of a tree that the grammar allows. The matcher itself stays where it is.

        Nodes that need llguidance are left out once `time.thread_time` has passed the deadline.
        """
        assert self._allowed
        children: dict[int, list[int]] = {}
        for node, parent in enumerate(parents):
            children.setdefault(parent, []).append(node)
        self._explored = {}
        self._node = -1
        parses = self.runs_inline and len(self._allowed.forced) <= len(tokens) and time.thread_time() < deadline

        def visit(parent: int, allowed: Allowed) -> None:
            for node in children.get(parent, ()):
                token = tokens[node]
                if token in self.end_ids or not allowed.permits(token):
                    continue
                following = allowed.after_forced_token()
                if not parses:
                    if following:
                        self._explored[parent, token] = node, following
                        visit(node, following)
                    continue
                if (start := time.thread_time()) > deadline:
                    return
                before = None if self.grammar.rolls_back else self._parser.deep_copy()
                self._parser.consume_token(token)
                following = following or compute_allowed(self._parser)
                self.grammar.costly |= time.thread_time() - start > COSTLY_SECONDS
                self._explored[parent, token] = node, following
                visit(node, following)
                if before is None:
                    self._parser.rollback(1)
                else:
                    self._parser = before

        try:
            if parses and tokens:
                self._caught_up()
            visit(-1, self._allowed)
        except LimitError:  # The answer may never go where the draft did. The masks until then are right.
            self._copied_from = None
            self.grammar.costly = True
        return {node: allowed.mask for node, allowed in self._explored.values()}

    def _caught_up(self) -> Any:
        if self._copied_from is not self.grammar.parser:
            self._copied_from = self.grammar.parser
            self._parser = self._copied_from.deep_copy()
            self._consumed = 0
        while self._consumed < len(self._tokens) and not self.cancelled:
            start = time.thread_time()
            self._parser.consume_token(self._tokens[self._consumed])
            self._consumed += 1
            # That call holds the GIL, so sleep as long to let other threads run.
            if self.grammar.costly and (held := time.thread_time() - start) > _LONG_HOLD_SECONDS:
                time.sleep(held)
        return self._parser
