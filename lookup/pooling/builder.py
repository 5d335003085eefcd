"""Chooses what runs an embedder or a reranker, and builds the pooler around it."""

import logging
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from lookup.engine.params import EngineOptions
from lookup.errors import LoadError
from lookup.host import usable_cores
from lookup.models.config_files import load_config
from lookup.models.families import FAMILIES, GGUF_FAMILIES
from lookup.models.gguf.header import Header, read_header
from lookup.models.lazy_activations import defer_activations
from lookup.models.tokenizer import load_tokenizer
from lookup.pooling.backend import Backend
from lookup.pooling.head import Head
from lookup.pooling.inputs import InputBuilder
from lookup.pooling.pooler import LocalPooler
from lookup.pooling.recipe import Recipe
from lookup.pooling.rerank_prompt import PromptBuilder, Prompts, find_prompts
from lookup.progress import Progress
from lookup.runners.select import resolve_device

logger = logging.getLogger(__name__)

_UNSTATED_LIMIT = 8192
_NO_TOKENIZER_LIMIT = 10**9  # transformers writes a larger number where a tokenizer has none.


def build_pooler(name: str, path: Path, recipe: Recipe, options: EngineOptions, progress: Progress) -> LocalPooler:
    """Imports are late, so that a start pays only for the backend that it uses."""
    defer_activations()
    header = None if path.is_dir() else read_header(path)
    if header and header.architecture not in GGUF_FAMILIES:
        return _from_bert_gguf(name, header, recipe, options)
    config = None if header else load_config(name, path).get_text_config()
    if getattr(config, "auto_map", None):
        logger.warning("%s comes with code of its own, which is never run. Its results may differ without it.", name)
    tokenizer = load_tokenizer(name, path)
    prompts = None
    score = None
    if recipe.task == "rerank" and recipe.modes and not recipe.modules:
        from lookup.pooling.decoder import read_score

        prompts = find_prompts(name, tokenizer, options.chat_template)
        score = read_score(name, path, recipe, tokenizer.backend_tokenizer)
    backend: Backend
    if header or prompts or _suits_the_engine(config, recipe):
        from lookup.pooling.decoder import Decoder

        backend = Decoder(name, path, recipe, options, progress)
    else:
        from lookup.pooling.encoder import read_model

        device, dtype = _placement(name, options)
        progress("Loading weights", 0, None)
        backend = _encoder(read_model(name, path, not recipe.modes, dtype).to(device), recipe, options)
    stated = recipe.max_tokens or tokenizer.model_max_length
    return _assemble(name, recipe, options, backend, tokenizer.backend_tokenizer, stated, prompts, score)


def _suits_the_engine(config: Any, recipe: Recipe) -> bool:
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    has_its_pooling = recipe.modes == ("lasttoken",) or (recipe.modes == ("mean",) and recipe.pools_prompt)
    return bool(config.model_type in FAMILIES and is_causal and has_its_pooling)


def _placement(name: str, options: EngineOptions) -> tuple[torch.device, torch.dtype | None]:
    if options.quantization:
        raise LoadError(f"--quantization is for the native runners, and {name} runs on transformers. Leave it out.")
    if options.tensor_parallel_size > 1:
        raise LoadError(
            f"--tensor-parallel-size is for the native runners, and {name} runs on transformers. Leave it out."
        )
    device = resolve_device(options.device, options.runner)
    if options.dtype != "auto":
        return device, getattr(torch, options.dtype)
    return device, torch.float32 if device.type == "cpu" else None


def _encoder(model: Any, recipe: Recipe, options: EngineOptions) -> Backend:
    from lookup.pooling.encoder import Encoder

    return Encoder(model, recipe.modes, options.threads or usable_cores(), packs=options.runner != "transformers")


def _from_bert_gguf(name: str, header: Header, recipe: Recipe, options: EngineOptions) -> LocalPooler:
    from lookup.pooling.bert_gguf import read_bert, read_word_pieces

    if (header.architecture, header.metadata.get("tokenizer.ggml.model"), recipe.task) != ("bert", "bert", "embed"):
        raise LoadError(
            f"{name} has the architecture {header.architecture!r:.40}. Among encoders, GGUF files are read only for "
            "BERT embedders with a WordPiece tokenizer. Serve the original model, in transformers' format."
        )
    device, dtype = _placement(name, options)
    tokenizer = read_word_pieces(name, header)
    backend = _encoder(read_bert(name, header).to(device, dtype), recipe, options)
    return _assemble(name, recipe, options, backend, tokenizer, _NO_TOKENIZER_LIMIT)


def _assemble(
    name: str,
    recipe: Recipe,
    options: EngineOptions,
    backend: Backend,
    tokenizer: Tokenizer,
    stated_limit: int,
    prompts: Prompts | None = None,
    score: torch.Tensor | None = None,
) -> LocalPooler:
    tokenizer.no_padding()  # A tokenizer.json keeps the settings of its last use.
    tokenizer.no_truncation()
    try:
        limit = _length_limit(name, options.max_model_len, stated_limit, backend.max_tokens)
        if prompts:
            inputs: InputBuilder = PromptBuilder(tokenizer, recipe, limit, backend.vocab_size, prompts)
        else:
            inputs = InputBuilder(tokenizer, recipe, limit, backend.vocab_size)
        return LocalPooler(name, recipe.task, inputs, backend, Head(name, recipe, backend.width, score))
    except BaseException:
        backend.close()
        raise


def _length_limit(name: str, wanted: int | None, stated: int, positions: int | None) -> int:
    """A checkpoint often states less than its model has positions for, and `wanted` may go up to those."""
    if wanted and positions and wanted > positions:
        raise LoadError(f"{name} has a context of {positions} tokens. Lower --max-model-len from {wanted}.")
    if wanted:
        return wanted
    if stated >= _NO_TOKENIZER_LIMIT:
        return positions or _UNSTATED_LIMIT
    return int(min(stated, positions or stated))
