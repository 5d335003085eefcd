"""Loads a model and builds the engine's parts around it."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lookup.engine.adapters import Adapter, identify_adapters
from lookup.engine.defaults import ModelDefaults
from lookup.engine.drafting import Drafting
from lookup.engine.events import StepReport
from lookup.engine.generation_config import GenerationSettings, read_settings
from lookup.engine.image_encoder import ImageEncoder
from lookup.engine.loop import DecodeLoop
from lookup.engine.params import CPU_MODEL, GPU_MODEL, EngineOptions, Mode
from lookup.engine.recording import CACHED_TOKENS, Recorder
from lookup.engine.replay_drafting import ReplayDrafting
from lookup.engine.scheduler import Scheduler
from lookup.engine.warm_up import warm_up
from lookup.errors import LoadError, first_line
from lookup.host import usable_cores
from lookup.kv_cache.retention import CPU_LIMIT_BYTES
from lookup.kv_cache.slots import SlotPool
from lookup.models.checkpoint import Checkpoint
from lookup.models.download import fetch
from lookup.models.drafters.discovery import DrafterFiles, find_drafter
from lookup.progress import Progress
from lookup.runners.base import Runner, RunnerOptions
from lookup.runners.memory import GIB, gib_for
from lookup.runners.parallel.devices import require_devices_before_download
from lookup.runners.select import load_runner, resolve_device
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.ngram.corpus import open_corpus
from lookup.spec_decode.ngram.files import Vocabulary
from lookup.spec_decode.ngram.history import History, HistoryFile
from lookup.spec_decode.profile_run import SAMPLE_TEXT, measure_costs
from lookup.spec_decode.proposers.bigram_table import LEAD_IN, BigramTable, cache_file
from lookup.spec_decode.proposers.recycling import RecyclingProposer
from lookup.spec_decode.proposers.trained import TrainedProposer
from lookup.spec_decode.speculator import Speculator
from lookup.text.grammar import Grammars
from lookup.text.tokenizer import Tokenizer
from lookup.text.vocabulary import fingerprint

if TYPE_CHECKING:
    from lookup.multimodal.tower import Tower

logger = logging.getLogger(__name__)

MIN_PREFILL_BUDGET = 32  # tokens of each step that are left for prefill, however many sequences are decoding
_FOR_POOLING: dict[str, Any] = {
    "speculation": "off",
    "corpus": None,
    "history": None,
    "use_history": False,
    "draft_model": None,
    "language_model_only": True,
    "mmproj": None,
}


@dataclass(frozen=True)
class EngineParts:
    model: str
    max_model_len: int
    speculation: Mode
    tokenizer: Tokenizer
    defaults: ModelDefaults
    grammars: Grammars
    runner: Runner
    loop: DecodeLoop
    bigram_table: BigramTable | None
    history_file: HistoryFile | None
    adapters: dict[str, Adapter]


def open_model(model: str | None, options: EngineOptions, progress: Progress) -> tuple[Checkpoint, RunnerOptions]:
    """Fetch the model, and settle what its runner needs to know."""
    device = resolve_device(options.device, options.runner)
    model = model or (CPU_MODEL if device.type == "cpu" else GPU_MODEL)
    if not options.local_path:
        require_devices_before_download(model, device, options.threads, options.tensor_parallel_size)
    path = options.local_path or fetch(model, progress, revision=options.revision)
    checkpoint = Checkpoint(model, path, options.quantization)
    return checkpoint, RunnerOptions(
        device=device,
        dtype=None if options.dtype == "auto" else getattr(torch, options.dtype),
        kv_dtype=None if options.kv_cache_dtype == "auto" else getattr(torch, options.kv_cache_dtype),
        threads=options.threads or usable_cores(),
        max_model_len=checkpoint.fit_context(options.max_model_len),
        max_num_seqs=options.max_num_seqs,
        kv_cache_bytes=None if options.kv_cache_gib is None else int(options.kv_cache_gib * GIB),
        context_is_fixed=options.max_model_len is not None,
        memory_share=options.gpu_memory_utilization,
    )


def open_drafter(checkpoint: Checkpoint, options: EngineOptions, progress: Progress) -> DrafterFiles | None:
    """Fetch the trained drafter that the options name, or else the model's own if the default mode would use it."""
    named = str(options.draft_model) if options.draft_model else None
    if not (options.use_drafter and (named or options.speculation in ("auto", "drafter"))):
        return None
    return find_drafter(checkpoint, named, progress, revision=options.revision)


