"""What `lookup serve` is told to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lookup import EngineOptions
from lookup.pooling.base import Task


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: str | None  # None: the default for the device
    options: EngineOptions
    names: Sequence[str] = ()
    task: Task | None = None  # None: what its files say
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    own_options: frozenset[str] = frozenset()  # the fields of `options` that were set for this model alone


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The settings that are no model's."""

    host: str
    port: int
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    media_domains: Sequence[str] = ()
    playground: bool = True
    own_process: bool | None = None  # for a lone model. None: unless it runs on the CPU, whose kernels free the GIL
