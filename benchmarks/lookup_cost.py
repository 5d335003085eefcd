"""The cost of updating the drafter with one token and drafting ten.

It times the two calls that the decode loop makes, which include the budget, and the same through `DraftState`'s
methods, as `lookup replay` uses them. If llama-cpp-python is installed, its lookup is timed too.
"""

import argparse
import functools
import importlib.util
import statistics
import sysconfig
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.suite import print_table
from lookup.engine.params import CPU_MODEL
from lookup.limits import MAX_DRAFT_NODES
from lookup.offline.tokenizer import backend_of, open_tokenizer
from lookup.progress import silent
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.draft import NODE_FIELDS, Draft, Source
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


def engine_calls(speculator: Speculator, text: np.ndarray, start: int, end: int) -> float:
    """Nodes cost nothing here, so the budget takes the whole tree."""
    drafter = DraftState(speculator, text[start:end])
    costs = StepCosts(np.ones(2 + NODES), learns=False)
    states, counts, max_depths, contexts, sizes = np.array([[drafter.address], [1], [NODES], [end - start], [0]])
    drafts = np.empty((1, NODE_FIELDS, MAX_DRAFT_NODES), np.int32)
    steps = list(text[end : end + STEPS, None])
    drafted = 0
    began = time.perf_counter()
    for tokens in steps:
        if speculator.observe(states, counts, tokens):
            drafter.refresh()
        speculator.draft(costs, 1, 0, 0, NODES, True, states, max_depths, contexts, drafts, sizes)
        drafted += sizes.item()
    return (time.perf_counter() - began) / drafted * NODES * 1e6


def draft_state_methods(speculator: Speculator, text: np.ndarray, start: int, end: int) -> float:
    drafter, drafted, began = DraftState(speculator, text[start:end]), 0, time.perf_counter()
    for position in range(end, end + STEPS):
        drafter.accept(text[position : position + 1])
        drafted += len((proposal := drafter.propose(NODES, NODES, 0.0)).first(len(proposal.probabilities)))
    return (time.perf_counter() - began) / drafted * NODES * 1e6


def theirs(text: np.ndarray, start: int, end: int) -> float:
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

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
    warm = functools.partial(warm_knowledge, text, backend.get_vocab_size())
    entrants: dict[str, Callable[[np.ndarray, int, int], float]] = {
        "the engine's calls, µs": functools.partial(engine_calls, warm(None)),
        "DraftState's methods": functools.partial(draft_state_methods, warm(None)),
    }
    if corpora:
        entrants["the engine's calls, with the corpus"] = functools.partial(engine_calls, warm(corpora[0]))
    if importlib.util.find_spec("llama_cpp"):
        entrants["llama-cpp-python"] = theirs

    # Each round drafts along new text, which is the same for every length of context.
    times = np.empty((ROUNDS, len(CONTEXTS), len(entrants)))
    for turn, row in np.ndindex(ROUNDS, len(CONTEXTS)):
        end = HISTORY_TOKENS + max(CONTEXTS) + 5000 * turn
        times[turn, row] = [entrant(text, end - CONTEXTS[row], end) for entrant in entrants.values()]
    rows = [
        [f"{context:,}", *(f"{each:.1f} ({each / NODES:.2f} a token)" for each in medians)]
        for context, medians in zip(CONTEXTS, np.median(times, axis=0), strict=True)
    ]
    print_table(["context", *entrants], rows)
    for corpus in corpora:
        seconds = statistics.median(timeit.repeat(functools.partial(open_corpus, corpus), number=1, repeat=200))
        print(f"Opening a corpus of {open_corpus(corpus).tokens:,} tokens: {seconds * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
