"""A real server's peak resident memory, against its weights' size plus the KV in use. Linux only."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import openai

from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.progress import silent
from lookup.runners.cpu.runner import kv_cache_spec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    model = parser.parse_args().model
    checkpoint, options = open_model(model, EngineOptions(device="cpu"), silent)
    each = kv_cache_spec(checkpoint, checkpoint.describe(), options)
    weights = sum(file.stat().st_size for file in checkpoint.files)

    command, start = (
        [sys.executable, "-m", "lookup_server", "serve", model, "--port", "0", "--device", "cpu"],
        time.monotonic(),
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stdout or () if line.startswith("Serving"))
            print(f"Started in {time.monotonic() - start:.1f} s")
            client = openai.OpenAI(base_url=url, api_key="unused")
            question = "Summarise: " + " ".join(f"Item {number} is in stock." for number in range(60))
            usage = client.chat.completions.create(
                model=client.models.list().data[0].id, messages=[{"role": "user", "content": question}], max_tokens=32
            ).usage
            [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{server.pid}/status").read_text())
        finally:
            server.terminate()
    assert usage
    kv = usage.total_tokens * (each.slot_bytes + each.window_slot_bytes) + each.state_bytes
    print(
        f"Peak {int(peak) * 1024 / 1e9:.2f} GB = weights {weights / 1e9:.2f} + KV of {usage.total_tokens} tokens",
        end="",
    )
    print(f" {kv / 1e9:.2f} + the rest {(int(peak) * 1024 - weights - kv) / 1e9:.2f}")


if __name__ == "__main__":
    main()
