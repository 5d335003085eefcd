"""A server's life: it listens, loads the model, serves, and drains."""

import contextlib
import functools
import ipaddress
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lookup import EngineOptions, LoadError, RequestError
from lookup.footprint import release_startup_memory
from lookup.progress import Progress
from lookup_server.cli.console import show_progress
from lookup_server.http.connections import LEAST_CONNECTIONS
from lookup_server.http.listen import HttpServer, banner, listen, starting
from lookup_server.process.proxy import EngineProcess

if TYPE_CHECKING:
    from lookup.engine.engine import InternalEngine

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The settings that are not the engine's."""

    host: str
    port: int
    names: Sequence[str] = ()
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    playground: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    own_process: bool | None = None  # for the engine. None: unless it runs on the CPU, whose kernels free the GIL


def load_engine(model: str | None, options: EngineOptions, progress: Progress) -> "InternalEngine":
    from lookup.engine.engine import InternalEngine

    return InternalEngine(model, options, progress=progress)


def launch(
    model: str | None,
    options: EngineOptions,
    config: ServerConfig,
    load: Callable[..., "InternalEngine"] = load_engine,
) -> None:
    # The socket comes first, so that a taken port is reported before minutes of loading. The imports load torch.
    with listen(config.host, config.port) as listener, contextlib.ExitStack() as closing:
        address = listener.getsockname()[0]
        with starting(listener, config.playground), show_progress() as progress:
            progress("Starting", 0, None)
            load = functools.partial(load, model, options)
            own_process = config.own_process
            if own_process is None:
                own_process = accelerator_count(options.device, options.runner) > 0
            engine = EngineProcess(load, progress) if own_process else load(progress=progress)
            closing.callback(engine.close)
            from lookup_server.api.service import Service
            from lookup_server.app import create_app

            status = engine.status()
            if not status.has_chat_template:
                logger.warning("%s has no chat template. Use /v1/completions, or pass --chat-template.", status.model)
            elif config.template_variables:
                try:
                    engine.tokenizer.check_conversation([{}], config.template_variables)
                except RequestError as error:
                    raise LoadError(f"--default-chat-template-kwargs: {error}") from None
            connections = max(LEAST_CONNECTIONS, 2 * (options.max_num_seqs + (options.max_queue or 0)))
            service = Service(engine, config.names or [status.model], config.template_variables, connections)
            app = create_app(
                service,
                config.keys,
                config.origins,
                _host_names(config, address),
                config.playground,
            )
        log_exposure(address, bool(config.keys))
        server = HttpServer(app, service, banner(service, listener, bool(config.keys)))
        release_startup_memory()
        server.run([listener])
    if server.engine_died:
        print("lookup: The engine has died. The log above has the cause.", file=sys.stderr, flush=True)
    # The interpreter can crash if it exits while a worker is inside a tokenizer.
    if service.thread_pools.num_workers:
        os._exit(server.engine_died)
    sys.exit(int(server.engine_died))


def accelerator_count(device: str, runner: str) -> int:
    """How many accelerators `--device` leaves to choose from. 0 means that the model runs on the CPU."""
    if device != "auto":
        return 0 if device.startswith("cpu") else 1
    import torch

    from lookup.runners.select import resolve_device

    return 0 if resolve_device(device, runner).type == "cpu" else torch.accelerator.device_count()


def _host_names(config: ServerConfig, address: str) -> list[str] | None:
    """A server that is open to the network may have any name, unless its names are given."""
    if config.allowed_hosts or ipaddress.ip_address(address).is_loopback:
        return [config.host, *config.allowed_hosts]
    return None


def log_exposure(address: str, has_keys: bool) -> None:
    logger.info(
        "%s share one pool of cached and drafted text, and can infer each other's text from timing and acceptance "
        "counts. They can separate themselves with `cache_salt`.",
        "Clients that share an API key" if has_keys else "No API key is checked. Clients that send the same, or none,",
    )
    if not has_keys and not ipaddress.ip_address(address).is_loopback:
        logger.warning("Listening on %s with no --api-key: anyone who can reach this port can use the model.", address)
