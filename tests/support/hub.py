"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT, OLD_COMMIT = "a" * 40, "0" * 40  # of main, and of the tag `old`


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, repos = unquote(urlsplit(self.path).path), self.server.repos
        about = re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree/\w+|/revision/\w+)?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.*)", path)
        commit = OLD_COMMIT if re.search(f"/(old|{OLD_COMMIT})(/|$)", path) else self.server.commit
        if (files := repos.get((about or file or "  ")[1])) is None:
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif re.search("/(revision|tree|resolve)/unknown", path):
            self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif file and self.server.gated:
            self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        elif about and "tree" in (about[2] or ""):
            entries = [{"type": "file", "path": n, "size": len(data), "oid": _hash(data)} for n, data in files.items()]
            self._send(200, json.dumps(entries).encode())
        elif about:
            info = {"id": about[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self._send(200, json.dumps(info).encode())
        elif file[2] in files:
            self.server.downloads += [file[2]] * (self.command == "GET")
            self._send(200, files[file[2]], {"ETag": _hash(files[file[2]]), "X-Repo-Commit": commit})
        else:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def _hash(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def mock_hub(repos):
    """`repos` has each repo's files by their names. The server has a `url`, and a list of its `downloads`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repos, server.downloads, server.url = repos, [], f"http://127.0.0.1:{server.server_port}"
        server.commit, server.gated = COMMIT, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
