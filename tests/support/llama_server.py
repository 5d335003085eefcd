"""A program that stands in for llama-server or ik_llama.cpp's. It takes only their flags, and logs what it is asked."""

import argparse
import json
import os
import sys
from http.server import ThreadingHTTPServer
from pathlib import Path

from tests.support.peers import Handler, Peer


def main(logs):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--version", action="version", version="version: 0 (stand-in)")
    for flag in ("-m", "-md", "--host", "--fit", "--webui", "--spec-draft-n-max", "--slot-save-path"):
        parser.add_argument(flag)
    parser.add_argument("--spec-type", action="append")
    for flag in ("--port", "-t", "-np", "-c", "--cache-ram", *(f"--spec-ngram-simple-size-{each}" for each in "nm")):
        parser.add_argument(flag, type=int)
    for flag in ("--offline", "--no-ui", "--spec-default", "--log-disable", "--jinja", "-rtr"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    if not Path(args.m).read_bytes().startswith(b"GGUF"):
        sys.exit("failed to load model")
    loading = iter([True, True])
    slot = {"prompt": ""}

    class Loading(Handler):
        def do_GET(self):
            self._start(503 if next(loading, False) else 200, {})

        def do_POST(self):
            if next(loading, False):
                self._start(503, {})
            elif self.path.startswith("/slots/0"):
                self._move_slot()
            else:
                super().do_POST()

        def _move_slot(self):
            file = Path(
                args.slot_save_path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))["filename"]
            )
            if self.path.endswith("action=save"):
                file.write_text(slot["prompt"])
            else:
                slot["prompt"] = file.read_text()
            self._start(200, {})

    def log(body):
        prompt = "".join(message["content"] for message in body["messages"])
        if args.rtr and "fatal" in prompt:
            print("an assertion failed", flush=True)
            os._exit(7)
        shared = os.path.commonprefix([slot["prompt"], prompt])  # noqa: RUF071 (They are not paths.)
        peer.cached_tokens = len(shared) if body["cache_prompt"] else 0
        slot["prompt"] = prompt
        with (Path(logs) / f"{args.port}.jsonl").open("a") as file:
            file.write(json.dumps({"flags": vars(args), **body}) + "\n")
        peer.letter = "Round and round it goes. " if "circles" in body["messages"][0]["content"] else "a"

    peer = Peer(on_request=log)
    with ThreadingHTTPServer((args.host, args.port), Loading) as server:
        server.peer = peer
        server.serve_forever()
