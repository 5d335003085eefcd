"""An agent's workload: one growing conversation, with file contents as tool results and edits as answers.

The history is scripted, so every server gets the same prompts, whatever it answered before. Tool results are user
messages, which every chat template renders.
"""

import ast
import bisect
import itertools
import sysconfig
from pathlib import Path

from lookup import LoadError
from lookup_server.bench.entrant import CountTokens
from lookup_server.bench.race import Round
from lookup_server.bench.results import Part
from lookup_server.bench.tasks import PlainMessage, Task, user

_MODULES = (
    "base64",
    "difflib",
    "gettext",
    "heapq",
    "mimetypes",
    "platform",
    "tempfile",
    "tokenize",
    "traceback",
    "uuid",
)
_SYSTEM = "You are a coding agent. You read files with tools, and reply with edits."
_MESSAGE_TOKENS = 6  # about what a chat template adds to each message


def conversation_tokens(messages: list[PlainMessage], count: CountTokens) -> int:
    return sum(count(message["content"]) + _MESSAGE_TOKENS for message in messages)


def agent_rounds(tokens: int, turns: int, answer_tokens: int, count: CountTokens) -> list[Round]:
    """A round for each turn. The conversation grows evenly, and has about `tokens` after the last answer."""
    history: list[PlainMessage] = [{"role": "system", "content": _SYSTEM}]
    rounds = []
    for turn, module in zip(range(1, turns + 1), itertools.cycle(_MODULES)):
        room = tokens * turn // turns - answer_tokens - conversation_tokens(history, count) - _MESSAGE_TOKENS
        request, edit = _exchange(f"{module}.py", room, answer_tokens, count)
        prompt = [*history, user(request)]
        rounds.append(Round(Part.AGENT, str(tokens), [Task(f"turn {turn}", "", prompt, max_tokens=answer_tokens)]))
        history = [*prompt, {"role": "assistant", "content": edit}]
    needed = conversation_tokens(rounds[-1].tasks[0].messages, count) + answer_tokens
    if needed > tokens:
        raise LoadError(f"{turns} turns need {needed} tokens. Raise --agent-tokens, or lower --agent-turns.")
    return rounds


def _exchange(file: str, room: int, answer_tokens: int, count: CountTokens) -> tuple[str, str]:
    """A request with as much of the file as fits in `room` tokens, and the right answer to it."""
    source = Path(sysconfig.get_path("stdlib"), file).read_text("utf-8")
    lines = source.splitlines(keepends=True)
    name, start, end = _function_to_edit(source, answer_tokens, count)
    renamed = f"{name}_v2"

    def request(margin: int) -> str:
        excerpt = "".join(lines[max(start - margin, 0) : end + margin])
        return (
            f'Result of read_file("{file}"):\n```python\n{excerpt}```\n\n'
            f"Rename the function `{name}` to `{renamed}`. Reply with the whole updated function."
        )

    fitting = bisect.bisect_right(range(len(lines)), room, key=lambda margin: count(request(margin)))
    edited = "".join(lines[start:end]).replace(f"def {name}(", f"def {renamed}(", 1)
    return request(max(fitting - 1, 0)), f"```python\n{edited}```"


def _function_to_edit(source: str, answer_tokens: int, count: CountTokens) -> tuple[str, int, int]:
    """The name and the range of lines of the shortest function that fills an answer, or else of the longest."""
    lines = source.splitlines(keepends=True)
    sizes = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and node.end_lineno:
            start = node.lineno - 1
            sizes[node.name, start, node.end_lineno] = count("".join(lines[start : node.end_lineno]))
    by_size = sorted(sizes, key=sizes.__getitem__)
    return next((each for each in by_size if sizes[each] >= answer_tokens), by_size[-1])
