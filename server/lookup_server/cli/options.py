"""Flags that several subcommands share."""

from typing import Annotated

import typer

from lookup.engine.params import DtypeName, KvCacheDtypeName, QuantizationName, RunnerName

MODEL_HELP = (
    "A hub name, a folder, a GGUF file, or OWNER/REPO:Q4_K_M for one on the hub. "
    "Default: SmolLM2-360M-Instruct on a CPU, SmolLM2-1.7B-Instruct on a GPU."
)
Model = Annotated[str | None, typer.Argument(envvar="LOOKUP_MODEL", help=MODEL_HELP)]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the hub.")]
Device = Annotated[str, typer.Option(help="auto, or a torch device: cpu, cuda, cuda:1, mps.")]
Dtype = Annotated[DtypeName, typer.Option(case_sensitive=False, help="The type of unquantized weights in memory.")]
Quantization = Annotated[
    QuantizationName | None, typer.Option(case_sensitive=False, help="Quantize 16-bit weights as they load.")
]
KvCacheDtype = Annotated[
    KvCacheDtypeName, typer.Option(case_sensitive=False, help="The type of cached keys and values.")
]
Runner = Annotated[RunnerName, typer.Option(case_sensitive=False, help="What computes the model.")]
DraftModel = Annotated[
    str | None, typer.Option(help="A trained drafter, named as MODEL is. Default: the model's own head, if it has one.")
]
NoDrafter = Annotated[bool, typer.Option("--no-drafter", help="Load no trained drafter.")]
TensorParallelSize = Annotated[
    int, typer.Option("--tensor-parallel-size", "-tp", min=1, help="GPUs, or CPU sockets, to divide the model among.")
]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: the usable cores.")]
