"""`lookup serve`."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from lookup import EngineOptions, LoadError
from lookup.engine.params import NEUTRAL_SAMPLING, Mode
from lookup_server.cli import options
from lookup_server.cli.console import configure_logging
from lookup_server.cli.peer_flags import json_object, token_count, translate

Default = Annotated[float | None, typer.Option(help="For requests that send none.", rich_help_panel="Sampling")]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = (each for each in self.get_params(ctx) if each.param_type_name == "option")
        takes_value = {name: not flag.is_flag for flag in flags for name in flag.opts}  # type: ignore[attr-defined]
        return super().parse_args(ctx, translate(args, takes_value))


def serve(
    model: options.Model = None,
    model_flag: Annotated[str | None, typer.Option("--model", help="MODEL, as a flag.", show_envvar=False)] = None,
    revision: options.Revision = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    runner: options.Runner = "auto",
    threads: options.Threads = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API. Default: MODEL.")] = None,
    alias: Annotated[list[str] | None, typer.Option(help="Another name for it. Repeatable.")] = None,
    max_model_len: Annotated[str | None, typer.Option(help="Tokens of prompt plus answer: 8192, 32K.")] = None,
    max_num_seqs: Annotated[int, typer.Option(min=1, help="Answers generated at once.")] = 64,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait beyond those.")] = 256,
    kv_cache_gib: Annotated[float | None, typer.Option(min=0, help="Default: sized from the free memory.")] = None,
    gpu_memory_utilization: Annotated[float | None, typer.Option(help="The share of a GPU's memory to take.")] = None,
    no_prefix_cache: Annotated[bool, typer.Option("--no-prefix-cache", help="Compute every prompt afresh.")] = False,
    speculation: Annotated[Mode, typer.Option(case_sensitive=False, help="A request can override this.")] = "auto",
    corpus: Annotated[Path | None, typer.Option(help="A file from `lookup corpus build`, to draft from.")] = None,
    history: Annotated[Path | None, typer.Option(help="A file that keeps the history across restarts.")] = None,
    no_history: Annotated[bool, typer.Option("--no-history", help="Never draft from other requests.")] = False,
    api_key: Annotated[list[str] | None, typer.Option(help="A key that clients must send. Repeatable.")] = None,
    cors_origin: Annotated[list[str] | None, typer.Option(help="A web origin to allow, or *. Repeatable.")] = None,
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja file to use as the chat template.")] = None,
    default_chat_template_kwargs: Annotated[str | None, typer.Option(help="Template variables, as JSON.")] = None,
    temperature: Default = None,
    top_p: Default = None,
    top_k: Annotated[int | None, typer.Option(help="For requests that send none.", rich_help_panel="Sampling")] = None,
    min_p: Default = None,
    repetition_penalty: Default = None,
    override_generation_config: Annotated[
        str | None, typer.Option(help="The same five, and max_new_tokens, as JSON.", rich_help_panel="Sampling")
    ] = None,
    generation_config: Annotated[
        Literal["auto", "vllm"], typer.Option(help="vllm ignores the model's defaults.", rich_help_panel="Sampling")
    ] = "auto",
    engine_process: Annotated[
        Literal["auto", "on", "off"], typer.Option(help="Whether the engine has its own. auto: except on a CPU.")
    ] = "auto",
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False, help="warning hides the requests.")] = "info",
) -> None:
    """Serve a model over the OpenAI API. The common flags of vLLM and llama-server work too."""
    from lookup_server.launch import Frontage, launch

    configure_logging(getattr(logging, log_level.upper()))
    if model and model_flag and model != model_flag and model != os.environ.get("LOOKUP_MODEL"):
        raise LoadError(f"Two models are named: {model} and {model_flag}. Name one.")
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
    sampling |= {"repetition_penalty": repetition_penalty}
    defaults = {
        **(NEUTRAL_SAMPLING if generation_config == "vllm" else {}),
        **json_object("--override-generation-config", override_generation_config),
        **{name: value for name, value in sampling.items() if value is not None},
    }
    engine_options = EngineOptions(
        device=device.lower(),
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        runner=runner,
        threads=threads,
        max_model_len=token_count(max_model_len),
        max_num_seqs=max_num_seqs,
        max_queue=max_queue,
        kv_cache_gib=kv_cache_gib,
        prefix_cache=not no_prefix_cache,
        speculation=speculation,
        corpus=corpus,
        history=history,
        use_history=not no_history,
        chat_template=_read_template(chat_template) if chat_template else None,
        revision=revision,
        gpu_memory_utilization=gpu_memory_utilization,
        sampling_defaults=defaults,
    )
    names = [served_model_name, *(name.strip() for each in alias or () for name in each.split(","))]
    frontage = Frontage(
        host=host,
        port=port,
        names=list(dict.fromkeys(filter(None, names))),
        keys=[key.strip() for key in api_key or () if key.strip()],
        origins=[_origin(origin) for origin in cors_origin or () if origin],
        template_variables=json_object("--default-chat-template-kwargs", default_chat_template_kwargs),
        own_process={"auto": None, "on": True, "off": False}[engine_process],
    )
    launch(model_flag or model, engine_options, frontage)


def _origin(text: str) -> str:
    """As a browser would send it."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise LoadError(f"--cors-origin must be * or a scheme and host, such as https://example.com, not {text!r}.")
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


def _read_template(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise LoadError(f"Can't read --chat-template {file}: {reason}.") from error
