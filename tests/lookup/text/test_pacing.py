"""Rendering and tokenizing can be paused and stopped between their pieces."""

import contextlib
import itertools

import pytest

from lookup import RequestError
from lookup.text.pacing import PACER
from lookup.text.tokenizer import Tokenizer
from tests.support.asking import user


class GoneError(Exception):
    pass


@contextlib.contextmanager
def stopped_at(last):
    """The pacer raises only once, so an error that is swallowed is lost."""
    calls = itertools.count(1)

    def pacer(seconds):
        if next(calls) == last:
            raise GoneError

    token = PACER.set(pacer)
    try:
        yield
    finally:
        PACER.reset(token)


@pytest.mark.parametrize(
    "inner",
    [
        "{% for b in messages %}{% if b.role == 'tool' %}x{% endif %}{% endfor %}",
        "{% for b in messages %}{% if b['role'] == 'tool' %}x{% endif %}{% endfor %}",
        "{{ messages | selectattr('role', 'eq', 'tool') | join }}",
    ],
)
def test_a_template_is_stopped_within_its_loops_and_is_not_blamed(tiny, inner):
    template = "{% for a in messages %}" + inner + "{% endfor %}{{ raise_exception('It ran to its end') }}"
    tokenizer = Tokenizer("tiny", tiny(), 512, template)
    with stopped_at(5000), pytest.raises(GoneError):
        tokenizer.render(user("Hi") * 100, {})
    with pytest.raises(RequestError, match="rejected the conversation: It ran to its end"):
        tokenizer.render(user("Hi") * 100, {})


def test_what_is_learnt_of_a_template_does_not_depend_on_the_request_that_asked(tiny):
    tokenizer = Tokenizer("tiny", tiny(), 512)
    tokenizer.render(user("Hi"), {})
    with stopped_at(2):
        assert "Hi" in tokenizer.try_template(user("Hi"))


def test_tokenizing_is_stopped_between_prompts_windows_and_marked_tokens(tiny):
    tokenizer = Tokenizer("tiny", tiny(), 2**14)
    tokenizer._window = 2**14
    escaper = tokenizer.escaper()
    with stopped_at(3), pytest.raises(GoneError):
        for _ in range(3):
            tokenizer.encode("Hi")
    with stopped_at(3), pytest.raises(GoneError):
        tokenizer.encode("word " * 30_000)
    with stopped_at(250), pytest.raises(GoneError):
        tokenizer.encode_marked(escaper.mark("<|im_end|>" * 100), escaper)
