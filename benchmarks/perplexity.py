"""A model's perplexity on one text, with each type of KV cache."""

import argparse
import math
import statistics
from pathlib import Path

from benchmarks.suite import print_table
from lookup import Engine, EngineOptions, SamplingParams
from lookup.engine.params import CPU_MODEL


def logprobs(engine: Engine, text: str, tokens: int, context: int) -> list[float]:
    """Of the text's first tokens, cut into contexts. The first token of each has none."""
    ids = engine.encode(text)[:tokens]
    if len(ids) < tokens:
        raise SystemExit(f"The text has only {len(ids)} tokens. Lower --tokens.")
    params = SamplingParams(max_tokens=0, prompt_logprobs=True, logprobs=0)
    return [
        token.logprob
        for start in range(0, tokens, context)
        for output in engine.generate(ids[start : start + context], params)
        for token in output.prompt_logprobs
        if token.logprob is not None
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of prose")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--context", type=int, default=2000)
    parser.add_argument("--kv-cache-dtypes", nargs="+", default=["auto", "int8"], help="the first is the baseline")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8")

    results = {}
    for dtype in args.kv_cache_dtypes:
        options = EngineOptions(device=args.device, kv_cache_dtype=dtype, speculation="off", prefix_cache=False)
        with Engine(args.model, options) as engine:
            results[dtype] = logprobs(engine, text, args.tokens, args.context)
    rows = []
    for dtype, found in results.items():
        losses = [base - each for base, each in zip(results[args.kv_cache_dtypes[0]], found, strict=True)]
        change = math.expm1(statistics.fmean(losses))
        error = statistics.stdev(losses) / math.sqrt(len(losses))
        rows.append([dtype, f"{math.exp(-statistics.fmean(found)):.4f}", f"{change:+.2%}", f"{error:.2%}"])
    print_table(["KV cache", "Perplexity", "Change", "Its standard error"], rows)


if __name__ == "__main__":
    main()
