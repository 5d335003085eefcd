"""Checks our reading of GGUF files: token ids against the original tokenizer, and perplexity against llama.cpp.

    python -m benchmarks.gguf_files LLAMA_CPP_BIN FILE.gguf=ORIGINAL... [--tiny] [--vocabularies FOLDER]

`--tiny` adds the converted models of every family in tests/data/gguf, quantized by llama-quantize. `--vocabularies`
is llama.cpp's models folder, which has real vocabularies with the ids that their originals give some texts.
"""

import argparse
import contextlib
import dataclasses
import io
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import tokenizers
import torch
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from lookup import EngineOptions, LoadError
from lookup.engine.builder import open_model
from lookup.host import usable_cores
from lookup.models.download import fetch
from lookup.models.tokenizer import load_tokenizer
from lookup.progress import silent
from lookup.runners.base import NO_STATE, STATELESS, Runner, StateMove
from lookup.runners.select import load_runner
from lookup.runners.validation.batches import SegmentSpec, make_batch, with_window_slots

ROOT = Path(__file__).parents[1]
MOST_ABOVE = 0.01
_TRIES = 10  # On a tiny model, llama-perplexity often exits before it has written all of its log.
_HARD_TEXT = "I'LL pay   1234.50 € for\tit.\r\n\r\n  x = 10**-3  # 日本語, e\u0301, 🙂\n"


def same_ids(file: Path, original: str, text: str) -> bool:
    theirs = tokenizers.Tokenizer.from_file(str(fetch(original, silent, weights=False) / "tokenizer.json"))
    return bool(load_tokenizer(file.name, file).encode(text) == theirs.encode(text).ids)


def our_perplexity(file: Path, text: str, context: int, chunks: int, threads: int) -> float:
    """By llama-perplexity's method: each chunk starts afresh, and only its second half is scored."""
    tokenizer = load_tokenizer(file.name, file)
    tokens = np.array(tokenizer.encode(text)[: chunks * context], np.int32).reshape(chunks, context)
    if start := tokenizer.encode(""):
        tokens[:, 0] = start[0]
    options = EngineOptions(device="cpu", threads=threads, max_model_len=context, max_num_seqs=2)
    runner = load_runner("cpu", *open_model(str(file), options, silent), silent)
    try:
        runner.bind_thread()
        logits = torch.stack([_logits(runner, chunk)[context // 2 : -1] for chunk in tokens])
    finally:
        runner.close()
    following = torch.from_numpy(tokens[:, context // 2 + 1 :]).long()
    return math.exp(torch.nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten()))


def their_perplexity(programs: Path, file: Path, text: Path, context: int, chunks: int, threads: int) -> float:
    settings = {"-m": file, "-f": text, "-c": context, "-b": context, "--chunks": chunks, "-t": threads}
    flags = [str(part) for setting in settings.items() for part in setting]
    for _ in range(_TRIES):
        log = _run(programs / "llama-perplexity", *flags, "--no-escape", "--no-warmup")
        if found := re.search(rf"\[{chunks}\]([\d.]+),", log):  # the running figure after the last chunk
            return float(found[1])
    raise LoadError(f"llama-perplexity gave no result: {' '.join(log.split())[-200:]}")


def check_vocabularies(folder: Path) -> None:
    for cases in sorted(folder.glob("*.gguf.inp")):
        file = cases.with_suffix("")
        texts = cases.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        expected = [list(map(int, line.split())) for line in cases.with_suffix(".out").read_text().splitlines()]
        try:
            ours = load_tokenizer(file.name, file)(texts, add_special_tokens=False).input_ids
        except LoadError as error:
            print(error)
        else:
            print(f"{file.name}: the same ids for {sum(map(list.__eq__, ours, expected))} of {len(texts)} texts")


def _logits(runner: Runner, tokens: np.ndarray) -> torch.Tensor:
    """Of one sequence from its start, in steps of the usual size."""
    slots, rows = np.arange(len(tokens), dtype=np.int32), []
    for first in range(0, len(tokens), runner.token_budget):
        step = tokens[first : first + runner.token_budget]
        state = StateMove(0 if first else NO_STATE, 0) if runner.pool_size.states else STATELESS
        batch = make_batch([SegmentSpec(slots[:first], len(step), (), state)], slots[first:], runner.vocab_size)
        batch = dataclasses.replace(batch, tokens=step)
        if runner.pool_size.window_slots:
            batch = with_window_slots(batch, slots, runner.pool_size.kv_cache_spec.window)
        rows.append(runner.logits(batch).float().clone())
    runner.release(0)
    return torch.cat(rows)


def _with_a_merge(file: Path, copy: Path) -> Path:
    """llama.cpp refuses a vocabulary with no merges, as the tiny models have. This one, of two NULs, never applies."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(copy, reader.fields[gguf.Keys.General.ARCHITECTURE].contents())
    merges = MetadataDetails(gguf.GGUFValueType.ARRAY, ["Ā Ā"], sub_type=gguf.GGUFValueType.STRING)
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        copy_with_new_metadata(reader, writer, {gguf.Keys.Tokenizer.MERGES: merges}, [])
    return copy


def _default_text() -> str:
    return " ".join(topics["execmodel"].split())


def _run(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace").stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder of llama-perplexity and llama-quantize")
    parser.add_argument("models", nargs="*", metavar="FILE=ORIGINAL")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--vocabularies", type=Path)
    parser.add_argument("--text", type=Path, help="default: a page of Python's reference manual")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    if args.vocabularies:
        check_vocabularies(args.vocabularies)
    text, failed = args.text.read_text().strip() if args.text else _default_text(), False
    with tempfile.TemporaryDirectory() as folder:
        (text_file := Path(folder) / "text.txt").write_text(text)
        models = [(Path(file), original) for file, _, original in (each.partition("=") for each in args.models)]
        for file in sorted((ROOT / "tests/data/gguf").glob("*.gguf")) if args.tiny else ():
            models.append((Path(folder) / f"{file.stem}-Q4_0.gguf", ""))
            _run(args.programs / "llama-quantize", file, models[-1][0], "Q4_0", "1")
        print("| File | Same ids | Perplexity | llama.cpp's | Difference |\n|---|---|---|---|---|")
        for file, original in models:
            ids = same_ids(file, original, text + _HARD_TEXT) if original else None
            ours = our_perplexity(file, text, args.context, args.chunks, args.threads)
            try:
                same = file if original else _with_a_merge(file, Path(folder) / "merged.gguf")
                theirs = their_perplexity(args.programs, same, text_file, args.context, args.chunks, args.threads)
            except LoadError as error:
                print(f"| {file.name} | | {ours:.3f} | {error} | |")
                failed = True
                continue
            verdict = {True: "yes", False: "no", None: ""}[ids]
            print(f"| {file.name} | {verdict} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%} |", flush=True)
            failed |= ids is False or not ours <= theirs * (1 + MOST_ABOVE)
    sys.exit(failed)


if __name__ == "__main__":
    main()
