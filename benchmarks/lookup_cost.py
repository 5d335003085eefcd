"""The cost of updating the drafter with one token and drafting ten. It needs llama-cpp-python, for comparison."""

import argparse
import functools
import statistics
import sysconfig
import time
import timeit
from pathlib import Path

import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.suite import print_table
from lookup.engine.params import CPU_MODEL
from lookup.offline.tokenizer import backend_of, open_tokenizer
from lookup.progress import silent
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.draft import Draft, Source
from lookup.spec_decode.ngram.corpus import open_corpus
from lookup.spec_decode.ngram.history import History
from lookup.spec_decode.proposers.recycling import RecyclingProposer
from lookup.spec_decode.speculator import DraftState, Speculator

CONTEXTS = (1024, 8192, 131072)
STEPS, NODES, ROUNDS = 400, 10, 7
HISTORY_TOKENS = 100_000


def warm_knowledge(text: np.ndarray, vocab_size: int, corpus: Path | None) -> Speculator:
    """Every source is in use. The text's own next tokens stand in for a model's logits."""
    speculator = default_speculator(vocab_size, History(), open_corpus(corpus).index if corpus else None)
    logprobs = np.tile(np.log(0.5 ** np.arange(1, 9, dtype=np.float32)), (51, 1))
    following = np.lib.stride_tricks.sliding_window_view(text[1:], 8).astype(np.int64)
    for start in range(0, HISTORY_TOKENS, 50):
        drafter, answer = DraftState(speculator, text[start : start + 1]), text[start + 1 : start + 51]
        drafter.accept(answer)
        drafter.report(text[: start + 1], Draft.chain(answer, Source.CONTEXT), following[start : start + 51], logprobs)
        drafter.finish()
    seen = text[:HISTORY_TOKENS]
    bigrams = speculator.proposer(RecyclingProposer).bigrams
    bigrams["tokens"][seen] = following[:HISTORY_TOKENS]
    bigrams["shares"][seen] = np.exp(logprobs[0])
    return speculator


def ours(speculator: Speculator, text: np.ndarray, start: int, end: int) -> float:
    drafter, drafted, began = DraftState(speculator, text[start:end]), 0, time.perf_counter()
    for position in range(end, end + STEPS):
        drafter.accept(text[position : position + 1])
        drafted += len((proposal := drafter.propose(NODES, NODES, 0.0)).first(len(proposal.probabilities)))
    return (time.perf_counter() - began) / drafted * NODES * 1e6


def theirs(text: np.ndarray, start: int, end: int) -> float:
    lookup, began = LlamaPromptLookupDecoding(2, NODES), time.perf_counter()
    for position in range(end, end + STEPS, 10):
        lookup(text[start:position])
    return (time.perf_counter() - began) / STEPS * 10 * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, nargs="*", help="corpus files to open; the first is also drafted from")
    corpora = parser.parse_args().corpora
    backend = backend_of(open_tokenizer(CPU_MODEL, silent)[0])
    sources = [file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:60]]
    text = np.concatenate([encoding.ids for encoding in backend.encode_batch(sources)], dtype=np.int32)
    kinds = [warm_knowledge(text, backend.get_vocab_size(), corpus) for corpus in (None, *corpora[:1])]

    # Each round drafts along new text, which is the same for every length of context.
    times = np.empty((ROUNDS, len(CONTEXTS), 1 + len(kinds)))
    for turn, row in np.ndindex(ROUNDS, len(CONTEXTS)):
        end = HISTORY_TOKENS + max(CONTEXTS) + 5000 * turn
        start = end - CONTEXTS[row]
        times[turn, row] = [theirs(text, start, end), *(ours(speculator, text, start, end) for speculator in kinds)]
    rows = [
        [f"{context:,}", f"{peer:.0f}", *(f"{each:.1f} ({each / NODES:.2f} a token)" for each in own)]
        for context, (peer, *own) in zip(CONTEXTS, np.median(times, axis=0), strict=True)
    ]
    print_table(["context", "llama-cpp-python µs", "ours µs", "with the corpus"][: 2 + len(kinds)], rows)
    for corpus in corpora:
        seconds = statistics.median(timeit.repeat(functools.partial(open_corpus, corpus), number=1, repeat=200))
        print(f"Opening a corpus of {open_corpus(corpus).tokens:,} tokens: {seconds * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
