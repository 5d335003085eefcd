"""A server's life: it listens, loads the models, serves, and drains."""

import contextlib
import functools
import ipaddress
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lookup import EngineOptions, LoadError, RequestError
from lookup.footprint import release_startup_memory
from lookup.pooling.base import Pooler
from lookup.progress import Progress
from lookup_server.cli.console import show_progress
from lookup_server.config import ModelConfig, ServerConfig
from lookup_server.http.connections import LEAST_CONNECTIONS
from lookup_server.http.listen import HttpServer, listen, starting
from lookup_server.process.pooler import PoolerProcess
from lookup_server.process.proxy import EngineProcess

if TYPE_CHECKING:
    from lookup.engine.engine import InternalEngine
    from lookup_server.api.service import Models
    from lookup_server.placement import Placement

logger = logging.getLogger(__name__)

_RANK_DEATH_SECONDS = 5.0  # in which /health and new requests get a 503, before the server exits


def load_engine(model: str | None, options: EngineOptions, progress: Progress) -> "InternalEngine":
    from lookup.engine.engine import InternalEngine

    return InternalEngine(model, options, progress=progress)


def launch(
    configs: Sequence[ModelConfig], config: ServerConfig, load: Callable[..., "InternalEngine"] = load_engine
) -> None:
    # The socket comes first, so that a taken port is reported before minutes of loading. The imports load torch.
    with listen(config.host, config.port) as listener, contextlib.ExitStack() as closing:
        address = listener.getsockname()[0]
        with starting(listener, config.playground), show_progress() as progress:
            progress("Starting", 0, None)
            models = load_models(configs, config, load, progress, closing)
            from lookup_server.app import create_app
            from lookup_server.banner import banner

            app = create_app(models, config.keys, config.origins, _host_names(config, address), config.playground)
        log_exposure(address, bool(config.keys))
        has_ranks = any(each.options.tensor_parallel_size > 1 for each in configs)
        greeting = banner(models, listener, bool(config.keys))
        server = HttpServer(app, models, greeting, linger_seconds=_RANK_DEATH_SECONDS if has_ranks else 0.0)
        release_startup_memory()
        server.run([listener])
    if server.engine_died:
        print("lookup: The engine has died. The log above has the cause.", file=sys.stderr, flush=True)
    # The interpreter can crash if it exits while a worker is inside a tokenizer.
    if models.thread_pools.num_workers:
        os._exit(server.engine_died)
    sys.exit(int(server.engine_died))


def load_models(
    configs: Sequence[ModelConfig],
    config: ServerConfig,
    load: Callable[..., "InternalEngine"],
    progress: Progress,
    closing: contextlib.ExitStack,
) -> "Models":
    """One after another, since each sizes its KV cache from the memory that is free."""
    from lookup_server.api.service import Models, require_distinct
    from lookup_server.placement import loading_order, place

    require_distinct([(each.names or [each.model or ""], each.options.lora_modules) for each in configs])
    placements = place(configs, progress)
    loaded = {}
    for number in loading_order(placements):
        placement = placements[number]
        if len(placements) == 1:
            loaded[number] = _load(placement, config.own_process, load, progress)
        else:
            name = placement.config.model or ""
            try:
                loaded[number] = _load(placement, True, load, functools.partial(_report_for, name, progress))
            except LoadError as error:
                raise LoadError(f"Can't load {name}: {error}") from None
        closing.callback(loaded[number].close)

    requests = sum(each.options.max_num_seqs + (each.options.max_queue or 0) for each in configs)
    models = Models(max(LEAST_CONNECTIONS, 2 * requests), config.media_domains)
    for number, each in enumerate(configs):
        model = loaded[number]
        names = each.names or [model.status().model]
        if isinstance(model, Pooler):
            models.add_pooler(model, names)
        else:
            _check_template(model, each)
            models.add_generator(model, names, each.template_variables)
    return models


def _load(
    placement: "Placement", own_process: bool | None, load: Callable[..., "InternalEngine"], progress: Progress
) -> "InternalEngine | EngineProcess | Pooler":
    from lookup.pooling.loading import load_pooler

    model = placement.config.model
    options = placement.options
    if own_process is None:
        own_process = accelerator_count(options.device, options.runner) > 0
    if placement.task == "generate":
        load = functools.partial(load, model, options)
        return EngineProcess(load, progress, placement.share) if own_process else load(progress=progress)
    assert model
    if own_process:
        return PoolerProcess(functools.partial(load_pooler, model, options), progress, placement.share)
    return load_pooler(model, options, progress)


def _report_for(model: str, progress: Progress, stage: str, done: int, total: int | None) -> None:
    progress(f"{stage} ({model})", done, total)


def _check_template(engine: "InternalEngine | EngineProcess", config: ModelConfig) -> None:
    status = engine.status()
    if not status.has_chat_template:
        logger.warning("%s has no chat template. Use /v1/completions, or pass --chat-template.", status.model)
    elif config.template_variables:
        try:
            engine.tokenizer.check_conversation([{}], config.template_variables)
        except RequestError as error:
            raise LoadError(f"--default-chat-template-kwargs: {error}") from None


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
