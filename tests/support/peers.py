"""A stand-in for other people's OpenAI-compatible servers, with the quirks that could fool a benchmark."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OPENAI_FIELDS = {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}


@dataclass
class Peer:
    """Its answer is `tokens` times one letter, each a token."""

    tokens: int = 24
    letter: str = "a"
    per_chunk: int = 1
    token_seconds: float = 0.001
    usage_in_stream: bool = True
    usage_at_all: bool = True
    cached_tokens: int = 0
    fields: frozenset | None = None  # it refuses any others
    models: tuple = ("theirs",)
    key: str | None = None
    on_request: object = None  # may return a status, or "hang up", or "error event"
    url: str = ""
    requests: list = field(default_factory=list)
    authorizations: list = field(default_factory=list)

    @property
    def prompts(self):
        """Of the timed requests: the first is a warm-up."""
        return [body["messages"][0]["content"] for body in self.requests[1:] if body["stream"]]


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _start(self, status, content=None):
        self.send_response(status)
        self.end_headers()
        if content is not None:
            self.wfile.write(json.dumps(content).encode())

    def _event(self, **chunk):
        self.wfile.write(f": ping\r\n\r\ndata: {json.dumps(chunk)}\r\n\r\n".encode())

    def _admitted(self):
        peer, sent = self.server.peer, self.headers["Authorization"]
        peer.authorizations.append(sent)
        if refused := peer.key and sent != f"Bearer {peer.key}":
            self._start(401, {})
        return not refused

    def do_GET(self):
        if self._admitted():
            found = self.path == "/v1/models"
            self._start(200 if found else 404, {"data": [{"id": name} for name in self.server.peer.models]})

    def do_POST(self):
        peer, body = self.server.peer, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admitted():
            return
        if peer.fields and body.keys() - peer.fields:
            self._start(422, {"detail": f"Unexpected fields: {sorted(body.keys() - peer.fields)}"})
            return
        peer.requests.append(body)
        trouble = peer.on_request and peer.on_request(body)
        if type(trouble) is int:
            self._start(trouble, {"error": {"message": "That is too long."}})
        elif trouble == "error event":
            self._start(200)
            self._event(error="out of memory")
        elif trouble != "hang up":
            with contextlib.suppress(ConnectionError):
                self._answer(peer, body)

    def _answer(self, peer, body):
        tokens = min(peer.tokens, body["max_tokens"])
        usage = {
            "prompt_tokens": 10 + sum(len(message["content"]) for message in body["messages"]),
            "completion_tokens": tokens,
            "prompt_tokens_details": {"cached_tokens": peer.cached_tokens},
        }
        if not body["stream"]:
            self._start(200, {"usage": usage if peer.usage_at_all else None})
            return
        self._start(200)
        self._event(choices=[{"delta": {"role": "assistant", "content": ""}}])
        for start in range(0, tokens, peer.per_chunk):
            size = min(peer.per_chunk, tokens - start)
            time.sleep(size * peer.token_seconds)
            self._event(choices=[{"delta": {"content": peer.letter * size}}])
        self._event(choices=[{"delta": {}, "finish_reason": "length" if tokens == body["max_tokens"] else "stop"}])
        if peer.usage_in_stream and peer.usage_at_all:
            self._event(choices=[], usage=usage)
        self.wfile.write(b"data: [DONE]\r\n\r\n")


@contextlib.contextmanager
def running(peer):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.peer, peer.url = peer, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield peer
        finally:
            server.shutdown()
