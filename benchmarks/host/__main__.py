"""The real server, scheduler, drafter and CUDA input buffers over HTTP, with a simulated device. It needs no GPU."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.host.device import NODE_SECONDS, STEP_SECONDS
from benchmarks.host.load import Case, rates
from benchmarks.suite import print_table
from benchmarks.tiny import write_tiny_model
from lookup_server.bench.own_server import run_server

CASES = (
    Case(1),
    Case(64),
    Case(1, padding=4096, repetition_penalty=1.05),
    Case(64, padding=4096, repetition_penalty=1.05),
    Case(1, hybrid=True),
    Case(64, padding=4096, repetition_penalty=1.05, hybrid=True),
)
# The sizes that the input buffers and the token counts depend on are those of Llama 3.1 8B.
SHAPE: dict[str, Any] = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
HYBRID_SHAPE = {
    **SHAPE,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}


def measure(cases: list[Case], shape: dict[str, Any], seconds: float) -> list[list[str]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.host.device", str(write_tiny_model(Path(folder), **shape))]
        with run_server(command) as (endpoint, _):
            for case in cases:
                rate = rates(endpoint, case, seconds)
                busy = rate["lookup_device_busy_seconds_total"]
                tokens = rate["lookup_generation_tokens_total"]
                per_step = 1 + rate["lookup_spec_decode_num_accepted_tokens_total"] / rate["lookup_decode_steps_total"]
                rows.append([case.name, f"{100 * busy:.1f}", f"{tokens:.0f}", f"{per_step:.2f}"])
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of each case")
    seconds = parser.parse_args(arguments).seconds
    rows = []
    for hybrid, shape in ((False, SHAPE), (True, HYBRID_SHAPE)):
        if cases := [case for case in CASES if case.hybrid == hybrid]:
            rows += measure(cases, shape, seconds)
    print(f"SIMULATED: the device takes {STEP_SECONDS * 1e3:g} ms a step, and {NODE_SECONDS * 1e3:g} ms a node.\n")
    print_table(["Streams", "Device busy, %", "Tokens/s", "Tokens a step"], rows)


if __name__ == "__main__":
    main()
