"""`lookup train-drafter`."""

import math
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lookup import EngineOptions, LoadError, RequestError
from lookup_server.cli import options
from lookup_server.cli.console import show_progress
from lookup_server.cli.encoding import Encoding

if TYPE_CHECKING:
    from lookup.training.run import Outcome
    from lookup.training.writing import Prompt

_INTERRUPTED = 130


def train_drafter(
    model: options.Model = None,
    minutes: Annotated[float, typer.Option(help="How long the command takes. Another run goes on from there.")] = 20,
    prompts: Annotated[Path | None, typer.Option(help="Prompts to answer, as for `lookup bench`.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder for the head. Default: the cache, where serve looks."),
    ] = None,
    encoding: Encoding = "utf-8",
    revision: options.Revision = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    threads: options.Threads = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    kv_cache_gib: Annotated[float | None, typer.Option(min=0, help="The KV cache's size. Default on a GPU: 4.")] = None,
) -> None:
    """Train a drafter for a model, from the model's own text."""
    if not 0 < minutes < math.inf:
        raise LoadError(f"--minutes must be a number above 0, not {minutes:g}.")
    chosen = EngineOptions(
        revision=revision,
        device=device.lower(),
        dtype=dtype,
        quantization=quantization,
        threads=threads,
        tensor_parallel_size=tensor_parallel_size,
        kv_cache_gib=kv_cache_gib,
    )
    from lookup.training import run

    given = _read_prompts(prompts, encoding) if prompts else []
    folder = output.expanduser().absolute() if output else None
    try:
        with show_progress() as progress:
            outcome = run.train_drafter(model, chosen, 60 * minutes, prompts=given, output=folder, progress=progress)
    except KeyboardInterrupt:
        print("lookup: Interrupted. The same command goes on from what was saved.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    _print_outcome(outcome)


def _read_prompts(path: Path, encoding: str) -> list["Prompt"]:
    from lookup.chat.conversation import Chat
    from lookup.offline.llm_inputs import read_conversation, read_tools
    from lookup.training.writing import Prompt
    from lookup_server.bench.tasks import load_tasks

    prompts = []
    for task in load_tasks(path, encoding):
        variables = task.fields.get("chat_template_kwargs") or {}
        try:
            if not isinstance(variables, dict):
                raise RequestError("chat_template_kwargs must be an object.")
            tools = read_tools(task.fields.get("tools", ()), "auto")
            chat = Chat(messages=read_conversation(task.messages), tools=tools, variables=variables)
        except RequestError as error:
            raise LoadError(f"{path}, prompt {task.id!r:.100}: {error}") from error
        prompts.append(Prompt(task.id, chat, task.later_turns))
    return prompts


def _print_outcome(outcome: "Outcome") -> None:
    acceptance = outcome.acceptance
    print(f"The model wrote {outcome.written_tokens:,} tokens. The head can learn from {outcome.kept_tokens:,}.")
    if not outcome.improved:
        print("The head of an earlier run is at least as good, and stays.")
    print(f"\nOn {acceptance.tokens:,} tokens of held-out answers:")
    print(f"  its first guess is accepted   {acceptance.first_guess:6.1%}")
    print(f"  one of its first three        {acceptance.one_of_three:6.1%}")
    print(f"  two guesses in a row          {acceptance.two_in_a_row:6.1%}")
    if speed := outcome.speed:
        print(f"\nDecoding {speed.prompts} of those answers, one at a time:")
        for name, each in (("lookup alone", speed.lookup), ("with the head", speed.both)):
            print(f"  {name:14}{each.tokens_per_second:8.1f} tokens/s{each.tokens_per_step:7.2f} tokens a step")
        print(f"  {'speed-up':14}{speed.speed_up:8.2f}x")
        if not speed.has_bigram_table:
            print("Lookup alone will gain once an idle server has computed the model's bigram table.")
    if outcome.is_served:
        print(f"\nlookup serve now uses the head with no flag. It is in {outcome.folder}")
    else:
        print(f"\nTo use the head: lookup serve MODEL --draft-model {shlex.quote(str(outcome.folder))}")
