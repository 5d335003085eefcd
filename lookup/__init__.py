"""An inference engine with prompt-lookup speculation. The names here are public; the modules below are not."""

import importlib
from typing import TYPE_CHECKING, Any

from lookup.engine.events import Failure, Output, Status, StepReport, Summary, Token
from lookup.engine.params import EngineOptions, SamplingParams, Speculation
from lookup.errors import EngineError, LoadError, QueueFullError, RequestError
from lookup.spec_decode.classic import PromptLookup

if TYPE_CHECKING:
    from lookup.engine.engine import Engine

__all__ = [
    "Engine",
    "EngineError",
    "EngineOptions",
    "Failure",
    "LoadError",
    "Output",
    "PromptLookup",
    "QueueFullError",
    "RequestError",
    "SamplingParams",
    "Speculation",
    "Status",
    "StepReport",
    "Summary",
    "Token",
]


def __getattr__(name: str) -> Any:
    if name == "Engine":  # on demand, because it loads torch
        return importlib.import_module("lookup.engine.engine").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
