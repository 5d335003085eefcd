"""A folder's config.json and generation_config.json, checked as they are read."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig

from lookup.errors import LoadError, first_line
from lookup.models.json_files import read_object, wrong_value

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"


def load_config(model: str, folder: Path) -> Any:
    """transformers' config. Code that comes with the model is never run."""
    settings = read_object(model, folder / CONFIG)
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise _unknown_type(model, settings)
    with blaming_config(model):
        if (folder / CONFIG).read_bytes().lstrip().startswith(b"{"):
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with tempfile.TemporaryDirectory() as clean_copy:  # transformers can't read past a byte order mark.
            Path(clean_copy, CONFIG).write_text(json.dumps(settings))
            return AutoConfig.from_pretrained(clean_copy, trust_remote_code=False)


def stated_eos_ids(model: str, folder: Path) -> list[int]:
    """All that either file names. A config class's own default is another model's token, so it doesn't count."""
    config = read_object(model, folder / CONFIG)
    text_config = config.get("text_config")
    places = [
        (GENERATION_CONFIG, read_object(model, folder / GENERATION_CONFIG)),
        (CONFIG, config),
        (CONFIG, text_config if isinstance(text_config, dict) else {}),
    ]
    ids: list[int] = []
    for file, settings in places:
        if (value := settings.get("eos_token_id")) is None:
            continue
        stated = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in stated):
            raise wrong_value(model, file, "eos_token_id", value, "a token's number, or a list of such numbers")
        ids += stated
    return list(dict.fromkeys(ids))


@contextmanager
def blaming_config(model: str) -> Iterator[None]:
    """Any setting can have any value, and whatever computes with a wrong one raises an error of its own kind."""
    try:
        yield
    except (
        StrictDataclassError,
        ArithmeticError,
        AttributeError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise LoadError(
            f"The config of {model} has a setting that makes no sense: {first_line(ValueError(reason))} "
            "Correct its config.json, or restore the original."
        ) from error


def _unknown_type(model: str, settings: Mapping[str, Any]) -> LoadError:
    kind = settings.get("model_type")
    if settings.get("auto_map"):
        return LoadError(
            f"{model} needs the code that comes with it, and such code is never run, even with --trust-remote-code. "
            f"Choose a version in transformers' own format, or upgrade transformers if it has learned {kind!r:.40}."
        )
    if not isinstance(kind, str):
        return wrong_value(model, CONFIG, "model_type", kind, "the name of an architecture")
    return LoadError(
        f"{model} has the model_type {kind!r:.40}, which this version of transformers doesn't know. "
        "A newer one may: run pip install --upgrade transformers."
    )
