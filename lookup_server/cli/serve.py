"""`lookup serve`."""

import ipaddress
import logging
import re
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

import lookup
from lookup import EngineOptions, LoadError
from lookup.chat.lark import STACK_BYTES
from lookup.engine.params import Mode
from lookup_server.cli import options
from lookup_server.cli.console import show_progress

logger = logging.getLogger(__name__)


def serve(
    model: options.Model = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    runner: options.Runner = "auto",
    threads: options.Threads = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API. Default: MODEL.")] = None,
    max_model_len: Annotated[int | None, typer.Option(min=2, help="Tokens of prompt plus answer.")] = None,
    max_num_seqs: Annotated[int, typer.Option(min=1, help="Answers generated at once.")] = 64,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait beyond those.")] = 256,
    kv_cache_gib: Annotated[float | None, typer.Option(min=0, help="Default: sized from the free memory.")] = None,
    no_prefix_cache: Annotated[bool, typer.Option("--no-prefix-cache", help="Compute every prompt afresh.")] = False,
    speculation: Annotated[Mode, typer.Option(case_sensitive=False, help="A request can override this.")] = "auto",
    corpus: Annotated[Path | None, typer.Option(help="A file from `lookup corpus build`, to draft from.")] = None,
    history: Annotated[Path | None, typer.Option(help="A file that keeps the history across restarts.")] = None,
    no_history: Annotated[bool, typer.Option("--no-history", help="Never draft from other requests.")] = False,
    api_key: Annotated[list[str] | None, typer.Option(help="A key that clients must send. Repeatable.")] = None,
    cors_origin: Annotated[list[str] | None, typer.Option(help="A web origin to allow, or *. Repeatable.")] = None,
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja file to use as the chat template.")] = None,
) -> None:
    """Serve a model over the OpenAI API."""
    from lookup_server.http.listen import HttpServer, banner, listen
    from lookup_server.metrics import Metrics

    engine_options = EngineOptions(
        device=device.lower(),
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        runner=runner,
        threads=threads,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_queue=max_queue,
        kv_cache_gib=kv_cache_gib,
        prefix_cache=not no_prefix_cache,
        speculation=speculation,
        corpus=corpus,
        history=history,
        use_history=not no_history,
        chat_template=_read_template(chat_template) if chat_template else None,
    )
    keys = [key.strip() for key in api_key or () if key.strip()]
    origins = [_origin(origin) for origin in cors_origin or () if origin]
    threading.stack_size(STACK_BYTES)
    with listen(host, port) as listener:  # first, so that a taken port is reported before minutes of loading
        metrics = Metrics()
        with show_progress() as progress:
            progress("Starting", 0, None)
            from lookup_server.api.service import Service
            from lookup_server.app import create_app  # These load torch, which takes a while.

            engine = lookup.Engine(model, engine_options, progress=progress, on_step=metrics.record_step)
        with engine:
            status = engine.status()
            if not status.has_chat_template:
                logger.warning("%s has no chat template. Use /v1/completions, or pass --chat-template.", status.model)
            service = Service(engine, served_model_name or status.model, metrics)
            metrics.watch(engine, service.model_name)
            _log_exposure(listener.getsockname()[0], bool(keys))
            server = HttpServer(create_app(service, keys, origins), service, banner(service, listener, bool(keys)))
            server.run([listener])
    if server.engine_died:
        sys.exit("lookup: The engine has died. The log above has the cause.")


def _log_exposure(address: str, has_keys: bool) -> None:
    logger.info(
        "%s share one pool of cached and drafted text, and can infer each other's text from timing and acceptance "
        "counts. They can separate themselves with `cache_salt`.",
        "Clients that share an API key" if has_keys else "With no API key, all clients",
    )
    if not has_keys and not ipaddress.ip_address(address).is_loopback:
        logger.warning("Listening on %s with no --api-key: anyone who can reach this port can use the model.", address)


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
