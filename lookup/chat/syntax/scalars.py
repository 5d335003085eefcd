"""Numbers, words and bare text, as JSON."""

import ast
import json
from collections.abc import Collection

from lookup.chat.reader import SPACE
from lookup.chat.schema import type_of

NUMBER = r"-?(?:0|[1-9][0-9]{0,400})(?:\.[0-9]{1,400})?(?:[eE][-+]?[0-9]{1,3})?"
WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
SCALAR = rf"{SPACE}(?P<scalar>{NUMBER}|(?i:{'|'.join(WORDS)}))"


def in_string(text: str) -> str:
    """As it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def typed(text: str, types: Collection[str]) -> str:
    """Bare text as JSON: a value of one of the types if it reads as one, and otherwise a string."""
    word = text.strip()
    for load in (json.loads, ast.literal_eval):
        try:
            value = load(WORDS.get(word.lower(), word))
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        kind = type_of(json.loads(written))
        if kind != "string" and ("string" not in types or kind in types or (kind == "integer" and "number" in types)):
            return written
    return json.dumps(text, ensure_ascii=False)
