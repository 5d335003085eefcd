"""What prompt lookup needs to know of a text that it drafts from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import new_index

NO_TEXT = new_index(0)


class Codec(Protocol):
    """The part of a tokenizer that the decode loop may use."""

    def decode(self, token_ids: Sequence[int]) -> str: ...

    def encode_fragment(self, text: str) -> list[int]: ...

    def tokens_with(self, character: str) -> list[int]: ...


@dataclass(slots=True, kw_only=True)
class TextSources:
    """What one sequence has to draft from. The arrays are indexes."""

    context: np.ndarray  # the prompt and the answer so far
    prediction: np.ndarray
    outline: np.ndarray
    history: np.ndarray
    corpus: np.ndarray
    codec: Codec | None


class Text(ABC):
    """Each sequence has its own instance."""

    source: ClassVar[Source]  # what its drafts are credited to
    # The weights that a new engine starts from, one for each feature in `matches.py`. They are rounded from what it
    # learns on chat, RAG and code-edit traffic.
    priors: ClassVar[tuple[float, ...]]
    followed: ClassVar[bool] = False  # A cursor keeps the place where the answer last copied from it.
    from_start: ClassVar[bool] = False  # The answer is expected to begin as it does.
    owned: ClassVar[bool] = False  # Its positions belong to tenants, as the history's do.
    # It is asked for its index again only after a token with this character, so other answers don't pay for it.
    trigger: ClassVar[str] = ""
    # The text of which it is another spelling. While the answer follows one of the two, the other is muted.
    original: ClassVar[type["Text"] | None] = None

    @abstractmethod
    def index(self, sources: TextSources, triggered: bool) -> np.ndarray:
        """A text may grow, and move to a larger index, but its tokens must keep their positions."""

    def take_cursor(self) -> int | None:
        """The position that the answer has reached in it, if the last call of `index` has found a new one."""
        return None
