"""The engine in a process of its own, as it is on a GPU."""

import json
import signal

import openai
import psutil
import pytest

from tests.support.answers import answer
from tests.support.asking import agreed, create, user
from tests.support.servers import run_lookup, serving, wait_until

APART = ("--engine-process", "on", "--threads", 1)
LONG = {"extra": {"ignore_eos": True}, "max_tokens": 400, "n": 64, "stream": True}


def gone(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


def test_it_answers_as_one_process_does_and_a_terminals_signal_drains_both(tiny, start_engine, tmp_path):
    with serving(tiny(), *APART, "--history", tmp_path / "history") as server:
        family = psutil.Process(server.process.pid).children()
        empty = (tmp_path / "history").stat().st_size
        [choice] = agreed(server, logprobs=True, top_logprobs=2)
        engine = start_engine()
        assert choice["content"] == answer(engine, engine.render(user("Hi")), max_tokens=32, ignore_eos=False).text
        assert json.loads(agreed(server, extra={"guided_choice": ["1", "2"]})[0]["content"]) in (1, 2)
        with pytest.raises(openai.BadRequestError, match="grammar"):
            create(server, "Hi", extra={"grammar": "start: ("})
        create(server, "Hi", "off", **LONG).close()
        server.wait_until_idle()
        assert server.metric("request_success_total", finished_reason="abort") > 0

        stream = create(server, "Hi", **LONG | {"n": 1})
        for process in [server.process, *family]:
            process.send_signal(signal.SIGINT)
        assert list(stream)[-1].choices[0].finish_reason == "length" and server.process.wait(60) == 0
        assert "Traceback" not in server.log and (tmp_path / "history").stat().st_size > empty
        wait_until(lambda: gone(family))


def test_the_death_of_the_engine_fails_the_streams_and_ends_the_server(tiny):
    with serving(tiny(), *APART) as server:
        family = psutil.Process(server.process.pid).children()
        stream = create(server, "Hi", "off", **LONG)
        max(family, key=lambda each: each.memory_info().rss).kill()
        with pytest.raises(openai.APIError, match="ended with status -9"):
            list(stream)
        assert server.process.wait(60) == 1
        wait_until(lambda: gone(family))


def test_the_death_of_the_server_leaves_no_orphan(tiny):
    with serving(tiny(), *APART) as server:
        family = psutil.Process(server.process.pid).children()
        assert not gone(family)
        with create(server, "Hi", "off", **LONG):
            server.process.kill()
        wait_until(lambda: gone(family))


def test_a_failed_start_gives_its_reason(tiny):
    result = run_lookup("serve", tiny(), *APART, "--port", 0, "--max-model-len", 513)
    assert result.returncode == 1 and "context of 512 tokens" in result.stderr and "Traceback" not in result.stderr