def build_engine(
    model: str | None,
    options: EngineOptions,
    progress: Progress,
    on_step: Callable[[StepReport], object] | None,
    pools: bool = False,
    recorded_layers: tuple[int, ...] = (),
) -> EngineParts:
    if pools:
        # It renders no chats, and a reranker's own template would be refused for leaving a user's message out.
        options = dataclasses.replace(options, chat_template="{{ messages[-1].content }}", **_FOR_POOLING)
    checkpoint, runner_options = open_model(model, options, progress)
    runner_options = dataclasses.replace(runner_options, pools=pools, pooled_layers=recorded_layers)
    if pools:
        checkpoint.allow_no_head()
    settings = read_settings(checkpoint, options)
    tokenizer = Tokenizer(
        checkpoint.name,
        checkpoint.path,
        runner_options.max_model_len,
        options.chat_template,
        mmproj=options.mmproj,
        processor_kwargs=options.mm_processor_kwargs,
        max_images=options.max_images,
        language_model_only=options.language_model_only,
    )
    files = _open_files(checkpoint.name, tokenizer, options)
    drafter = open_drafter(checkpoint, options, progress)
    runner = load_runner(
        options.runner,
        checkpoint,
        runner_options,
        progress,
        drafter,
        adapters=options.lora_modules,
        images=tokenizer.images is not None,
        tensor_parallel_size=options.tensor_parallel_size,
    )
    try:
        return _build_around(
            runner, runner_options, checkpoint, tokenizer, settings, files, drafter, options, progress, on_step
        )
    except BaseException:
        runner.close()  # It has threads, and perhaps the processes of other ranks.
        raise


