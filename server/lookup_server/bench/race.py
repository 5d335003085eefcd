"""Asks each entrant the same prompts in turn, and keeps one answer from helping the next."""

import contextlib
import hashlib
import itertools
import json
import random
import secrets
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from lookup_server.bench.client import RefusedError, Stream, UnreachableError
from lookup_server.bench.entrant import CountTokens, Entrant, count_tokens, first_chunk_tokens
from lookup_server.bench.loops import answer_loops
from lookup_server.bench.results import Part, Results, Sample
from lookup_server.bench.tasks import PlainMessage, Task, user


@dataclass(frozen=True)
class Round:
    """What each entrant does in its turn: one task, or several at once."""

    part: Part
    group: str
    tasks: Sequence[Task]
    repeat: int = 0
    then_warm: bool = False
    only: Sequence[str] = ()  # the entrants' names, if not all


@dataclass
class Race:
    entrants: Sequence[Entrant]
    results: Results
    count: CountTokens | None = None
    fresh_servers: bool = False  # They have seen no prompt yet.
    around_turn: Callable[[Entrant], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    stops_at_loops: bool = False  # Once an answer has looped, the other entrants are spared its prompt.
    _rounds: int = 0
    _asked: set[tuple[str, str]] = field(default_factory=set)  # a cache's URL, and the start of a prompt in it
    _gone: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._marks = random.Random(0 if self.fresh_servers else None)

    def run(self, round_: Round) -> None:
        """The results get a round only once it is whole, so that an interruption favours nobody."""
        entrants = [each for each in self.entrants if not round_.only or each.name in round_.only]
        turns = list(zip(entrants, self._marked(round_, entrants), strict=True))
        order = self.order(round_, len(turns))
        samples: list[Sample] = []
        self._rounds += 1
        for entrant, tasks in (turns[place] for place in order):
            if entrant.endpoint.url in self._gone:
                continue
            try:
                with self.around_turn(entrant):
                    for sample in self.turn(entrant, replace(round_, tasks=tasks)):
                        samples.append(sample)
            except (RefusedError, UnreachableError) as error:
                self.results.failures.append(f"{entrant.name}, {round_.tasks[0].id}: {error}")
                if isinstance(error, UnreachableError):
                    self._gone.add(entrant.endpoint.url)
            if self.stops_at_loops and any(each.loops for each in samples if each.part is round_.part):
                break
        self.results.samples += samples

    def order(self, round_: Round, count: int) -> Sequence[int]:
        """The places of the round's entrants, by turn. Nobody is always first, or always last."""
        return [(self._rounds + step) % count for step in range(count)]

    def salt(self, entrant: Entrant, round_: Round) -> str:
        """For one conversation with a lookup server."""
        return secrets.token_hex(16)

    def _marked(self, round_: Round, entrants: Sequence[Entrant]) -> Iterator[list[Task]]:
        """Each entrant's tasks. Where a salt can't empty a prefix cache, a new number before the prompt does.

        All entrants get the same number, and so the same prompt, except for those that share such a cache.
        """
        caches = {each.endpoint.url for each in entrants if each.remembers}
        tasks = []
        for task in round_.tasks:
            starts = {(url, task.messages[0]["content"][:100]) for url in caches}
            seen = starts & self._asked or not self.fresh_servers or round_.part is Part.CONTEXT
            self._asked |= starts
            tasks.append(self._mark(task) if caches and seen else task)
        turns: Counter[str] = Counter()
        for entrant in entrants:
            turns[entrant.endpoint.url] += entrant.remembers
            yield [self._mark(task) for task in round_.tasks] if turns[entrant.endpoint.url] > 1 else tasks

    def _mark(self, task: Task) -> Task:
        first, *rest = task.messages
        marked = {**first, "content": f"[{self._marks.randrange(10**6):06}]\n{first['content']}"}
        return replace(task, messages=[marked, *rest])

    def turn(self, entrant: Entrant, round_: Round) -> Iterator[Sample]:
        salts = [self.salt(entrant, round_) for _ in round_.tasks]
        fields = entrant.to_the_limit if round_.part in (Part.CONCURRENCY, Part.CONTEXT) else {}

        def ask(part: Part, chats: Sequence[list[PlainMessage]], turn: int = 1) -> Sample:
            bodies = [
                entrant.request(chat, task.max_tokens, salt, **{**task.fields, **fields})
                for chat, task, salt in zip(chats, round_.tasks, salts, strict=True)
            ]
            prompt = f"{round_.tasks[0].id}, turn {turn}, repeat {round_.repeat + 1}"
            return self._sample(part, round_.group, prompt, entrant, bodies)

        chats = [task.messages for task in round_.tasks]
        yield (answer := ask(round_.part, chats))
        if round_.part is Part.FIRST_TURNS:
            chat = chats[0]
            for turn, text in enumerate(round_.tasks[0].later_turns, 2):
                chat = [*chat, {"role": "assistant", "content": answer.texts[0]}, user(text)]
                yield (answer := ask(Part.LATER_TURNS, [chat], turn))
        if round_.then_warm and (entrant.is_lookup or entrant.remembers or entrant.when_warm):
            entrant = entrant.warm()
            yield ask(Part.CONTEXT_WARM if round_.part is Part.CONTEXT else Part.WARM, chats)

    def _sample(self, part: Part, group: str, prompt: str, entrant: Entrant, bodies: list[dict[str, Any]]) -> Sample:
        streams = _at_once(entrant, bodies)
        counts = [count_tokens(entrant, body, stream, self.count) for body, stream in zip(bodies, streams, strict=True)]
        firsts = [stream.pieces[0][0] if stream.pieces else stream.ended for stream in streams]
        decoding = [
            (later, stream.ended - first)
            for stream, (tokens, _), first in zip(streams, counts, firsts, strict=True)
            if (later := tokens - first_chunk_tokens(entrant, stream, tokens, self.count))
        ]
        usages = [stream.usage for stream in streams]
        drafts = [stream.speculation for stream in streams]
        return Sample(
            part=part,
            group=group,
            prompt=prompt,
            entrant=entrant.name,
            digest=hashlib.sha256(json.dumps([body["messages"] for body in bodies]).encode()).hexdigest()[:16],
            texts=[stream.text for stream in streams],
            tokens=sum(tokens for tokens, _ in counts),
            counted_by=counts[0][1],
            reached_limit=all(stream.finish_reason == "length" for stream in streams),
            first_token_seconds=statistics.mean(t - stream.started for t, stream in zip(firsts, streams, strict=True)),
            total_seconds=max(stream.ended for stream in streams) - min(stream.started for stream in streams),
            decode_tokens=sum(tokens for tokens, _ in decoding),
            decode_seconds=sum(seconds for _, seconds in decoding),
            prompt_tokens=_total(usages, "prompt_tokens"),
            cached_tokens=_total([usage.get("prompt_tokens_details") for usage in usages], "cached_tokens"),
            decode_steps=_total(drafts, "num_decode_steps"),
            draft_tokens=_total(drafts, "num_draft_tokens"),
            accepted_tokens=_total(drafts, "num_accepted_draft_tokens"),
            looping_answers=sum(
                answer_loops(stream.text, body["messages"]) for stream, body in zip(streams, bodies, strict=True)
            ),
        )


def _total(objects: Sequence[Any], key: str) -> int | None:
    values = [each[key] for each in objects if isinstance(each, dict) and isinstance(each.get(key), int)]
    return sum(values) if len(values) == len(objects) else None


def _at_once(entrant: Entrant, bodies: Sequence[dict[str, Any]]) -> list[Stream]:
    """On daemon threads: an executor's would keep an interrupted run from ending."""

    def ask(body: dict[str, Any], future: Future[Stream]) -> None:
        try:
            future.set_result(entrant.endpoint.stream(body))
        except Exception as error:
            future.set_exception(error)

    futures: list[Future[Stream]] = [Future() for _ in bodies]
    for body, future in zip(bodies, futures, strict=True):
        threading.Thread(target=ask, args=(body, future), daemon=True).start()
    for future in futures:
        future.exception()  # Even after a failure, the rest must end before the next turn is timed.
    return [future.result() for future in futures]


def task_rounds(tasks: Sequence[Task], repeats: int, warm: bool) -> list[Round]:
    return [Round(Part.FIRST_TURNS, task.bucket, [task], repeat, warm) for repeat in range(repeats) for task in tasks]


def concurrency_rounds(tasks: Sequence[Task], levels: Sequence[int], tokens: int, repeats: int) -> list[Round]:
    """Every level answers the same prompts, in waves of its size, and every answer has the same length."""
    rounds = []
    for repeat, level in itertools.product(range(repeats), levels):
        queue = (
            replace(task, id=f"{task.id} #{n}", max_tokens=tokens) for n, task in enumerate(itertools.cycle(tasks))
        )
        for _ in range(0, max(levels), level):
            rounds.append(Round(Part.CONCURRENCY, str(level), list(itertools.islice(queue, level)), repeat))
    return rounds


def context_rounds(
    tasks: Sequence[Task], lengths: Sequence[int], tokens: int, repeats: int, count: Callable[[str], float]
) -> list[Round]:
    """Prompts of about each length, cut from the tasks' own text. `count` gives a message's tokens as a prompt."""
    source = "\n\n".join(message["content"] for task in tasks for message in task.messages) + "\n\n"

    def prompt(size: int) -> str:
        return (source * (size // len(source) + 1))[:size] + "\n\nSay what the texts above have in common, at length."

    rounds = []
    for repeat, length in itertools.product(range(repeats), lengths):
        size = 4 * length
        for _ in range(4):
            size = round(size * length / count(prompt(size)))
        task = Task(f"context of {length}", "", [user(prompt(size))], max_tokens=tokens)
        rounds.append(Round(Part.CONTEXT, str(length), [task], repeat, then_warm=True))
    return rounds


def prompt_counter(entrant: Entrant, tasks: Sequence[Task], count: CountTokens | None) -> Callable[[str], float]:
    """Adds the chat template's tokens to a text's. With no tokenizer, it estimates those from a sample."""

    def measure(text: str) -> int:
        return _total([entrant.endpoint.usage(entrant.request([user(text)], 1, "sizes"))], "prompt_tokens") or 0

    template = max(measure("a") - 1, 0)
    if count:
        return lambda text: template + count(text)
    source = " ".join(task.messages[-1]["content"] for task in tasks)
    sample = "".join(source[start : start + 50] for start in range(0, len(source), max(50, len(source) // 6)))
    per_character = max(measure(sample) - template, 0) / len(sample) or 1 / 4
    return lambda text: template + per_character * len(text)
