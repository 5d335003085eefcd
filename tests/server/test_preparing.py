"""The work before a request's first step has a budget, takes turns, and stops when its client leaves."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance
import pytest

from lookup import QueueFullError
from lookup.text.pacing import pace
from lookup_server.api import thread_pools
from tests.support.asking import CHAT, create, user
from tests.support.hosting import hosting
from tests.support.models import save_tiny_model
from tests.support.servers import wait_until

PASSWORD = {"type": "string", "pattern": "^(?=.*[A-Z]).{8,}$"}


def tools_with_unsupported_patterns():
    def parameters(tool):
        return {"type": "object", "properties": {f"p{n}": {**PASSWORD, "title": f"{tool}.{n}"} for n in range(10)}}

    tools = [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters(n)}} for n in range(20)]
    return {"messages": user("Hi"), "tools": tools, "tool_choice": "required", "max_tokens": 1}


class HeldValidation:
    """Each check of a grammar waits for a permit. A request is slow from its first one on."""

    def __init__(self, monkeypatch):
        self.calls = 0
        self.permits = threading.Semaphore(0)
        real = llguidance.LLMatcher

        def validate(source):
            self.calls += 1
            assert self.permits.acquire(timeout=60)
            return real.validate_grammar(source)

        members = {"__new__": lambda cls, *given, **named: real(*given, **named), "validate_grammar": validate}
        monkeypatch.setattr(llguidance, "LLMatcher", type("Held", (), members))
        monkeypatch.setattr("lookup.text.grammar._SECONDS_PER_CHARACTER", 1)


@pytest.fixture
def roomy(tmp_path):
    with hosting(save_tiny_model(tmp_path, "llama", settings={"max_position_embeddings": 2**17})) as server:
        yield server


def test_schemas_that_take_long_hold_up_nobody_and_stop_with_their_clients(roomy, monkeypatch):
    validation = HeldValidation(monkeypatch)
    with contextlib.ExitStack() as clients:
        for _ in range(20):
            clients.enter_context(roomy.connect()).request("POST", CHAT, json.dumps(tools_with_unsupported_patterns()))
        wait_until(lambda: roomy.models.thread_pools.num_workers == 20 and validation.calls)
        assert create(roomy, "Hi").usage.completion_tokens
    wait_until(lambda: not roomy.models.in_flight.open)
    validation.permits.release(100_000)
    wait_until(lambda: not roomy.models.thread_pools.num_workers)
    assert validation.calls == 1


def test_preparing_has_a_budget(roomy, monkeypatch):
    monkeypatch.setattr(thread_pools, "QUANTUM_SECONDS", 0)
    monkeypatch.setattr(thread_pools, "BUDGET_SECONDS", -1)
    status, text = roomy.request("POST", CHAT, tools_with_unsupported_patterns())
    assert (status, json.loads(text)["error"]["code"]) == (400, "request_too_complex")


def test_a_large_request_does_not_wait_for_the_end_of_a_batch_of_long_prompts(roomy, monkeypatch):
    """The batch is kept going for as long as the other takes."""
    tokenizer = roomy.engine.tokenizer
    done = threading.Event()
    started = threading.Event()
    encode = tokenizer.encode

    def endless(text, *arguments, **options):
        while text.startswith("batch") and not done.wait(0.001):
            started.set()
            pace()
        return encode(text[:10], *arguments, **options)

    monkeypatch.setattr(tokenizer, "encode", endless)
    batch = {"prompt": ["batch " * 70_000] * 16, "truncate_prompt_tokens": 5, "max_tokens": 1}
    with ThreadPoolExecutor(1) as clients:
        reply = clients.submit(roomy.request, "POST", "/v1/completions", batch)
        assert started.wait(60)
        assert roomy.request("POST", "/tokenize", {"prompt": "a" * 5_000_000})[0] == 200 and not reply.done()
        done.set()
        assert reply.result()[0] == 200


def test_slow_work_takes_turns_and_the_one_that_has_had_the_least_goes_first(monkeypatch):
    monkeypatch.setattr(thread_pools, "usable_cores", lambda: 2)
    order = []
    holding = threading.Event()
    queued = threading.Event()

    def first():
        pace(0.1)
        holding.set()
        assert queued.wait(60)

    def later(expected):
        assert holding.wait(60)
        pace(expected)
        order.append(expected)

    async def main():
        pools = thread_pools.ThreadPools()
        works = [first, *(lambda expected=expected: later(expected) for expected in (0.15, 0.05, 0.1))]
        tasks = [asyncio.create_task(pools.run(1, work, lambda: None)) for work in works]
        await asyncio.to_thread(wait_until, lambda: len(pools.slow_pool.waiters) == 3)
        queued.set()
        await asyncio.gather(*tasks)

    monkeypatch.setattr(thread_pools, "time", type("Clock", (), {"perf_counter": lambda: 0.0}))
    asyncio.run(main())
    assert order == [0.05, 0.1, 0.15]


def test_a_request_that_can_never_fit_in_memory_is_not_told_to_try_again(roomy, monkeypatch):
    monkeypatch.setattr("lookup_server.http.in_flight.BUDGET_BYTES", 2**21)
    status, text = roomy.request("POST", "/v1/completions", {"prompt": ["a" * 100_000] * 4})
    assert status == 413 and "MiB" in text and "again" not in text


def test_a_worker_that_cannot_start_gives_its_place_back(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async def main():
        pools, only_one_at_once = thread_pools.ThreadPools(), 2**21
        with monkeypatch.context() as patch, pytest.raises(QueueFullError):
            patch.setattr(threading.Thread, "start", refuse)
            await pools.run(only_one_at_once, lambda: 1, lambda: None)
        return await asyncio.wait_for(pools.run(only_one_at_once, lambda: 2, lambda: None), 60)

    assert asyncio.run(main()) == 2
