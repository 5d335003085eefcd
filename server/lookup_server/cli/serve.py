"""The flags of `lookup serve`, and the settings that they give one model. serve_command.py runs it for each."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from lookup import EngineOptions, LoadError
from lookup.engine.params import REPEAT_WINDOW, Mode
from lookup_server.cli import options
from lookup_server.cli.console import configure_logging
from lookup_server.cli.keys import api_keys
from lookup_server.cli.peer_flags import Translation
from lookup_server.cli.values import (
    host_names,
    image_limit,
    json_object,
    lora_adapters,
    media_domains,
    merged_objects,
    read_text,
    token_count,
    web_origin,
)
from lookup_server.config import ModelConfig, ServerConfig

Default = Annotated[float | None, typer.Option(help="For requests that send none.")]
WholeDefault = Annotated[int | None, typer.Option(help="For requests that send none.")]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Settings:
    model: ModelConfig | None  # None if a flag was refused
    server: ServerConfig


def serve(
    ctx: typer.Context,
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help=options.MODEL_HELP)] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of flags, with a table for each model.")] = None,
    model_flag: Annotated[str | None, typer.Option("--model", help="MODEL, as a flag.", show_envvar=False)] = None,
    task: Annotated[
        Literal["auto", "generate", "embed", "rerank"], typer.Option(help="What the model must be able to do.")
    ] = "auto",
    revision: options.Revision = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    runner: options.Runner = "auto",
    threads: options.Threads = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API. Default: MODEL.")] = None,
    alias: Annotated[list[str] | None, typer.Option(help="Another name for it. Repeatable.")] = None,
    max_model_len: Annotated[str | None, typer.Option(help="Tokens of prompt plus answer: 8192, 32K.")] = None,
    max_num_seqs: Annotated[int, typer.Option(min=1, help="Answers generated at once.")] = 64,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait beyond those.")] = 256,
    kv_cache_gib: Annotated[
        float | None, typer.Option(min=0, help="The KV cache's size, all of which the prefix cache may fill.")
    ] = None,
    gpu_memory_utilization: Annotated[float | None, typer.Option(help="The share of a GPU's memory to take.")] = None,
    no_prefix_cache: Annotated[bool, typer.Option("--no-prefix-cache", help="Compute every prompt afresh.")] = False,
    speculation: Annotated[Mode, typer.Option(case_sensitive=False, help="A request can override this.")] = "auto",
    draft_model: options.DraftModel = None,
    no_drafter: options.NoDrafter = False,
    lora_modules: Annotated[list[str] | None, typer.Option(help="LoRA adapters to serve: NAME=PATH ...")] = None,
    lora: Annotated[list[str] | None, typer.Option(help="An adapter, named after its file. Repeatable.")] = None,
    language_model_only: Annotated[bool, typer.Option("--language-model-only", help="Refuse images.")] = False,
    limit_mm_per_prompt: Annotated[list[str] | None, typer.Option(help='Default: {"image": 16}.')] = None,
    allowed_media_domains: Annotated[list[str] | None, typer.Option(help="Hosts to fetch images from.")] = None,
    mmproj: Annotated[Path | None, typer.Option(help="A GGUF's vision tower. Default: the one beside it.")] = None,
    mm_processor_kwargs: Annotated[list[str] | None, typer.Option(help="For the image processor, as JSON.")] = None,
    corpus: Annotated[Path | None, typer.Option(help="A file from `lookup corpus build`, to draft from.")] = None,
    history: Annotated[Path | None, typer.Option(help="A file that keeps the history across restarts.")] = None,
    no_history: Annotated[bool, typer.Option("--no-history", help="Never draft from other requests.")] = False,
    no_bigram_table: Annotated[bool, typer.Option("--no-bigram-table", help="Compute nothing while idle.")] = False,
    api_key: Annotated[list[str] | None, typer.Option(help="Keys that clients must send: A,B. Repeatable.")] = None,
    api_key_file: Annotated[Path | None, typer.Option(help="A file of such keys, one a line.")] = None,
    allowed_host: Annotated[
        list[str] | None, typer.Option(help="Public names that browsers may use if there is no key.")
    ] = None,
    cors_origin: Annotated[list[str] | None, typer.Option(help="A web origin to allow, or *. Repeatable.")] = None,
    no_playground: Annotated[bool, typer.Option("--no-playground", help="Serve no page at /.")] = False,
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja file to use as the chat template.")] = None,
    default_chat_template_kwargs: Annotated[str | None, typer.Option(help="Template variables, as JSON.")] = None,
    temperature: Default = None,
    top_p: Default = None,
    top_k: WholeDefault = None,
    min_p: Default = None,
    repetition_penalty: Default = None,
    presence_penalty: Default = None,
    frequency_penalty: Default = None,
    seed: WholeDefault = None,
    repeat_last_n: Annotated[int | None, typer.Option(help="Penalize only so many last tokens.")] = None,
    repeat_penalty: Annotated[float | None, typer.Option(help="A repetition penalty on the last 64 tokens.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The most tokens in any answer.")] = None,
    override_generation_config: Annotated[str | None, typer.Option(help="Such defaults, as JSON.")] = None,
    generation_config: Annotated[
        Literal["auto", "vllm"], typer.Option(help="vllm ignores the model's sampling defaults.")
    ] = "auto",
    engine_process: Annotated[
        Literal["auto", "on", "off"], typer.Option(help="Whether the engine has its own. auto: except on a CPU.")
    ] = "auto",
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False, help="warning hides the requests.")] = "info",
) -> Settings:
    """Serve one model or several over the OpenAI API.

    The common flags of vLLM and llama-server work too.
    """
    translation: Translation = ctx.obj
    os.environ.update(translation.hub_variables)  # The hub's client reads them when it is imported.
    configure_logging(getattr(logging, log_level.upper()))
    refusals = translation.refusals

    def checked(read: Callable[..., Value], *arguments: Any, **keywords: Any) -> Value | None:
        try:
            return read(*arguments, **keywords)
        except LoadError as error:
            refusals.append(str(error))
            return None

    model = models[0] if models else None
    if translation.hub_file and model:
        model = f"{model.partition(':')[0]}:{translation.hub_file}"
    elif translation.hub_file:
        refusals.append("--hf-file needs --hf-repo.")
    # Their flags don't stop a start that has no use for a drafter.
    peer_drafter = None if no_drafter or runner == "transformers" else translation.drafter.name(model)
    if peer_drafter and draft_model and draft_model not in (peer_drafter, os.environ.get("LOOKUP_DRAFT_MODEL")):
        refusals.append(f"Two drafters are named: {draft_model} and {peer_drafter}. Name one.")
    translation.needless += translation.drafter.needless(is_used=bool(peer_drafter))
    if repeat_penalty is not None and repetition_penalty is not None:
        refusals.append("--repeat-penalty and --repetition-penalty set the same penalty. Pass only one.")
    sampling = {
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty if repeat_penalty is None else repeat_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "repeat_last_n": repeat_last_n,
        "seed": seed,
        "max_new_tokens": max_new_tokens,
    }
    defaults = checked(json_object, "--override-generation-config", override_generation_config) or {}
    defaults |= {name: value for name, value in sampling.items() if value is not None}
    if repeat_penalty is not None:
        defaults.setdefault("repeat_last_n", REPEAT_WINDOW)
    for name, value in defaults.items():
        checked(EngineOptions, sampling_defaults={name: value})
    max_images = checked(image_limit, limit_mm_per_prompt or ())
    peer_size = checked(_settle_conditional_flags, translation, device.lower(), runner) or 1
    engine_options = checked(
        EngineOptions,
        device=device.lower(),
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        runner=runner,
        threads=threads,
        tensor_parallel_size=tensor_parallel_size if tensor_parallel_size > 1 else peer_size,
        max_model_len=checked(token_count, max_model_len),
        max_num_seqs=max_num_seqs,
        max_queue=max_queue,
        kv_cache_gib=kv_cache_gib,
        prefix_cache=not no_prefix_cache,
        speculation=speculation,
        draft_model=peer_drafter or draft_model,
        use_drafter=not no_drafter,
        corpus=corpus,
        history=history,
        use_history=not no_history,
        bigram_table=not no_bigram_table,
        chat_template=checked(read_text, "--chat-template", chat_template) if chat_template else None,
        revision=revision,
        gpu_memory_utilization=gpu_memory_utilization,
        generation_config=generation_config,
        sampling_defaults=defaults,
        lora_modules=checked(lora_adapters, lora_modules or (), lora or ()) or {},
        language_model_only=language_model_only or max_images == 0,
        max_images=max_images or EngineOptions.max_images,
        mmproj=mmproj,
        mm_processor_kwargs=checked(merged_objects, "--mm-processor-kwargs", mm_processor_kwargs or ()) or {},
    )
    names = [served_model_name, *(name.strip() for each in alias or () for name in each.split(","))]
    variables = checked(json_object, "--default-chat-template-kwargs", default_chat_template_kwargs) or {}
    server_config = ServerConfig(
        host=host,
        port=port,
        keys=checked(api_keys, api_key or (), api_key_file) or [],
        origins=[origin for each in cors_origin or () if each and (origin := checked(web_origin, each))],
        allowed_hosts=[name for each in allowed_host or () for name in checked(host_names, each) or ()],
        playground=not no_playground,
        media_domains=[name for each in allowed_media_domains or () for name in checked(media_domains, each) or ()],
        own_process={"auto": None, "on": True, "off": False}[engine_process],
    )
    if engine_options is None:
        return Settings(None, server_config)
    model_config = ModelConfig(
        model=model,
        options=engine_options,
        names=list(dict.fromkeys(filter(None, names))),
        task=None if task == "auto" else task,
        template_variables=translation.template_variables | variables,
    )
    return Settings(model_config, server_config)


def _settle_conditional_flags(translation: Translation, device: str, runner: str) -> int:
    """Returns the tensor-parallel size that llama-server's flags ask for."""
    from lookup_server.launch import accelerator_count

    sizes = []
    for flag in translation.conditional:
        accelerators = accelerator_count(device, runner)
        if accelerators <= {"cpu": 0, "one device": 1}[flag.hardware]:
            translation.needless.append(flag.written)
        elif flag.ranks is None:
            translation.refusals.append(flag.refusal)
        else:
            sizes.append(accelerators if flag.ranks == "all" else flag.ranks)
    return min(sizes, default=1)
