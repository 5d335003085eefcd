"""What a shutdown does about clients that don't cooperate."""

import contextlib
import json
import logging
import signal
import socket

import pytest

from tests.support.asking import CHAT, user
from tests.support.hosting import hosting
from tests.support.servers import wait_until


@pytest.mark.parametrize("stream", [True, False])
def test_sigterm_with_clients_that_never_read_or_never_finish_leaves_a_clean_log(tiny, monkeypatch, caplog, stream):
    monkeypatch.setattr("lookup_server.http.listen.DRAIN_SECONDS", 0)
    caplog.set_level(logging.INFO, "lookup_server")
    body = {"messages": user("Hi"), "stream": stream, "ignore_eos": True, "n": 4, "logprobs": True, "top_logprobs": 20}
    with contextlib.ExitStack() as clients, hosting(tiny()) as server:
        [listener] = server.http.servers[0].sockets
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**12)
        reader = clients.enter_context(server.connect())
        reader.request("POST", CHAT, json.dumps(body))
        writer = clients.enter_context(server.connect())
        writer.request("POST", CHAT, "{", {"Content-Length": "100"})
        wait_until(lambda: any(each.flow.write_paused for each in list(server.http.server_state.connections)))
        server.http.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: not server.http.server_state.tasks)
    assert [record.getMessage() for record in caplog.records if record.levelno > logging.INFO] == []
    assert sum(f"POST {CHAT}" in line for line in caplog.messages) == 2
