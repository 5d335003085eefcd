"""The proposers that every engine has. They need no weights of their own."""

import numpy as np

from lookup.spec_decode.ngram.history import History
from lookup.spec_decode.ngram.texts.base import Codec
from lookup.spec_decode.proposers.grammar import GrammarProposer
from lookup.spec_decode.proposers.lookup import LookupProposer
from lookup.spec_decode.proposers.recycling import RecyclingProposer
from lookup.spec_decode.speculator import Speculator


def default_speculator(
    vocab_size: int, history: History | None, corpus: np.ndarray | None = None, codec: Codec | None = None
) -> Speculator:
    """The grammar is first, because a token that it forces spares the others their search."""
    proposers = [
        GrammarProposer(),
        LookupProposer(vocab_size, history, corpus, codec),
        RecyclingProposer(vocab_size, shares_text=history is not None),
    ]
    return Speculator(vocab_size, proposers)
