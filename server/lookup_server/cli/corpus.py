"""`lookup corpus`."""

from pathlib import Path
from typing import Annotated

import typer

from lookup.engine.params import CPU_MODEL
from lookup_server.cli.console import show_progress
from lookup_server.cli.encoding import Encoding

app = typer.Typer(no_args_is_help=True, help="Make and inspect the files that `serve --corpus` drafts from.")

OutputPath = Annotated[Path, typer.Option("--output", "-o", help="The corpus file to write.")]


@app.command()
def build(
    inputs: Annotated[list[Path], typer.Argument(help="Text and source files, folders, and JSON Lines of chats.")],
    output: OutputPath,
    model: Annotated[str, typer.Option(help="The model to be served. Only its tokenizer is used.")] = CPU_MODEL,
    encoding: Encoding = "utf-8",
) -> None:
    """Tokenize and index text that answers are likely to resemble."""
    from lookup.offline.build import build_corpus

    with show_progress() as progress:
        build_corpus(inputs, output, model, progress, encoding)
    stats(output)


@app.command()
def merge(
    inputs: Annotated[list[Path], typer.Argument(help="Corpus files of one tokenizer.")], output: OutputPath
) -> None:
    """Join several corpora into one."""
    from lookup.spec_decode.ngram.corpus import merge_corpora

    with show_progress() as progress:
        progress("Indexing", 0, None)
        merge_corpora(output, inputs)
    stats(output)


@app.command()
def stats(file: Annotated[Path, typer.Argument(help="A corpus file.")]) -> None:
    """Show what a corpus holds."""
    from lookup.spec_decode.ngram.corpus import open_corpus

    corpus = open_corpus(file)
    print(f"""{file}
  tokens     {corpus.tokens:,}
  documents  {corpus.documents:,}
  size       {file.stat().st_size / 2**20:,.1f} MiB
  tokenizer  {corpus.vocabulary.model} ({corpus.vocabulary.fingerprint})
  format     {corpus.version}""")
