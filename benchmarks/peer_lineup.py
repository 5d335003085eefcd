"""Who races in each part and bucket, and on how many of its prompts."""

from collections.abc import Collection, Mapping, Sequence

from lookup import LoadError

Lineup = dict[str, int | None]
"""By entrant: the most prompts that it is asked, or None for all."""


def parse_lineups(texts: Sequence[str], places: Collection[str], names: Mapping[str, str]) -> dict[str, Lineup]:
    """By part or bucket, from texts such as `edit=auto,ik-short,llama:3`. `names` has the entrant of each key."""
    lineups: dict[str, Lineup] = {}
    for text in texts:
        place, _, members = text.partition("=")
        if place not in places or not members:
            raise LoadError(f"--entrants takes PLACE=NAME,NAME:N, not {text!r}. The places are: {', '.join(places)}.")
        for member in members.split(","):
            key, limited, limit = member.partition(":")
            if key not in names:
                raise LoadError(f"--entrants names {key!r}, which is not in this race. It has: {', '.join(names)}.")
            if limited and not (limit.isdecimal() and int(limit)):
                raise LoadError(f"In --entrants {text}, a number of prompts must be above 0, not {limit!r}.")
            lineups.setdefault(place, {})[names[key]] = int(limit) if limited else None
    return lineups
