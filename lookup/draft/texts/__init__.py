"""The texts that are searched for the latest tokens. A file describes one, and a line here registers it."""

from lookup.draft.texts import escaped, plain
from lookup.draft.texts.base import Text

TEXTS: tuple[type[Text], ...] = (
    plain.Context,
    plain.Prediction,
    escaped.EscapedContext,
    escaped.EscapedPrediction,
    plain.EarlierAnswers,
    plain.Corpus,
)