def _build_around(
    runner: Runner,
    runner_options: RunnerOptions,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    settings: GenerationSettings,
    files: tuple[np.ndarray | None, History | None, HistoryFile | None],
    drafter: DrafterFiles | None,
    options: EngineOptions,
    progress: Progress,
    on_step: Callable[[StepReport], object] | None,
) -> EngineParts:
    corpus, history, history_file = files
    pools = runner_options.pools
    if options.speculation == "drafter" and not runner.drafter:
        raise LoadError(f"--speculation drafter needs a trained drafter, and {checkpoint.name} has none.")
    context = _context(runner, runner_options.max_model_len, options)
    tokenizer.fit_model(runner.vocab_size, context)

    speculation = options.speculation if runner.supports_drafts else "off"
    # Other programs need the host's memory too, unless the user has set some aside.
    limit_bytes = CPU_LIMIT_BYTES if runner.device.type == "cpu" and options.kv_cache_gib is None else None
    if runner_options.pooled_layers:
        limit_bytes = CPU_LIMIT_BYTES + CACHED_TOKENS * runner.slot_bytes
    pool = SlotPool(runner.pool_size, options.prefix_cache and runner.supports_rollback, limit_bytes)
    eos_ids = {*checkpoint.eos_ids, *tokenizer.eos_ids}
    # An answer's text usually leaves special tokens out, so a stop string that is one must match by its id.
    eos_ids |= _special_ids(tokenizer, settings.stop_strings)
    defaults = ModelDefaults(settings, eos_ids, runner.vocab_size, context, speculation)

    progress("Compiling and warming up", 0, None)
    speculator = (
        Speculator(runner.vocab_size, [])
        if pools
        else default_speculator(runner.vocab_size, history, corpus, tokenizer)
    )
    if drafter and runner.drafter:
        _add_drafter(speculator, runner, drafter, context)
    warm_up(runner, pool, speculator, defaults, tokenizer)

    token_budget = max(runner.token_budget, options.max_num_seqs + MIN_PREFILL_BUDGET)
    costs = StepCosts(np.ones(token_budget + 1), learns=False)
    if runner.supports_drafts and not pools:
        sample_tokens = np.array(tokenizer.encode_fragment(SAMPLE_TEXT), np.int32)
        costs = measure_costs(runner, token_budget, context, sample_tokens)

    lead_in = tokenizer.encode_fragment(LEAD_IN)
    bigram_table = None
    can_share_lead_in = runner.supports_rollback and len(lead_in) < min(context, pool.nodes_available)
    if speculation in ("auto", "lookup") and can_share_lead_in:
        bigram_table = BigramTable(
            rows=speculator.proposer(RecyclingProposer).bigrams,
            file=cache_file(checkpoint),
            lead_in=lead_in,
            runner=runner,
            pool=pool,
            fills=options.bigram_table,
        )
    scheduler = Scheduler(pool, runner, token_budget, options.max_num_seqs)
    drafting = (
        ReplayDrafting(speculator, costs, runner)
        if runner.replays
        else Drafting(speculator, costs, runner.supports_trees)
    )
    rank_threads = max(1, runner_options.threads // options.tensor_parallel_size)
    encoder = _image_encoder(checkpoint, tokenizer, runner, rank_threads)
    recorder = Recorder() if runner_options.pooled_layers else None
    return EngineParts(
        model=checkpoint.name,
        max_model_len=context,
        speculation=speculation,
        tokenizer=tokenizer,
        defaults=defaults,
        grammars=Grammars(tokenizer.to_json, runner.vocab_size, defaults.eos_ids),
        runner=runner,
        loop=DecodeLoop(runner, scheduler, drafting, on_step, encoder, recorder),
        bigram_table=bigram_table,
        history_file=history_file,
        adapters=identify_adapters(runner.adapters, options),
    )


def _image_encoder(checkpoint: Checkpoint, tokenizer: Tokenizer, runner: Runner, threads: int) -> ImageEncoder | None:
    processor = tokenizer.images
    if processor is None or not runner.image_levels:
        return None

    def load() -> "Tower":
        from lookup.multimodal.tower import load_tower

        return load_tower(checkpoint, processor, runner.device, runner.dtype)

    return ImageEncoder(load, threads)


def _add_drafter(speculator: Speculator, runner: Runner, files: DrafterFiles, context: int) -> None:
    """This runs its first passes. As in loading, only a drafter that the user named can stop the start."""
    try:
        proposer = TrainedProposer(runner, context)
    except Exception as error:
        if files.named:
            raise LoadError(f"The drafter {files.name} can't run: {first_line(error)}") from error
        logger.warning("Not using the drafter %s: %s", files.name, first_line(error))
        runner.drafter = None
        return
    speculator.set_proposers([*speculator.proposers, proposer])


def _special_ids(tokenizer: Tokenizer, texts: tuple[str, ...]) -> set[int]:
    """The special tokens that are written as one of `texts`."""
    tokens = {token for text in texts for token in tokenizer.encode_fragment(text)}
    return {token for token in tokens & tokenizer.special_ids if tokenizer.decode([token]) in texts}


def _open_files(
    model: str, tokenizer: Tokenizer, options: EngineOptions
) -> tuple[np.ndarray | None, History | None, HistoryFile | None]:
    """Before the weights are loaded, so that a wrong file is reported at once."""
    history = History() if options.use_history else None
    if not (options.corpus or options.history):
        return None, history, None
    vocabulary = Vocabulary(fingerprint(tokenizer), model)
    corpus = open_corpus(Path(options.corpus).expanduser(), vocabulary).index if options.corpus else None
    if history and options.history:
        return corpus, history, HistoryFile(history, Path(options.history).expanduser(), vocabulary)
    return corpus, history, None


def _context(runner: Runner, wanted: int, options: EngineOptions) -> int:
    """Any one request must fit in the pool, or preemption could never make room for it."""
    size = runner.pool_size
    if wanted <= size.context:
        return wanted
    if options.max_model_len:
        raise LoadError(
            f"The KV cache holds {size.context} tokens{' beside one recurrent state' if size.states else ''}, fewer "
            f"than --max-model-len {wanted}. Lower that, or raise --kv-cache-gib to "
            f"{gib_for(size.kv_cache_spec, wanted)}."
        )
    logger.warning("Serving a context of %d tokens, not %d: raise --kv-cache-gib for more.", size.context, wanted)
    return size.context
