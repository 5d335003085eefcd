"""Loads a model's tokenizer."""

import inspect
import json
from pathlib import Path
from typing import Any

from lookup.errors import LoadError, first_line
from lookup.models.json_files import read_object

_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def load_tokenizer(name: str, path: Path) -> Any:
    """transformers' tokenizer for a folder or a GGUF file. Imports are late, since they take seconds."""
    from transformers import AutoTokenizer

    from lookup.models.gguf.header import parts_of, read_part
    from lookup.models.gguf.vocabulary import build_tokenizer

    try:
        if (path / "tokenizer.json").is_file():
            return _with_image_template(_from_tokenizer_json(path), name, path)
        if path.is_dir():
            return _with_image_template(AutoTokenizer.from_pretrained(path, trust_remote_code=False), name, path)
        return build_tokenizer(read_part(path.with_name(parts_of(path.name)[0])))
    except LoadError:
        raise
    except Exception as error:  # transformers and tokenizers raise many types for missing or damaged files
        others = [file for file in ("tokenizer.model", "tekken.json") if (path / file).is_file()]
        if others and not (path / "tokenizer.json").is_file():
            raise LoadError(
                f"{name} has its tokenizer only as {others[0]}, which can't be read here. "
                "Put a tokenizer.json beside it, or serve a GGUF file of the model."
            ) from error
        raise LoadError(f"Can't load the tokenizer of {name}: {first_line(error)} Download it again.") from error


def _with_image_template(tokenizer: Any, name: str, folder: Path) -> Any:
    """Some image-text models keep their template only in their processor's file, or keep one for text beside it."""
    template = read_object(name, folder / "chat_template.json").get("chat_template")
    if isinstance(template, str) and "image" not in str(tokenizer.chat_template):
        tokenizer.chat_template = template
    return tokenizer


def _from_tokenizer_json(folder: Path) -> Any:
    """The file decides every step, from the normalizer to the BOS token, and the decoder.

    A model's own class in transformers would keep only the vocabulary, and build the other steps as it sees fit.
    tokenizer_config.json still gives the templates, the special tokens' roles, and added tokens that the file lacks.
    """
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast

    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, split_special_tokens=False, fix_mistral_regex=False)
    backend = tokenizer.backend_tokenizer
    loaded = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for entry in added:
        flags = {flag: entry[flag] for flag in _MATCHING_FLAGS}
        token = loaded.get(entry["content"])
        if token is not None and any(getattr(token, flag) != value for flag, value in flags.items()):
            backend.add_tokens([AddedToken(token.content, special=token.special, **flags)])
    for role, piece in _default_special_tokens(folder).items():
        if role not in tokenizer.init_kwargs and piece in loaded:
            setattr(tokenizer, role, piece)
    if getattr(backend.model, "dropout", None):  # It is for training, and makes the ids random.
        backend.model.dropout = None
    return tokenizer


def _default_special_tokens(folder: Path) -> dict[str, str]:
    """By role. An old checkpoint, such as GPT-2's, leaves these to its tokenizer class."""
    from transformers import PreTrainedConfig
    from transformers.models.auto import tokenization_auto as auto

    name = auto.get_tokenizer_config(folder).get("tokenizer_class")
    if not name and (folder / "config.json").is_file():
        config, _ = PreTrainedConfig.get_config_dict(folder)
        name = auto.TOKENIZER_MAPPING_NAMES.get(config.get("model_type"))
    if not name or not (tokenizer_class := auto.tokenizer_class_from_name(name.removesuffix("Fast"))):
        return {}
    parameters = inspect.signature(tokenizer_class.__init__).parameters
    roles = [role for role in ("bos_token", "eos_token", "unk_token", "pad_token") if role in parameters]
    return {role: str(parameters[role].default) for role in roles}
