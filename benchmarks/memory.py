"""A real server's resident memory after one-off prompts and then a long conversation, beside its weights and KV.

Linux only.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openai

from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.progress import silent
from lookup.runners.cpu.runner import kv_cache_spec

PROMPT_TOKENS = 1000
TURNS = 10


def resident(pid: int) -> str:
    status = Path(f"/proc/{pid}/status").read_text()
    now, peak = (int(re.findall(rf"{name}:\s*(\d+) kB", status)[0]) * 1024 / 1e9 for name in ("VmRSS", "VmHWM"))
    return f"{now:.2f} GB, peak {peak:.2f}"


def run_workload(client: openai.OpenAI, pid: int, prompts: int, conversation_tokens: int) -> None:
    model = client.models.list().data[0].id
    random = np.random.default_rng(0)

    def cached_tokens(prompt: np.ndarray) -> int:
        usage = client.completions.create(model=model, prompt=prompt.tolist(), max_tokens=8).usage
        assert usage and usage.prompt_tokens_details
        return usage.prompt_tokens_details.cached_tokens or 0

    for _ in range(prompts):
        cached_tokens(random.integers(1000, 20000, PROMPT_TOKENS))
    print(f"After {prompts} prompts of {PROMPT_TOKENS:,} tokens: {resident(pid)}")
    conversation = random.integers(1000, 20000, conversation_tokens)
    for turn in range(1, TURNS + 1):
        cached_tokens(conversation[: conversation_tokens * turn // TURNS])
    print(f"After a conversation of {conversation_tokens:,} tokens: {resident(pid)}")
    cached_tokens(random.integers(1000, 20000, 100))
    cached = cached_tokens(np.append(conversation, conversation[:50]))
    print(f"After another request, its next turn finds {cached:,} tokens cached: {resident(pid)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--conversation-tokens", type=int, default=8000)
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    checkpoint, options = open_model(
        args.model, EngineOptions(device="cpu", kv_cache_dtype=args.kv_cache_dtype), silent
    )
    spec = kv_cache_spec(checkpoint, checkpoint.describe(), options)
    weights = sum(file.stat().st_size for file in checkpoint.files)
    kv = args.conversation_tokens * (spec.slot_bytes + spec.window_slot_bytes) + spec.state_bytes
    print(f"The weights take {weights / 1e9:.2f} GB, and the conversation's KV {kv / 1e9:.2f}")

    flags = ["--port=0", "--device=cpu", "--no-bigram-table", f"--kv-cache-dtype={args.kv_cache_dtype}"]
    command = [sys.executable, "-m", "lookup_server", "serve", args.model, *flags]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stdout or () if line.startswith("Serving"))
            print(f"Started in {time.monotonic() - start:.1f} s: {resident(server.pid)}")
            client = openai.OpenAI(base_url=url, api_key="unused")
            run_workload(client, server.pid, args.prompts, args.conversation_tokens)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
