"""Prints recordings for `lookup replay`: the same edits, as plain text and as the string argument of a call.

Each edit renames the commonest name in the start of a module of Python's standard library, and gives all of it back.
"""

import ast
import inspect
import json
import re
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from typing import Any

MODULES = ("bisect", "colorsys", "fnmatch", "glob", "netrc", "queue", "sched", "shlex", "string", "tempfile")
LINES = 150

_STRING = {"type": "string"}
_PARAMETERS = {"type": "object", "properties": {"path": _STRING, "content": _STRING}, "required": ["path", "content"]}
_TOOL = {"name": "write_file", "description": "Replace a file's content.", "parameters": _PARAMETERS}


def recordings(bucket: str) -> Iterator[dict[str, Any]]:
    for module in MODULES:
        source = inspect.getsource(import_module(module))
        text = "".join(source.splitlines(keepends=True)[:LINES])
        names = [node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name) and node.lineno <= LINES]
        [(name, _)] = Counter(name for name in names if name != "self").most_common(1)
        edited = re.sub(rf"\b{name}\b", "renamed", text)
        question = {"role": "user", "content": f"{module}.py:\n```python\n{text}```\nRename `{name}` to `renamed`."}
        call = {"name": _TOOL["name"], "arguments": {"path": f"{module}.py", "content": edited}}
        if bucket == "plain":
            yield {"bucket": bucket, "messages": [question], "answer": f"```python\n{edited}```"}
        else:
            answer = {"role": "assistant", "tool_calls": [{"function": call}]}
            yield {"bucket": bucket, "messages": [question, answer], "tools": [{"function": _TOOL}]}


if __name__ == "__main__":
    for recording in (*recordings("plain"), *recordings("argument")):
        print(json.dumps(recording))
