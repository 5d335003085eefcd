"""Gives each tool result to its own call.

Most templates print neither ids nor names, so a result's place is all that tells the model whose it is. The others
look a call up by its id. So results come right after their calls, in the calls' order, and no id is used twice.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from lookup.chat.capabilities import Message
from lookup.chat.texts import FILLER, joined, with_name_in_text
from lookup.text.pacing import pace

RESULT_MARKERS = ("<tool_response>", "</tool_response>")
NO_RESULT = "No result was given for this call."
_UNCALLED = "This result belongs to none of the calls above."


@dataclass
class _Call:
    call: Message
    results: list[Message] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.call["function"]["name"])


@dataclass
class _Round:
    """An assistant's message, and all that comes before the next one. The first round has no such message."""

    answer: Message | None
    following: list[Message] = field(default_factory=list)
    calls: list[_Call] = field(default_factory=list)


def with_results_in_place(messages: Sequence[Message]) -> list[Message]:
    rounds = _rounds(messages)
    earlier: dict[str, _Call] = {}
    for each in rounds:
        _assign(each, earlier)
        earlier.update((call.call["id"], call) for call in each.calls if call.call.get("id"))
    ids = _Ids()
    placed = [message for each in rounds for message in _written(each, ids, last=each is rounds[-1])]
    if messages[-1]["role"] == "tool" and placed[-1]["role"] == "assistant":  # A late result has gone to its call.
        placed.append({"role": "user", "content": FILLER})
    return placed


def as_user_message(result: Message) -> Message:
    """A result, for a place where the template takes none."""
    return {"role": "user", "content": "\n".join((RESULT_MARKERS[0], result["content"], RESULT_MARKERS[1]))}


def _rounds(messages: Sequence[Message]) -> list[_Round]:
    """Some clients send one answer as several messages. Then there are more results than the last has calls."""
    pieces = [_Round(None)]
    for message in messages:
        pace()
        if message["role"] == "assistant":
            pieces.append(_Round(message, calls=[_Call(call) for call in message.get("tool_calls") or ()]))
        else:
            pieces[-1].following.append(message)
    rounds: list[_Round] = []
    waiting: list[_Round] = []  # adjacent answers, from one with calls on
    for piece in pieces:
        if not piece.following and (waiting or piece.calls):
            waiting.append(piece)
            continue
        if waiting and sum(message["role"] == "tool" for message in piece.following) > len(piece.calls):
            parts = [*waiting, piece]
            answer = joined([part.answer for part in parts if part.answer])
            rounds.append(_Round(answer, piece.following, [call for part in parts for call in part.calls]))
        else:
            rounds += [*waiting, piece]
        waiting = []
    return rounds + waiting


class _Unanswered:
    """A round's calls, to be found by id, by name or by both. None stands for any."""

    def __init__(self, calls: Sequence[_Call]) -> None:
        self._queues: dict[tuple[str | None, str | None], deque[_Call]] = defaultdict(deque)
        for call in calls:
            pace()
            for call_id in {call.call.get("id") or None, None}:
                for name in {call.name, call.name.rpartition(".")[2], None}:  # A result may leave out the namespace.
                    self._queues[call_id, name].append(call)

    def first(self, call_id: str | None, name: str | None) -> _Call | None:
        queue = self._queues[call_id, name]
        while queue and queue[0].results:
            queue.popleft()
        return queue[0] if queue else None


def _assign(current: _Round, earlier: dict[str, _Call]) -> None:
    """Move the round's results to their calls. Ids come first, then names, and then the order."""
    pace()
    unanswered = _Unanswered(current.calls)
    by_id = {call.call.get("id"): call for call in current.calls}
    results = {at: message for at, message in enumerate(current.following) if message["role"] == "tool"}
    assigned: set[int] = set()

    def give(at: int, call: _Call | None) -> None:
        if call:
            call.results.append(results[at])
            assigned.add(at)

    unplaced = []
    for at, result in results.items():
        pace()
        call_id = result.get("tool_call_id")
        if call_id and call_id in by_id:
            named = unanswered.first(call_id, result.get("name") or None)
            give(at, named or unanswered.first(call_id, None) or by_id[call_id])
        elif call_id in earlier:
            give(at, None if earlier[call_id].results else earlier[call_id])
        else:
            unplaced.append(at)
    # A client that makes up its own ids still sends one result for each call. Otherwise such an id is another call's.
    open_calls = [call for call in current.calls if not call.results]
    ids_differ = len(open_calls) == len(current.calls) or not any(call.call.get("id") for call in open_calls)
    if not (ids_differ and len(unplaced) == len(open_calls)):
        unplaced = [at for at in unplaced if not results[at].get("tool_call_id")]
    for at in sorted(unplaced, key=lambda at: not results[at].get("name")):
        give(at, unanswered.first(None, results[at].get("name") or None))
    current.following = [message for at, message in enumerate(current.following) if at not in assigned]


class _Ids:
    """An id that is empty or taken is replaced, in a way that later messages don't change."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._spare = (f"call{number:05}" for number in count())

    def unique(self, call_id: str | None) -> str:
        pace()
        while not call_id or call_id in self._taken:
            call_id = next(self._spare)
        self._taken.add(call_id)
        return call_id


def _written(current: _Round, ids: _Ids, last: bool) -> Iterator[Message]:
    calls = [{**call.call, "id": ids.unique(call.call.get("id"))} for call in current.calls]
    if current.answer:
        yield {**current.answer, "tool_calls": calls} if calls else current.answer
    # A call with no result gets a note, wherever another result could be taken for its own.
    answered = any(call.results for call in current.calls)
    strays = any(message["role"] == "tool" for message in current.following)
    if answered or strays or not (current.following or last):
        for call, written in zip(current.calls, calls, strict=True):
            pace()
            result = joined(call.results) if call.results else {"role": "tool", "content": NO_RESULT}
            name = {"name": call.name} if "name" in result else {}
            yield {**result, **name, "tool_call_id": written["id"]}
    for message in current.following:
        if message["role"] != "tool":
            yield message
        elif calls:
            yield as_user_message({"content": f"{_UNCALLED}\n{with_name_in_text(message)['content']}"})
        else:
            yield {**message, **with_name_in_text(message)}
