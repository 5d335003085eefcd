"""Collects what an engine says."""

import queue
from dataclasses import dataclass, field

from lookup import Failure, SamplingParams, Speculation

MODES = ("off", "classic", "auto")
REPETITIVE = [10, 11, 12, 13, 14] * 6
# A logit bias that keeps a random model on a few tokens, so that drafts are accepted.
NARROW = dict.fromkeys(range(10, 15), 8)


def params(mode="off", **fields):
    speculation = fields.pop("speculation", None) or Speculation(mode=mode)
    return SamplingParams(**{"temperature": 0, "max_tokens": 40, "ignore_eos": True, **fields}, speculation=speculation)


@dataclass
class Answer:
    outputs: list = field(default_factory=list)

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def text(self):
        return "".join(output.text for output in self.outputs)

    @property
    def finish_reason(self):
        return self.outputs[-1].finish_reason

    @property
    def summary(self):
        return self.outputs[-1].summary


def exact(result):
    return [(token.id, token.text, token.logprob, token.top_logprobs) for token in result.tokens], result.finish_reason


def answer(engine, prompt, mode="off", **fields):
    return Answer(list(engine.generate(prompt, params(mode, **fields))))


class Pending:
    """A submitted request."""

    def __init__(self, engine, prompt, sampling):
        self.events, self._choices = queue.SimpleQueue(), sampling.n
        self.id = engine.submit(prompt, sampling, self.events.put)

    def choices(self):
        """Each choice's Answer, or the Failure."""
        answers = [Answer() for _ in range(self._choices)]
        while not all(choice.outputs and choice.finish_reason for choice in answers):
            event = self.events.get(timeout=120)
            if isinstance(event, Failure):
                return event
            answers[event.choice].outputs.append(event)
        return answers


def answers_together(engine, requests):
    pending = [Pending(engine, prompt, sampling) for prompt, sampling in requests]
    return [request.choices()[0] for request in pending]
