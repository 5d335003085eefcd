"""Encoders and cross-encoders, on transformers' models."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding
from transformers.utils import logging as transformers_logging

from lookup.errors import LoadError, first_line
from lookup.models.config_files import load_config
from lookup.pooling.backend import Backend, Job
from lookup.pooling.batching import Batcher, BatchLimits
from lookup.pooling.bert import PackedBert, can_pack
from lookup.pooling.head import pool
from lookup.pooling.inputs import Input

_CPU_BATCH_TOKENS = 512  # A core's matmuls are no faster with more, and a small request would wait longer.
_DEVICE_BATCH_TOKENS = 16384
_WIDE_MULTIPLICATIONS = 2**31  # With less work, threads that meet after every operation lose on a busy machine.


def read_model(name: str, folder: Path, classifies: bool, dtype: torch.dtype | None) -> Any:
    """With no `dtype`, in that of the checkpoint."""
    config = load_config(name, folder)
    kind: Any = AutoModelForTextEncoding if config.model_type in ("t5", "mt5", "umt5") else AutoModel
    transformers_logging.disable_progress_bar()
    try:
        model, report = (AutoModelForSequenceClassification if classifies else kind).from_pretrained(
            folder, config=config, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers raises many types for missing or damaged files.
        raise LoadError(f"Can't load {name}: {first_line(error)}") from error
    # transformers fills in what is missing with random numbers. An embedder doesn't use BERT's pooler.
    if missing := [key for key in report["missing_keys"] if classifies or not key.startswith("pooler.")]:
        raise LoadError(f"The weights of {name} don't match its config.json: {min(missing)} is missing.")
    model.config.use_cache = False
    return model.eval()


class Encoder(Backend):
    def __init__(self, model: Any, modes: tuple[str, ...], threads: int, packs: bool) -> None:
        """With no `modes` of pooling, `model` is a cross-encoder. Without `packs`, transformers does all the work."""
        config = model.config.get_text_config()
        on_cpu = model.device.type == "cpu"
        self._model = model
        self._modes = modes
        self._packed = PackedBert(model) if packs and on_cpu and can_pack(config) else None
        self._padding = getattr(config, "pad_token_id", None)
        self._takes_types = getattr(config, "type_vocab_size", 0) > 1
        self.device = str(model.device)
        self.runner = "transformers"
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.width = config.hidden_size * len(modes) or config.num_labels
        self.vocab_size = config.vocab_size
        self.max_tokens = _positions(model)

        batch_tokens = _CPU_BATCH_TOKENS if on_cpu else _DEVICE_BATCH_TOKENS
        if not modes and self._padding is None:  # A decoder's classifier finds a text's end by the padding.
            batch_tokens = 1
        limits = BatchLimits(
            tokens=batch_tokens,
            padded=self._packed is None,
            workers=threads if on_cpu else 1,
            wide_tokens=_WIDE_MULTIPLICATIONS // model.num_parameters(exclude_embeddings=True),
        )
        self._batcher = Batcher(lambda inputs: self.compute(inputs), limits)

    @torch.inference_mode()
    def compute(self, inputs: list[Input]) -> np.ndarray:
        """fp32 [input, width]."""
        if not self._modes:
            logits = self._packed.logits(inputs) if self._packed else self._run_padded(inputs).logits
            return np.asarray(logits.float().cpu())
        if self._packed:
            only_first = self._modes == ("cls",) and not any(each.skipped for each in inputs)
            hidden = self._packed.hidden(inputs, only_first)
        else:
            padded = self._run_padded(inputs).last_hidden_state
            hidden = [states[: len(each.tokens)] for states, each in zip(padded, inputs, strict=True)]
        vectors = [pool(states, self._modes, each.skipped) for states, each in zip(hidden, inputs, strict=True)]
        return torch.stack(vectors).cpu().numpy()

    def _run_padded(self, inputs: list[Input]) -> Any:
        def padded(rows: list[np.ndarray], filler: int = 0) -> torch.Tensor:
            tensors = [torch.from_numpy(row).long() for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=filler).to(self.device)

        arguments = {
            "input_ids": padded([each.tokens for each in inputs], self._padding or 0),
            "attention_mask": padded([np.ones_like(each.tokens) for each in inputs]),
        }
        if self._takes_types:
            types = [np.zeros_like(each.tokens) if each.types is None else each.types for each in inputs]
            arguments["token_type_ids"] = padded(types)
        return self._model(**arguments)

    def start(self, job: Job) -> None:
        self._batcher.start(job)

    def drop(self, job: Job) -> None:
        self._batcher.drop(job)

    @property
    def alive(self) -> bool:
        return self._batcher.alive

    def memory_used(self) -> int:
        return torch.cuda.memory_reserved(self.device) if self.device.startswith("cuda") else 0

    def close(self) -> None:
        self._batcher.close()


def _positions(model: Any) -> int | None:
    """RoBERTa and MPNet number their positions from after the padding token's id."""
    stated: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    if not stated or stated < 0:
        return None
    return stated if padding is None else stated - padding - 1
