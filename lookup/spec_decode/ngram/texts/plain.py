"""The texts that are drafted from as they stand."""

import numpy as np

from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.texts.base import Text, TextSources


class Context(Text):
    source = Source.CONTEXT
    followed = True
    priors = (0.7, 1.6, 0.9, 0.4, 0.9, 0.7, -1.4, 0.7, 0.1, 0.7, -0.4)

    def index(self, sources: TextSources, triggered: bool) -> np.ndarray:
        return sources.context


class Prediction(Text):
    source = Source.PREDICTION
    followed = True
    from_start = True
    priors = (1.0, 1.4, 0.5, 0.4, 0.3, 0.5, 0.0, 2.5, 1.0, 1.0, -0.4)

    def index(self, sources: TextSources, triggered: bool) -> np.ndarray:
        return sources.prediction


# Long matches in these two are too rare to learn from, so their weights are set nearer to the context's.


class EarlierAnswers(Text):
    source = Source.HISTORY
    owned = True
    priors = (-0.9, 2.0, 1.5, 0.4, 0.6, 0.1, 0.0, 0.0, 0.0, 0.0, 0.0)

    def index(self, sources: TextSources, triggered: bool) -> np.ndarray:
        return sources.history


class CorpusText(Text):
    source = Source.CORPUS
    priors = (-0.6, 1.4, 1.5, 0.3, 0.6, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0)

    def index(self, sources: TextSources, triggered: bool) -> np.ndarray:
        return sources.corpus
