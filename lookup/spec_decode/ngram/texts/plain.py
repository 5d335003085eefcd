"""The texts that are drafted from as they stand."""

import numpy as np

from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.texts.base import Material, Text


class Context(Text):
    source, followed = Source.CONTEXT, True
    priors = (0.7, 1.6, 0.9, 0.4, 0.9, 0.7, -1.4, 0.7, 0.1, 0.7, -0.4)

    def index(self, material: Material, woken: bool) -> np.ndarray:
        return material.context


class Prediction(Text):
    source, followed, from_start = Source.PREDICTION, True, True
    priors = (1.0, 1.4, 0.5, 0.4, 0.3, 0.5, 0.0, 2.5, 1.0, 1.0, -0.4)

    def index(self, material: Material, woken: bool) -> np.ndarray:
        return material.prediction


# Long matches in these two are too rare to learn from, so their weights are set nearer to the context's.


class EarlierAnswers(Text):
    source, owned = Source.HISTORY, True
    priors = (-0.9, 2.0, 1.5, 0.4, 0.6, 0.1, 0.0, 0.0, 0.0, 0.0, 0.0)

    def index(self, material: Material, woken: bool) -> np.ndarray:
        return material.history


class Corpus(Text):
    source = Source.CORPUS
    priors = (-0.6, 1.4, 1.5, 0.3, 0.6, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0)

    def index(self, material: Material, woken: bool) -> np.ndarray:
        return material.corpus
