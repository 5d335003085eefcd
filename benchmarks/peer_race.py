"""The race against the peers: whose turn it is, and what a turn may reuse from the one before."""

import contextlib
import dataclasses
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.peer_lineup import Lineup
from benchmarks.peer_ratios import AUTO, OFF
from benchmarks.peer_servers import IK, LLAMA, PLAIN
from lookup_server.bench.client import RefusedError
from lookup_server.bench.entrant import Entrant
from lookup_server.bench.figures import decoding, grouped, speedup
from lookup_server.bench.race import Race, Round
from lookup_server.bench.results import Part, Sample

PART_NAMES = {
    Part.FIRST_TURNS: "decode",
    Part.CONTEXT: "first-token",
    Part.CONCURRENCY: "concurrency",
    Part.AGENT: "agent",
}
_CLEARLY_FASTER = 1.1


@dataclass
class PeerRace(Race):
    """A prompt that loops gives way to the next of its bucket."""

    per_bucket: int | None = None
    lineups: Mapping[str, Lineup] = field(default_factory=dict)  # by part or bucket
    drop_after: int | None = None  # the prompts after which a clearly slower peer leaves a bucket
    prefill_groups: Mapping[str, str] = field(default_factory=dict)  # by entrant. A group prefills a prompt once.
    _secret: str = field(default_factory=secrets.token_hex)
    _asked_in: Counter[tuple[Part, str]] = field(default_factory=Counter)
    _prefilled: set[str] = field(default_factory=set)  # the groups that hold this round's prompt
    _waiting: list[str] = field(default_factory=list)  # the entrants whose turn in this round is still to come

    def run(self, round_: Round) -> None:
        kept = {each.key for each in self.results.samples} - self.results.left_out
        done = sum(key[:2] == (round_.part, round_.group) for key in kept)
        if round_.part is Part.FIRST_TURNS and done == self.per_bucket:
            return
        names = [name for name, limit in self._lineup(round_).items() if limit is None or done < limit]
        if round_.part is Part.FIRST_TURNS:
            names = self._without_the_outpaced(names, round_.group)
        if any(each.name in names for each in self.entrants):
            self._prefilled.clear()
            self._waiting = list(names)
            super().run(dataclasses.replace(round_, only=names))
            self._asked_in[round_.part, round_.group] += 1

    def _lineup(self, round_: Round) -> Lineup:
        bucket = self.lineups.get(round_.group) if round_.part is Part.FIRST_TURNS else None
        return bucket or self.lineups.get(PART_NAMES[round_.part]) or dict.fromkeys(round_.only)

    def _without_the_outpaced(self, names: list[str], bucket: str) -> list[str]:
        """A plain peer yields only to the other plain one, because `off` is compared with the better of the two."""
        samples = grouped(self.results).get((Part.FIRST_TURNS, bucket))
        if not (samples and self.drop_after):
            return names
        needed = self.drop_after
        peers = [each.name for each in self.entrants if each.name in names and not each.is_lookup]
        alive = [each.name for each in self.entrants if each.name in peers and each.endpoint.url not in self._gone]

        def outpaces(rival: str, name: str) -> bool:
            lead = speedup(samples[rival], samples[name], decoding)
            if not lead or (name in PLAIN and rival not in PLAIN):
                return False
            return lead.prompts >= needed and lead.ratio > _CLEARLY_FASTER and lead.lowest > 1

        return [name for name in names if not (name in peers and any(outpaces(rival, name) for rival in alive))]

    def order(self, round_: Round, count: int) -> Sequence[int]:
        """It is reversed on every other prompt of a bucket, so that of any two entrants each goes first as often."""
        pair, backwards = divmod(self._asked_in[round_.part, round_.group], 2)
        places = [(pair + step) % count for step in range(count)]
        return places[::-1] if backwards else places

    def salt(self, entrant: Entrant, round_: Round) -> str:
        """`off` neither drafts nor adds to the history, so `auto` gets nothing from it but the prompt's KV."""
        if round_.part is Part.AGENT:
            return f"{self._secret} {entrant.name}"
        if round_.part is Part.FIRST_TURNS and entrant.name in self.prefill_groups:
            return f"{self._secret} {self._rounds}"
        return super().salt(entrant, round_)

    def turn(self, entrant: Entrant, round_: Round) -> Iterator[Sample]:
        self._waiting.remove(entrant.name)
        if round_.part is Part.AGENT:
            yield from super().turn(_with_cache_and_equal_answers(entrant, round_.tasks[0].max_tokens), round_)
        elif round_.part is Part.FIRST_TURNS and entrant.name in self.prefill_groups:
            yield from self._turn_in_group(entrant, round_, self.prefill_groups[entrant.name])
        else:
            yield from super().turn(entrant, round_)

    def _turn_in_group(self, entrant: Entrant, round_: Round, group: str) -> Iterator[Sample]:
        """Ours share a prefix cache. A peer's settings are separate processes, and pass on their slot in a file."""
        reuses = group in self._prefilled and (entrant.is_lookup or _move_slot(entrant, "restore", group))
        for sample in super().turn(entrant.warm() if reuses else entrant, round_):
            yield dataclasses.replace(sample, reused_prefill=reuses)
        wanted = group not in self._prefilled and any(self.prefill_groups.get(name) == group for name in self._waiting)
        if wanted and (entrant.is_lookup or _move_slot(entrant, "save", group)):
            self._prefilled.add(group)


def prefill_groups(entrants: Sequence[Entrant], slot_savers: Sequence[str]) -> dict[str, str]:
    """A trained drafter reads the prompt too, so lookup's modes share nothing if it has one."""
    groups = {name: program for name in slot_savers for program in (LLAMA, IK) if name.startswith(program)}
    if not any(each.drafter for each in entrants):
        groups |= {OFF: "lookup", AUTO: "lookup"}
    return groups


def _with_cache_and_equal_answers(entrant: Entrant, tokens: int) -> Entrant:
    """The peers' `ignore_eos` forbids the end token, as our `min_tokens` does. Ours would sample it and go on."""
    fields = {"min_tokens": tokens} if entrant.is_lookup else entrant.to_the_limit
    return dataclasses.replace(entrant, body={**entrant.warm().body, **fields})


def _move_slot(entrant: Entrant, action: str, group: str) -> bool:
    """Whether it worked. If not, the prompt is just prefilled again."""
    with contextlib.suppress(RefusedError):
        entrant.endpoint.post(f"/slots/0?action={action}", {"filename": f"{group}.slot"})
        return True
    return False
