"""The JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from lookup.errors import LoadError, first_line


def read_object(model: str, file: Path) -> dict[str, Any]:
    """The object that the file holds. A file that isn't there has no keys."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(
            f"The server can't read the {file.name} of {model}: {first_line(error)} "
            "Correct the file, or restore the original."
        ) from error
    if not isinstance(content, dict):
        raise wrong_value(model, file.name, "its content", content, "a JSON object")
    return content


def wrong_value(model: str, file: str, key: str, value: object, expected: str) -> LoadError:
    return LoadError(
        f"In the {file} of {model}, {key} is {json.dumps(value):.80}, and must be {expected}. "
        "Correct the file, or restore the original."
    )
