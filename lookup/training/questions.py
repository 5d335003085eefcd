"""Prompts that a model writes for itself: it completes a user's turn from a few opening words."""

import itertools
import random

from lookup.text.tokenizer import Tokenizer

# Left to itself, a model asks much the same kind of question every time.
OPENERS = (
    *("", "", "I am", "My friend has", "Help me plan", "Can you suggest", "Give me some advice on", "How can I"),
    *("What is", "What are the", "Who", "When", "Which", "Why do", "How does"),
    *("Explain", "Describe the", "Compare", "Discuss the", "List", "Summarize this:", "Rewrite this sentence:"),
    *("Write a", "Write a short story about", "Write a poem about", "Write an email to", "Write an essay on"),
    *("Imagine that you are", "Pretend to be", "You are a"),
    *("Write a Python function that", "Write a program to", "Write a JavaScript", "Implement"),
    *("Solve this problem:", "A shop sells", "A student has", "If a", "There are", "Here is a riddle:"),
)


class Questions:
    """A model with no chat template simply goes on from its question."""

    def __init__(self, tokenizer: Tokenizer, rng: random.Random) -> None:
        self._tokenizer = tokenizer
        self._rng = rng
        self._may_think = tokenizer.has_chat_template and tokenizer.template_mentions("enable_thinking")
        one, other = (self._render(text, {}) for text in "ab")
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        self.lead_in = [token for token, _ in shared]  # what comes before a user's first words

    def begin(self) -> tuple[str, list[int]]:
        """Some opening words, and the prompt that ends in them."""
        opener = self._rng.choice(OPENERS if self.lead_in else [each for each in OPENERS if each])
        return opener, self.lead_in + self._tokenizer.encode_fragment(opener)

    def prompt(self, question: str) -> list[int]:
        """Where reasoning can be switched, half of the answers have it."""
        return self._render(question, {"enable_thinking": self._rng.random() < 0.5} if self._may_think else {})

    def _render(self, text: str, variables: dict[str, bool]) -> list[int]:
        if not self._tokenizer.has_chat_template:
            return self._tokenizer.encode(text)
        return self._tokenizer.render([{"role": "user", "content": text}], variables)
