"""Flags that several subcommands share."""

from typing import Annotated

import typer

from lookup.engine.params import DtypeName, RunnerName

Model = Annotated[
    str | None,
    typer.Argument(
        envvar="LOOKUP_MODEL",
        help="A hub name or a folder. Default: SmolLM2-360M-Instruct on a CPU, SmolLM2-1.7B-Instruct on a GPU.",
    ),
]
Device = Annotated[str, typer.Option(help="auto, or a torch device: cpu, cuda, cuda:1, mps.")]
Dtype = Annotated[DtypeName, typer.Option(case_sensitive=False, help="The weights' type in memory.")]
Runner = Annotated[RunnerName, typer.Option(case_sensitive=False, help="What computes the model.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: the usable cores.")]
