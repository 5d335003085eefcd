"""`PromptLookup` beside llama-cpp-python's `LlamaPromptLookupDecoding`, which must be installed."""

import argparse
import inspect
import timeit
from collections.abc import Callable

import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.suite import print_table
from lookup import PromptLookup
from lookup.models.download import fetch
from lookup.progress import silent
from lookup.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def microseconds(draft: Callable[[np.ndarray], np.ndarray], inputs: list[np.ndarray]) -> float:
    return min(timeit.repeat(lambda: [draft(tokens) for tokens in inputs], number=5, repeat=7)) / 5 / len(inputs) * 1e6


def main() -> None:
    tokenizer = Tokenizer(MODEL, fetch(MODEL, silent, weights=False), 2**20)
    text = np.array(tokenizer.encode(inspect.getsource(argparse)), np.intc)
    cases = {
        "32 repeating tokens": [np.tile(np.arange(4, dtype=np.intc), 8)] * 200,
        "64 unique tokens": [np.arange(64, dtype=np.intc)] * 200,
        "8,192 tokens of `argparse.py`, 200 windows": [text[start : start + 8192] for start in range(0, 8000, 40)],
    }
    ours, theirs, rows = PromptLookup(2, 10), LlamaPromptLookupDecoding(2, 10), []
    for name, inputs in cases.items():
        assert all(np.array_equal(ours(tokens), theirs(tokens)) for tokens in inputs), name
        fast, slow = microseconds(ours, inputs), microseconds(theirs, inputs)
        rows.append([name, f"{slow:.1f}", f"{fast:.1f}", f"{slow / fast:.0f}x"])
    print_table(["input", "llama-cpp-python µs", "ours µs", "ratio"], rows)


if __name__ == "__main__":
    main()
