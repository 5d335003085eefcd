"""The `lookup` command. Subcommands import torch only once they run, so that help and usage errors are instant."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from lookup import LoadError
from lookup_server.cli import batch, bench, check, corpus, replay, serve, train_drafter
from lookup_server.cli.console import configure_logging
from lookup_server.cli.serve_command import ServeCommand

_HELP = {"help_option_names": ["--help", "-h"]}
_FROM_ENVIRONMENT = {"auto_envvar_prefix": "LOOKUP"}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables cut long flag names to fit the terminal.
    context_settings=_HELP,
)
# Without `short_help`, the list of commands would cut each summary to one line.
app.command(cls=ServeCommand, context_settings=_FROM_ENVIRONMENT)(serve.serve)
app.command(short_help=batch.batch.__doc__)(batch.batch)
app.command(short_help=check.check.__doc__, context_settings=_FROM_ENVIRONMENT)(check.check)
app.command(short_help=train_drafter.train_drafter.__doc__)(train_drafter.train_drafter)
app.command(short_help=bench.bench.__doc__)(bench.bench)
app.command(short_help=replay.replay.__doc__)(replay.replay)
app.add_typer(corpus.app, name="corpus")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"lookup {metadata.version('lookup-server')}")
        raise typer.Exit


@app.callback()
def lookup(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """An OpenAI-compatible inference server with prompt-lookup speculation."""
    configure_logging()


def main() -> None:
    try:
        app(prog_name="lookup")
    except LoadError as error:
        sys.exit(f"lookup: {error}")
