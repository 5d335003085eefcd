"""What a checkpoint says about pooling, in sentence-transformers' files or in a GGUF's metadata. It needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lookup.errors import LoadError, first_line
from lookup.models.gguf.header import Header, read_header
from lookup.models.json_files import read_object, wrong_value
from lookup.pooling.base import Task

GGUF_SCORE_TENSOR = "cls.output.weight"

_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = "sentence_bert_config.json"
# By their flags in older files, and in the order in which several are concatenated.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_GGUF_RANK = 4
# They can't generate, so they embed even without sentence-transformers' files.
_ENCODERS = (
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet"),
    *("nomic_bert", "roberta", "xlm-roberta"),
)


class Module(NamedTuple):
    kind: str  # the name of its class in sentence-transformers
    folder: Path


@dataclass(frozen=True, kw_only=True)
class Recipe:
    task: Task
    modes: tuple[str, ...] = ()  # of pooling. A cross-encoder has none, since its own head pools.
    pools_prompt: bool = True  # whether the prompt's tokens count in the pooling
    modules: tuple[Module, ...] = ()  # those that follow the pooling
    sigmoid: bool = False  # whether a score goes through one
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    answer_ids: tuple[int, ...] = ()  # of "yes" and "no", where the files name the tokens that a reranker compares


def folder_task(name: str, folder: Path) -> Task:
    config = read_object(name, folder / "config.json")
    kinds = [module.kind for module in _read_modules(name, folder)]
    if "LogitScore" in kinds or read_object(name, folder / _SETTINGS).get("model_type") == "CrossEncoder":
        return "rerank"
    if kinds:
        return "embed"
    # The first Qwen3-Rerankers differ from a language model only by their names.
    is_qwen_reranker = config.get("model_type") == "qwen3" and "rerank" in _repo_name(name, folder).lower()
    if is_classifier(config.get("architectures")) or is_qwen_reranker:
        return "rerank"
    return "embed" if config.get("model_type") in _ENCODERS else "generate"


def gguf_task(header: Header) -> Task:
    pooling = header.get("pooling_type", 0)
    if pooling == _GGUF_RANK or GGUF_SCORE_TENSOR in header.tensors:
        return "rerank"
    return "embed" if pooling in tuple(_GGUF_MODES) or header.architecture == "bert" else "generate"


def is_classifier(architectures: object) -> bool:
    return "ForSequenceClassification" in str(architectures)


def read_recipe(name: str, path: Path, task: Task) -> Recipe:
    return _folder_recipe(name, path, task) if path.is_dir() else _gguf_recipe(path, task)


def _gguf_recipe(file: Path, task: Task) -> Recipe:
    if task == "rerank":
        return Recipe(task=task, modes=("lasttoken",), sigmoid=True)
    mode = _GGUF_MODES.get(read_header(file).get("pooling_type", 0), "mean")
    return Recipe(task=task, modes=(mode,), modules=(Module("Normalize", file),))  # llama-server always normalizes.


def _folder_recipe(name: str, folder: Path, task: Task) -> Recipe:
    config = read_object(name, folder / "config.json")
    settings = read_object(name, folder / _SETTINGS)
    transformer = read_object(name, folder / _TRANSFORMER_SETTINGS)
    modules = [module for module in _read_modules(name, folder) if module.kind != "Dropout"]
    if modules and modules.pop(0) != Module("Transformer", folder):
        raise LoadError(f"The {_MODULES} of {name} must start with a Transformer in the model's own folder.")

    modes: tuple[str, ...] = ()
    pooling: dict[str, Any] = {}
    answer_ids: tuple[int, ...] = ()
    if modules and modules[0].kind == "Pooling":
        pooling = module_settings(name, modules.pop(0))
        modes = _pooling_modes(name, pooling)
    elif modules and modules[0].kind == "LogitScore":
        score = module_settings(name, modules.pop(0))
        answer_ids = tuple(score[key] for key in ("true_token_id", "false_token_id") if score.get(key) is not None)
        modes = ("lasttoken",)
    elif task == "embed" and (folder / _MODULES).is_file():
        raise LoadError(f"{name} has no Pooling module after its Transformer. Only dense embedders are served.")
    elif task == "embed":
        modes = ("mean",)
    elif config.get("model_type") == "qwen3" or not is_classifier(config.get("architectures")):
        modes = ("lasttoken",)

    max_tokens = transformer.get("max_seq_length")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise wrong_value(name, _TRANSFORMER_SETTINGS, "max_seq_length", max_tokens, "a positive whole number")
    prompts = settings.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise wrong_value(name, _SETTINGS, "prompts", prompts, "an object of texts")
    default = settings.get("default_prompt_name")
    if default not in (None, *prompts):
        raise wrong_value(name, _SETTINGS, "default_prompt_name", default, "the name of one of its prompts")
    return Recipe(
        task=task,
        modes=modes,
        pools_prompt=bool(pooling.get("include_prompt", True)),
        modules=tuple(modules),
        sigmoid=task == "rerank" and _has_sigmoid(name, config, settings, is_language_model=bool(modes)),
        max_tokens=max_tokens,
        lower_case=bool(transformer.get("do_lower_case")),
        prompts={key: text or "" for key, text in prompts.items()},
        default_prompt=prompts.get(default) or "",
        answer_ids=answer_ids,
    )


def module_settings(name: str, module: Module) -> dict[str, Any]:
    file = module.folder / "config.json"
    if not file.is_file():
        raise LoadError(f"{name} lacks {module.folder.name}/config.json, which its {_MODULES} needs.")
    return read_object(name, file)


def _read_modules(name: str, folder: Path) -> list[Module]:
    if not (folder / _MODULES).is_file():
        return []
    try:
        entries = json.loads((folder / _MODULES).read_bytes())
        return [Module(entry["type"].rpartition(".")[2], folder / entry["path"]) for entry in entries]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise LoadError(
            f"The {_MODULES} of {name} must list modules, each with a type and a path: {first_line(error)}"
        ) from error


def _pooling_modes(name: str, settings: Mapping[str, Any]) -> tuple[str, ...]:
    stated = settings.get("pooling_mode") or [mode for flag, mode in _MODES.items() if settings.get(flag)] or "mean"
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    if any(mode not in _MODES.values() for mode in modes):
        raise wrong_value(name, "Pooling module", "pooling_mode", stated, f"among {', '.join(_MODES.values())}")
    return modes


def _has_sigmoid(name: str, config: Mapping[str, Any], settings: Mapping[str, Any], is_language_model: bool) -> bool:
    """Each version of sentence-transformers has kept a reranker's activation in another place."""
    if is_language_model and config.get("model_type") == "qwen3":
        return True  # Its score is the probability of "yes", whatever the file's format.
    section = config.get("sentence_transformers")
    stated = (
        settings.get("activation_fn")
        or (isinstance(section, dict) and section.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    kind = str(stated).rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise LoadError(f"{name} puts its scores through {kind:.40}. Only Sigmoid and Identity are implemented.")
    return kind == "Sigmoid"


def _repo_name(name: str, folder: Path) -> str:
    """A folder in the hub's cache is named after its commit."""
    return folder.parent.parent.name if folder.parent.name == "snapshots" else Path(name).resolve().name
