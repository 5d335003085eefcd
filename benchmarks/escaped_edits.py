"""Prints recordings for `lookup replay`: the same edits, as plain text and as the string argument of a call.

Each edit renames the commonest name in some code from Python's standard library, and gives all of it back. A long edit
has the start of a module, and a short one has a function.
"""

import ast
import inspect
import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

MODULES = ("bisect", "colorsys", "fnmatch", "glob", "netrc", "queue", "sched", "shlex", "string", "tempfile")
LINES = 150
SHORT = range(600, 1801)  # characters

_STRING = {"type": "string"}
_PARAMETERS = {"type": "object", "properties": {"path": _STRING, "content": _STRING}, "required": ["path", "content"]}
_TOOL = {"name": "write_file", "description": "Replace a file's content.", "parameters": _PARAMETERS}


def recordings(bucket: str) -> Iterator[dict[str, Any]]:
    """The long edits. `bucket` is "plain" or "argument"."""
    for module in MODULES:
        source = inspect.getsource(import_module(module))
        text = "".join(source.splitlines(keepends=True)[:LINES])
        names = [node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name) and node.lineno <= LINES]
        yield {"bucket": bucket, **_edit(module, text, names, plain=bucket == "plain")}


def short_recordings(bucket: str, modules: Iterable[str] = MODULES) -> Iterator[dict[str, Any]]:
    """An edit of every function and method of a short length in these modules."""
    for module in modules:
        source = inspect.getsource(import_module(module))
        lines = source.splitlines(keepends=True)
        for function in ast.walk(ast.parse(source)):
            if not isinstance(function, ast.FunctionDef):
                continue
            text = textwrap.dedent("".join(lines[function.lineno - 1 : function.end_lineno]))
            names = [node.id for node in ast.walk(function) if isinstance(node, ast.Name)]
            if len(text) in SHORT and set(names) - {"self"}:
                yield {"bucket": f"short {bucket}", **_edit(module, text, names, plain=bucket == "plain")}


def _edit(module: str, text: str, names: list[str], plain: bool) -> dict[str, Any]:
    [(name, _)] = Counter(name for name in names if name != "self").most_common(1)
    edited = re.sub(rf"\b{name}\b", "renamed", text)
    question = {"role": "user", "content": f"{module}.py:\n```python\n{text}```\nRename `{name}` to `renamed`."}
    if plain:
        return {"messages": [question], "answer": f"```python\n{edited}```"}
    call = {"name": _TOOL["name"], "arguments": {"path": f"{module}.py", "content": edited}}
    answer = {"role": "assistant", "tool_calls": [{"function": call}]}
    return {"messages": [question, answer], "tools": [{"function": _TOOL}]}


if __name__ == "__main__":
    for edits in (recordings, short_recordings):
        for recording in (*edits("plain"), *edits("argument")):
            print(json.dumps(recording))
