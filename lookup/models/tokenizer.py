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
        raise LoadError(f"Can't load the tokenizer of {name}: {first_line(error)} Download it again.") from error
