"""`lookup batch`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from lookup import EngineOptions, LoadError
from lookup.engine.params import Mode
from lookup_server.batch.run import Batch, run_batch
from lookup_server.cli import options
from lookup_server.cli.values import json_object, lora_adapters, read_text, token_count

_INTERRUPTED = 130


def batch(
    requests: Annotated[Path, typer.Argument(metavar="INPUT", help="JSON Lines, in OpenAI's batch format.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="For the results. If it has some, the run resumes.")],
    model: Annotated[str | None, typer.Option(help="The one model to load. Default: those the lines name.")] = None,
    served_model_name: Annotated[list[str] | None, typer.Option(help="What the lines call it. Repeatable.")] = None,
    lora_modules: Annotated[list[str] | None, typer.Option(help="An adapter of it: NAME=PATH. Repeatable.")] = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    runner: options.Runner = "auto",
    threads: options.Threads = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    max_model_len: Annotated[str | None, typer.Option(help="Tokens of prompt plus answer: 8192, 32K.")] = None,
    max_num_seqs: Annotated[int, typer.Option(min=1, help="Answers generated at once.")] = 64,
    kv_cache_gib: Annotated[float | None, typer.Option(min=0, help="The KV cache's size.")] = None,
    gpu_memory_utilization: Annotated[float | None, typer.Option(help="The share of a GPU's memory to take.")] = None,
    speculation: Annotated[Mode, typer.Option(case_sensitive=False, help="A request can override this.")] = "auto",
    draft_model: options.DraftModel = None,
    no_drafter: options.NoDrafter = False,
    no_bigram_table: Annotated[bool, typer.Option("--no-bigram-table", help="Compute nothing while idle.")] = False,
    corpus: Annotated[Path | None, typer.Option(help="A file from `lookup corpus build`, to draft from.")] = None,
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja file to use as the chat template.")] = None,
    mmproj: Annotated[Path | None, typer.Option(help="A GGUF's vision tower. Default: the one beside it.")] = None,
    mm_processor_kwargs: Annotated[str | None, typer.Option(help="For the image processor, as JSON.")] = None,
) -> None:
    """Run a file of requests in OpenAI's batch format, with no server."""
    if not model and (served_model_name or lora_modules):
        raise LoadError("--served-model-name and --lora-modules need --model.")
    chosen = EngineOptions(
        revision=revision,
        device=device.lower(),
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        runner=runner,
        threads=threads,
        tensor_parallel_size=tensor_parallel_size,
        max_model_len=token_count(max_model_len),
        max_num_seqs=max_num_seqs,
        kv_cache_gib=kv_cache_gib,
        gpu_memory_utilization=gpu_memory_utilization,
        speculation=speculation,
        draft_model=draft_model,
        use_drafter=not no_drafter,
        bigram_table=not no_bigram_table,
        corpus=corpus,
        chat_template=read_text("--chat-template", chat_template) if chat_template else None,
        lora_modules=lora_adapters(lora_modules or (), ()),
        mmproj=mmproj,
        mm_processor_kwargs=json_object("--mm-processor-kwargs", mm_processor_kwargs),
    )
    names = list({name.casefold(): name for name in [*(served_model_name or ()), model] if name}.values())
    request_log = logging.getLogger("lookup_server.http")
    request_log.setLevel(logging.WARNING)  # The output is the record of the requests.
    try:
        totals = run_batch(Batch(input=requests, output=output, model=model, names=names, options=chosen))
    except KeyboardInterrupt:
        print("lookup: Interrupted. The same command resumes.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        request_log.setLevel(logging.NOTSET)
    earlier = f" An earlier run wrote {totals.resumed} of these results." if totals.resumed else ""
    print(f"{output}: {totals.succeeded} answered, {totals.failed} with an error.{earlier}")
