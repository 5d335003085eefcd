"""`lookup replay`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lookup import LoadError
from lookup.engine.params import CPU_MODEL
from lookup_server.cli.console import show_progress
from lookup_server.cli.encoding import Encoding


def replay(
    recordings: Annotated[Path, typer.Argument(help="JSON Lines of `messages`, or of `prompt` and `answer`.")],
    model: Annotated[str, typer.Option(help="The model whose tokenizer and chat template to use.")] = CPU_MODEL,
    drafter: Annotated[list[str] | None, typer.Option(help="Score only this one. Repeatable.")] = None,
    cost: Annotated[
        Literal["cpu", "gpu"], typer.Option(case_sensitive=False, help="The cost curve to assume.")
    ] = "cpu",
    corpus: Annotated[Path | None, typer.Option(help="A corpus for `auto` to draft from.")] = None,
    no_history: Annotated[bool, typer.Option("--no-history", help="`auto` forgets each answer.")] = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Score our drafter and other systems' on recorded answers, with only a tokenizer."""
    from lookup.offline import replay as offline
    from lookup.offline.rival_rules import PEERS
    from lookup.offline.tokenizer import open_tokenizer
    from lookup.spec_decode.defaults import default_speculator
    from lookup.spec_decode.ngram.corpus import open_corpus
    from lookup.spec_decode.ngram.history import History

    known = ["auto", *PEERS]
    names = list(dict.fromkeys(name.lower() for name in drafter or known))
    if unknown := [name for name in names if name not in known]:
        raise LoadError(f"There is no drafter {unknown[0]!r}. Choose from {', '.join(known)}.")
    costs = offline.modelled_costs(cost)
    scores = {}
    with show_progress() as progress:
        tokenizer, vocabulary = open_tokenizer(model, progress)
        records = offline.read_recordings(recordings, tokenizer, encoding)
        index = open_corpus(corpus, vocabulary).index if corpus else None
        for done, name in enumerate(names):
            progress("Replaying", done, len(names))
            if name == "auto":
                speculator = default_speculator(tokenizer.size, None if no_history else History(), index, tokenizer)
                scores[name] = offline.replay(offline.Auto(speculator, costs), records, costs)
            else:
                scores[name] = offline.replay(PEERS[name](), records, costs)

    figures = (Column(title, justify="right") for title in ("tokens/step", "accepted", f"modelled speed-up ({cost})"))
    table = Table("bucket", "drafter", *figures)
    for bucket in scores[names[0]]:
        for name in names:
            score = scores[name][bucket]
            accepted = f"{score.accepted / score.drafted:.0%}" if score.drafted else "-"
            tokens_per_step = f"{score.tokens / score.steps:.2f}"
            speedup = f"{score.tokens / score.cost:.2f}x"
            table.add_row(
                Text(bucket if bucket.isprintable() else ascii(bucket)), name, tokens_per_step, accepted, speedup
            )
        table.add_section()
    Console().print(table)
