"""A model's tokenizer, without its weights."""

import tokenizers

from lookup.models.download import fetch
from lookup.progress import Progress
from lookup.spec_decode.ngram.files import Vocabulary
from lookup.text.tokenizer import Tokenizer
from lookup.text.vocabulary import fingerprint, tokenizer_json

_ANY_CONTEXT = 2**31


def open_tokenizer(model: str, progress: Progress) -> tuple[Tokenizer, Vocabulary]:
    tokenizer = Tokenizer(model, fetch(model, progress, weights=False), _ANY_CONTEXT)
    return tokenizer, Vocabulary(fingerprint(tokenizer), model)


def backend_of(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A copy that encodes whole batches, on every core."""
    backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json(tokenizer))
    backend.no_truncation()
    backend.no_padding()
    return backend
