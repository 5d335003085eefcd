"""transformers' `generate` behind a chat route, so that it is raced as the other peers are.

`transformers serve` can't stream the several tokens that a step of prompt lookup gives. This file needs only torch and
transformers, because it runs in the peers' environment.
"""

import argparse
import json
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

DTYPES = ("float32", "bfloat16")


class Streamer:
    """`generate` hands it the prompt, and then each step's tokens."""

    def __init__(self, tokenizer: Any, send: Callable[[str], None]) -> None:
        self._tokenizer, self._send, self._sent, self._started = tokenizer, send, 0, False
        self.tokens: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        if self._started:
            self.tokens += tokens.flatten().tolist()
            text = self._tokenizer.decode(self.tokens, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
            self._send(text[self._sent :])
            self._sent = len(text)
        self._started = True

    def end(self) -> None:
        pass


def faster_dtype(name: str) -> str:
    def seconds(dtype: str) -> float:
        model, times = AutoModelForCausalLM.from_pretrained(name, dtype=dtype), []
        for length, tokens in ((2, 2), (32, 6)):  # The first warms it up.
            start = time.perf_counter()
            model.generate(torch.full((1, length), 100), do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
            times.append(time.perf_counter() - start)
        return times[-1]

    return min(DTYPES, key=seconds)


def serve(name: str, dtype: str, port: int, image_edge: int | None = None) -> None:
    if image_edge:
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        tokenizer = AutoProcessor.from_pretrained(name, size={"longest_edge": image_edge})
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(name)

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = tokenizer.apply_chat_template(
                body["messages"], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
            self.send_response(200)
            self.end_headers()
            streamer = Streamer(tokenizer, lambda text: self._event(choices=[{"delta": {"content": text}}]))
            model.generate(
                **prompt,
                do_sample=False,
                max_new_tokens=body["max_tokens"],
                prompt_lookup_num_tokens=body.get("prompt_lookup_num_tokens"),
                streamer=streamer,
            )
            reason = "length" if len(streamer.tokens) >= body["max_tokens"] else "stop"
            usage = {"prompt_tokens": prompt["input_ids"].shape[1], "completion_tokens": len(streamer.tokens)}
            self._event(choices=[{"delta": {}, "finish_reason": reason}], usage=usage)

        def _event(self, **chunk: Any) -> None:
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", choices=DTYPES, help="Without it, the faster one is printed, and nothing is served.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--image-edge", type=int, help="For a model that sees: the size that pictures are scaled to.")
    args = parser.parse_args()
    if args.dtype:
        serve(args.model, args.dtype, args.port, args.image_edge)
    else:
        print(faster_dtype(args.model))


if __name__ == "__main__":
    main()
