"""A vision tower, which turns a picture into the features of its placeholders."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from lookup.errors import EngineError
from lookup.models.checkpoint import Checkpoint
from lookup.multimodal.cpu_tuning import tune_for_cpu
from lookup.multimodal.pictures import decode
from lookup.multimodal.processor import ImageProcessor
from lookup.multimodal.prompt import Picture
from lookup.multimodal.tower_weights import load_vision_model

_TURN_SECONDS = 0.05  # that a tower computes for before it leaves the cores to the engine
_POLL_SECONDS = 0.01


class Cancelled(Exception):
    """Nobody wants the picture any more."""


def load_tower(checkpoint: Checkpoint, processor: ImageProcessor, device: torch.device, dtype: torch.dtype) -> "Tower":
    """`dtype` is the text model's. Raises LoadError."""
    if device.type == "cpu":
        dtype = torch.bfloat16 if dtype != torch.float32 and _multiplies_bfloat16() else torch.float32
    model = load_vision_model(checkpoint, processor.family.settings, dtype).to(device)
    processor.family.prepare_tower(model)
    if device.type == "cpu" and dtype == torch.float32:
        tune_for_cpu(model)
    return Tower(model, processor)


class Tower:
    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        self._model = model
        self._processor = processor
        self._on_cpu = model.device.type == "cpu"
        self._stream = None
        if model.device.type == "cuda":  # On the default stream, the engine's steps would queue behind a picture.
            self._stream = torch.cuda.Stream(model.device)
            self._stream.wait_stream(torch.cuda.current_stream(model.device))
        self._lock = threading.Lock()
        self._cancelled: Callable[[], bool] = _never
        self._engine_is_busy: Callable[[], bool] = _never
        self._turn_start = 0.0
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda module, inputs: self._between_products())

    def encode(
        self, picture: Picture, cancelled: Callable[[], bool], engine_is_busy: Callable[[], bool] | None = None
    ) -> torch.Tensor:
        """[level, placeholder, hidden] on the host. Raises Cancelled, or RequestError for a damaged picture.

        It computes with the calling thread's number of torch threads.
        """
        expected = sum(self._processor.layout(picture).is_placeholder)
        on_stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        with self._lock, on_stream, torch.inference_mode():
            self._cancelled = cancelled
            self._engine_is_busy = engine_is_busy if engine_is_busy and self._on_cpu else _never
            self._stop_if_cancelled()
            image = decode(picture)
            self._turn_start = time.monotonic()
            features = self._processor.family.features(self._model, image).cpu()
        if features.shape[1] != expected:
            raise EngineError(
                f"The tower of {self._processor.name} gave {features.shape[1]} features for the {expected} "
                f"placeholders of {picture.name}. The settings of its image processor don't fit its config."
            )
        return features.float() if self._on_cpu else features

    def _between_products(self) -> None:
        """Two pools that spin on the same cores both crawl, so a busy engine gets them to itself half of the time.

        Fewer threads could change the features' last bits, and a low priority would starve the picture.
        """
        self._stop_if_cancelled()
        now = time.monotonic()
        if (turn := now - self._turn_start) < _TURN_SECONDS:
            return
        while self._engine_is_busy() and time.monotonic() < now + turn:
            time.sleep(_POLL_SECONDS)
            self._stop_if_cancelled()
        self._turn_start = time.monotonic()

    def _stop_if_cancelled(self) -> None:
        if self._cancelled():
            raise Cancelled


def _never() -> bool:
    return False


def _multiplies_bfloat16() -> bool:
    """Without instructions for it, torch's bf16 products are several times slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
