"""An inference engine with prompt-lookup speculation. The names here are public; the modules below are not."""

import importlib
from typing import TYPE_CHECKING, Any

from lookup.engine.events import Failure, Output, Status, StepReport, Summary, Token
from lookup.engine.params import EngineOptions, SamplingParams, Speculation
from lookup.errors import EngineError, LoadError, QueueFullError, RequestError
from lookup.offline.llm_outputs import CompletionOutput, EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from lookup.spec_decode.classic import PromptLookup

if TYPE_CHECKING:
    from lookup.engine.engine import Engine
    from lookup.offline.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "Engine",
    "EngineError",
    "EngineOptions",
    "Failure",
    "LoadError",
    "Output",
    "PromptLookup",
    "QueueFullError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "Speculation",
    "Status",
    "StepReport",
    "Summary",
    "Token",
]

_ON_DEMAND = {"Engine": "lookup.engine.engine", "LLM": "lookup.offline.llm"}  # because they load torch


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        return getattr(importlib.import_module(_ON_DEMAND[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
