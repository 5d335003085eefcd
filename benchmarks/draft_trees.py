"""Tokens per step when nodes are as cheap as on a GPU, with the real model verifying, and what each source adds.

It counts steps and times nothing, so it runs on any device. Rules that need no logits are replayed on the answers.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.loops import left_out
from benchmarks.suite import Run, print_table, run, tokens_per_step, wait_for_bigram_table
from lookup import SamplingParams, StepReport
from lookup.engine.engine import InternalEngine
from lookup.engine.params import CPU_MODEL
from lookup.offline.replay import Auto, Recording, modelled_costs, replay
from lookup.offline.rival_rules import PEERS, Rule
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.ngram.corpus import open_corpus
from lookup.spec_decode.ngram.history import History
from lookup.spec_decode.proposers.lookup import LookupProposer
from lookup.spec_decode.proposers.recycling import RecyclingProposer
from lookup_server.bench.tasks import load_tasks, select


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="as for `lookup bench`; else the bundled tasks")
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--corpus", type=Path, help="adds a replayed row with this corpus")
    args = parser.parse_args()
    costs, recordings = modelled_costs("gpu"), []
    runs: dict[str, list[Run]] = defaultdict(list)
    steps: list[StepReport] = []

    with InternalEngine(args.model, on_step=steps.append) as engine:
        wait_for_bigram_table(engine)
        drafting = engine.drafting
        drafting.costs = costs
        for task in select(load_tasks(args.prompts)):
            prompt, earlier = engine.render(task.messages), len(steps)
            answer = run(engine, prompt, SamplingParams(temperature=0, max_tokens=task.max_tokens))
            if left_out(engine, task, answer.tokens):
                del steps[earlier:]
                continue
            runs[task.bucket].append(answer)
            recordings.append(Recording(task.bucket, prompt, answer.tokens))

    served = drafting.speculator
    codec = served.proposer(LookupProposer).codec

    def ours(history: bool, bigrams: bool = False, corpus: Path | None = None) -> Rule:
        index = open_corpus(corpus).index if corpus else None
        speculator = default_speculator(served.vocab_size, History() if history else None, index, codec)
        if bigrams:
            speculator.proposer(RecyclingProposer).bigrams = served.proposer(RecyclingProposer).bigrams
        return Auto(speculator, costs)

    rules = {name: make() for name, make in PEERS.items()}
    rules |= {"auto: context": ours(False), "+ history": ours(True), "+ bigram table": ours(True, bigrams=True)}
    if args.corpus:
        rules["+ corpus"] = ours(True, bigrams=True, corpus=args.corpus)
    rates = {
        name: [score.tokens / score.steps for score in replay(rule, recordings, costs).values()]
        for name, rule in rules.items()
    }
    rates["auto with recycled logits, no corpus (the model verifying)"] = [tokens_per_step(r) for r in runs.values()]
    cells = {
        name: [f"{rate:.2f} ({rate / original:.2f}x)" for rate, original in zip(row, rates["original"], strict=True)]
        for name, row in rates.items()
    }
    print_table(["tokens per step", *runs], ([name, *row] for name, row in cells.items()))
    print("Accepted by source:", dict(sum((Counter(step.accepted) for step in steps), Counter[str]())))
    print("The calibration's weights at the end:", served.weights[0].astype(float).round(1).tolist())


if __name__ == "__main__":
    main()
