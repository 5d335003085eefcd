"""A stream that has fallen behind reads its outputs together, and writes them as one chunk."""

import asyncio

import pytest

from lookup import Output, Token
from lookup_server.api.backlog import Backlog, Pacer
from lookup_server.http.sse import EventTemplate, event


def output(token, finish_reason=None):
    return Output(choice=0, tokens=(Token(id=token),), finish_reason=finish_reason)


def test_choices_take_turns_and_each_gets_its_outputs_in_order():
    async def drained():
        backlog = Backlog(Pacer())
        for token in range(70):
            backlog.put(0, output(token))
        backlog.put(1, output(7))
        return [(choice, [each.tokens[0].id for each in outputs]) for choice, outputs in iter(backlog.take, None)]

    assert asyncio.run(drained()) == [(0, [0]), (1, [7]), (0, [*range(1, 65)]), (0, [*range(65, 70)])]


def test_only_outputs_between_the_first_and_the_last_wait_for_the_pacer():
    async def woken_at_once():
        backlog = Backlog(Pacer())
        woken = []
        for each in (output(1), output(2), output(3, "stop")):
            waiter = backlog.wait()
            backlog.put(0, each)
            woken.append(waiter.done())
            await waiter
            assert backlog.take() == (0, [each])
        return woken

    assert asyncio.run(woken_at_once()) == [True, False, True]


@pytest.mark.parametrize("text", ["plain", '"\\\n\0', "你好 🦜", "\u2028\x85\ud800"])
def test_a_template_writes_the_same_bytes_as_the_encoder(text):
    def chunk(content):
        return {"model": "é", "choices": [{"delta": {"content": content}, "finish_reason": None}]}

    assert EventTemplate(chunk).fill(text) == event(chunk(text))
