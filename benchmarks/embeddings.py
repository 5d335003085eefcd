"""Embeds texts of mixed lengths over HTTP, against `SentenceTransformer.encode` in process and llama-server.

Then it times a chat stream alone, and beside a bulk embedding job in the same server.

    python -m benchmarks.embeddings --llama-server PROGRAM --gguf all-MiniLM-L6-v2-F16.gguf
"""

import argparse
import base64
import functools
import json
import statistics
import sys
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peer_servers import Peer, Servers
from lookup.host import usable_cores
from lookup_server.bench.entrant import Entrant

_OURS = "lookup"
_LIBRARY = "sentence-transformers"
_MEDIAN_TOKENS = 50
_LLAMA_SLOTS = (1, 8)  # It batches the texts of several slots, which costs it more attention.
_SINGLE_CLIENTS = 8


def mixed_texts(tokenizer: Any, count: int, most_tokens: int) -> list[str]:
    """Passages of this project's manual. Their lengths are log-normal, from a query's to the model's limit."""
    words = " ".join(file.read_text() for file in sorted((Path(__file__).parents[1] / "docs").glob("*.md"))).split()
    random = np.random.default_rng(0)
    texts = []
    for tokens in np.clip(random.lognormal(np.log(_MEDIAN_TOKENS), 0.9, count), 4, most_tokens - 8).astype(int):
        first = random.integers(len(words) - tokens)
        passage = " ".join(words[first : first + tokens])
        spans = tokenizer(passage, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        texts.append(passage[: spans["offset_mapping"][:tokens][-1][1]])
    return texts


def post(entrant: Entrant, route: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(
        f"{entrant.endpoint.url}/{route}", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)


def embed(entrant: Entrant, texts: list[str]) -> np.ndarray:
    """In base64, as the OpenAI SDK asks for it."""
    with post(entrant, "embeddings", {"input": texts, "encoding_format": "base64"}) as response:
        items = json.load(response)["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


def embed_singly(entrant: Entrant, texts: list[str]) -> np.ndarray:
    with ThreadPoolExecutor(_SINGLE_CLIENTS) as clients:
        return np.concatenate(list(clients.map(lambda text: embed(entrant, [text]), texts)))


def chat_rate(entrant: Entrant, tokens: int) -> float:
    """Tokens a second after the first. The server has speculation off, so every run does the same work."""
    body = {
        "messages": [{"role": "user", "content": "Write a long story about a lighthouse."}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
    }
    with post(entrant, "chat/completions", body) as response:
        chunks = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        times = [time.perf_counter() for chunk in chunks if any(c["delta"].get("content") for c in chunk["choices"])]
    return (tokens - 1) / (times[-1] - times[0])


def beside_bulk_job(entrant: Entrant, texts: list[str], tokens: int) -> tuple[float, float]:
    """The chat's tokens a second, and the job's texts a second. Two clients keep the embedder busy throughout."""
    started = threading.Event()
    done = threading.Event()
    groups = [texts[first : first + 32] for first in range(0, len(texts), 32)]
    finished: list[tuple[float, int]] = []

    def job() -> None:
        try:
            while not done.is_set():
                group = groups[len(finished) % len(groups)]
                embed(entrant, group)
                finished.append((time.perf_counter(), len(group)))
                started.set()
        finally:
            started.set()

    with ThreadPoolExecutor(2) as clients:
        jobs = [clients.submit(job) for _ in range(2)]
        started.wait()
        start = time.perf_counter()
        try:
            rate = chat_rate(entrant, tokens)
        finally:
            end = time.perf_counter()
            done.set()
        for each in jobs:
            each.result()
    return rate, sum(count for moment, count in finished if start < moment <= end) / (end - start)


def peers(args: argparse.Namespace) -> list[Peer]:
    flags = ("--device", "cpu", "--threads", str(args.threads), "--speculation", "off", "--no-bigram-table")
    result = [Peer(_OURS, (sys.executable, "-m", "lookup_server", "serve", args.chat_model, args.model, *flags), ())]
    for slots in _LLAMA_SLOTS if args.llama_server else ():
        settings = f"--embeddings --host 127.0.0.1 --offline --no-ui -t {args.threads} -np {slots} -c {512 * slots}"
        result.append(Peer(f"llama-server -np {slots}", (args.llama_server, "-m", args.gguf, *settings.split()), ()))
    return result


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-server", help="the program")
    parser.add_argument("--gguf", help="the same embedder, for llama-server")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--chat-tokens", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    return args


def main() -> None:
    args = parse_arguments()
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(args.threads)
    library: Any = SentenceTransformer(args.model, device="cpu")
    texts = mixed_texts(library.tokenizer, args.texts, min(library.max_seq_length, 512))
    lengths = [len(ids) for ids in library.tokenizer(texts)["input_ids"]]
    print(
        f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all; {args.threads} threads"
    )

    rates: dict[str, list[float]] = defaultdict(list)
    vectors: dict[str, np.ndarray] = {}
    chats = []

    def run(name: str, work: Callable[[list[str]], np.ndarray]) -> None:
        work(texts[:4])
        start = time.perf_counter()
        vectors[name] = work(texts)
        rates[name].append(len(texts) / (time.perf_counter() - start))

    with Servers(args.threads) as servers:
        entrants = servers.start(peers(args), args.model, {})
        if servers.failures:
            sys.exit("\n".join(servers.failures))
        for _ in range(args.rounds):
            run(f"{_LIBRARY}, in process", library.encode)
            for entrant in entrants:
                with servers.awake(entrant):
                    run(f"{entrant.name}, one request", functools.partial(embed, entrant))
                    run(
                        f"{entrant.name}, {_SINGLE_CLIENTS} clients of one text",
                        functools.partial(embed_singly, entrant),
                    )
        with servers.awake(entrants[0]):
            chat_rate(entrants[0], 8)
            for _ in range(args.rounds):
                alone = chat_rate(entrants[0], args.chat_tokens)
                chats.append((alone, *beside_bulk_job(entrants[0], texts, args.chat_tokens)))

    reference = f"{_LIBRARY}, in process"
    print("\n| Embedder | Texts/s, median (range) | Against the library | Largest difference |\n|---|---|---|---|")
    for name, each in rates.items():
        median = statistics.median(each)
        ratio = median / statistics.median(rates[reference])
        difference = np.abs(vectors[name] - vectors[reference]).max()
        print(f"| {name} | {median:.0f} ({min(each):.0f} to {max(each):.0f}) | {ratio:.2f} | {difference:.0e} |")
    alone, beside, bulk = np.median(chats, axis=0)
    print(f"\nA chat stream: {alone:.1f} tokens/s alone, and {beside:.1f} ({beside / alone:.0%}) beside a bulk job.")
    print(f"That job embedded {bulk:.0f} texts/s meanwhile.")


if __name__ == "__main__":
    main()
