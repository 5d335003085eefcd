"""Loads a model's tokenizer."""

from pathlib import Path
from typing import Any

from lookup.errors import LoadError, first_line


def load_tokenizer(name: str, path: Path) -> Any:
    """transformers' tokenizer for a folder or a GGUF file. Imports are late, since they take seconds."""
    from transformers import AutoTokenizer

    from lookup.models.gguf.header import parts_of, read_part
    from lookup.models.gguf.vocabulary import build_tokenizer

    try:
        if path.is_dir():
            return AutoTokenizer.from_pretrained(path, trust_remote_code=False)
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
