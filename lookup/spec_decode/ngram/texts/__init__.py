"""The texts that are searched for the latest tokens. A file describes one, and a line here registers it."""

from lookup.spec_decode.ngram.texts import escaped, outline, plain
from lookup.spec_decode.ngram.texts.base import Text

# A text comes after its `original`.
TEXTS: tuple[type[Text], ...] = (
    plain.Context,
    plain.Prediction,
    escaped.EscapedContext,
    escaped.EscapedPrediction,
    plain.EarlierAnswers,
    plain.CorpusText,
    outline.Outline,
)
