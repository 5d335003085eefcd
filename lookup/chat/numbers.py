"""Fits a schema's numbers to llguidance, which holds them as doubles and writes ranges within 64-bit integers."""

import math
from typing import Any

_EXACT = 2**53  # Doubles hold every integer up to here.
_LARGEST = int(math.nextafter(2**63, 0))
_OPEN_ENDED = 10**18  # From here on, llguidance needs both ends of a range.
_UNBOUNDED = 1e308  # as in the range of a double
_UNREACHABLE_LENGTH = 2**31
_UPPER = ("maximum", "exclusiveMaximum")
_LOWER = ("minimum", "exclusiveMinimum")


def fit_bounds(node: dict[str, Any]) -> None:
    """Huge bounds move inwards, so that every number that can be written is within the original range."""
    for keywords, opposites, sign in ((_UPPER, _LOWER, 1), (_LOWER, _UPPER, -1)):
        for keyword in keywords:
            bound = node.get(keyword)
            if not isinstance(bound, int | float) or abs(bound) <= _EXACT:
                continue
            limit = sign * bound  # as an upper bound
            if limit >= _UNBOUNDED:
                del node[keyword]
            elif limit >= -_LARGEST:
                node[keyword] = sign * _double_below(min(limit, _LARGEST))
                if limit <= -_OPEN_ENDED and not node.keys() & set(opposites):
                    node[opposites[0]] = -sign * _LARGEST
    if isinstance(length := node.get("maxLength"), int | float) and length >= _UNREACHABLE_LENGTH:
        del node["maxLength"]


def is_inexact(value: Any) -> bool:
    """Whether a constant holds an integer that llguidance would write as another."""
    if isinstance(value, dict | list):
        return any(map(is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT and value != 2**63 - 1 and not _survives(value)


def _survives(value: int) -> bool:
    return abs(value) <= _LARGEST and int(float(value)) == value


def _double_below(limit: float) -> int:
    nearest = float(limit)
    return int(nearest if nearest <= limit else math.nextafter(nearest, -math.inf))
