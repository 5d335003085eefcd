"""The schema sanitizer: turns a JSON schema into one that llguidance supports, or names the keyword in the way."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from lookup.chat.numbers import fit_bounds, is_inexact
from lookup.chat.schema import resolve
from lookup.errors import RequestError
from lookup.text.grammar import grammar_fault

# With one layout, everything between two values is forced, and a model can't get lost in white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ANYTHING: tuple[Any, ...] = (True, {})
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (*_ANYTHING, {"type": "string"}),
    "unevaluatedProperties": _ANYTHING,
    "unevaluatedItems": _ANYTHING,
    "minProperties": (0,),
    "not": (False,),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
}
# Each of these means nothing without one of the others.
_NEEDS = {"if": ("then", "else"), "then": ("if",), "else": ("if",), "minContains": ("contains",)}
_NEEDS["maxContains"] = ("contains",)
# The lookaheads that start Zod's pattern for an email and Pydantic's for a decimal, each as a pattern of its own.
_LOOKAHEADS = {r"(?!\.)": r"^([^.].*)?$", r"(?!.*\.\.)": r"^\.?([^.]+\.?)*$", r"(?!^[-+.]*$)": r"[^-+.]"}

_DEFINITIONS = ("$defs", "definitions")
_MAPS = (*_DEFINITIONS, "properties", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")

Node = dict[str, Any]


def json_rule(schema: Mapping[str, Any], lenient: bool) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': {**_LAYOUT, 'lenient': lenient, 'coerce_one_of': lenient}})}"


def sanitize_schema(schema: Mapping[str, Any], lenient: bool, subject: str, param: str) -> Node:
    """`lenient` passes over what can't be enforced. Otherwise that is an error, which starts with `subject`."""
    root: Node = json.loads(json.dumps(schema))
    cached_fault = functools.lru_cache(16)(grammar_fault)

    def give_up(node: Node, keyword: str, path: str, reason: str) -> None:
        if not lenient:
            raise RequestError(f"{subject} can't be enforced: `{keyword}` at {path[:200]}: {reason}", param)
        del node[keyword]

    def fault(node: Node) -> str:
        """llguidance's error for this node alone. References are hidden, since their targets are outside it."""
        return cached_fault("start: " + json_rule(node, lenient).replace('"$ref": ', '"x-ref": '))

    def repair(node: Node, path: str) -> None:
        broken = bool(fault(node))
        for keyword, place, child in _children(node, path):
            if broken or keyword in _DEFINITIONS:
                repair(child, place)
        while broken and (reason := fault(node)):
            keywords = sorted(node, key=lambda keyword: (keyword not in reason, keyword == "type"))
            cures = (each for each in keywords if fault({k: v for k, v in node.items() if k != each}) != reason)
            give_up(node, next(cures, keywords[0]), path, reason)

    for path, node in _walk(root, "#"):
        _simplify(node)
        fit_bounds(node)
        for keyword in ("const", "enum"):
            if is_inexact(node.get(keyword)):
                give_up(node, keyword, path, "it holds an integer that a double can't. Make that a string.")
        anchored = str(node.get("$ref"))[:1] == "#" and str(node["$ref"])[1:2] not in ("", "/")
        if "$ref" in node and not anchored and resolve(root, node["$ref"]) is None:
            give_up(node, "$ref", path, f"{node['$ref']!r:.200} is not a part of this schema.")
    if grammar_fault(f"start: {json_rule(root, lenient)}"):
        repair(root, "#")
        if reason := grammar_fault(f"start: {json_rule(root, lenient)}"):
            if not lenient:
                raise RequestError(f"{subject} can't be enforced: {reason}", param)
            return {"type": "object"}
    return root


def _simplify(node: Node) -> None:
    """Drop what constrains nothing, and say in other words what llguidance lacks."""
    lone = [keyword for keyword, others in _NEEDS.items() if not node.keys() & set(others)]
    for keyword in [*lone, "contentSchema", "x-guidance"]:
        node.pop(keyword, None)
    for keyword, neutral in _NEUTRAL.items():
        if keyword in node and node[keyword] in neutral:
            del node[keyword]
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    for lookahead, pattern in _LOOKAHEADS.items():
        if str(node.get("pattern")).startswith(f"^{lookahead}") and isinstance(node.get("allOf", []), list):
            node["pattern"] = node["pattern"].replace(lookahead, "", 1)
            node.setdefault("allOf", []).append({"pattern": pattern})
    names = node.get("propertyNames")
    if isinstance(names, dict) and not node.keys() & {"properties", "patternProperties"}:
        values = node.get("additionalProperties", True)
        match [(keyword, value) for keyword, value in names.items() if keyword != "type"]:
            case [("enum", list(keys))]:
                node["properties"] = dict.fromkeys(map(str, keys), values)
            case [("pattern", str(keys_pattern))]:
                node["patternProperties"] = {keys_pattern: values}
            case _:
                return
        del node["propertyNames"]
        node["additionalProperties"] = False


def _walk(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    yield path, node
    for _, place, child in _children(node, path):
        yield from _walk(child, place)


def _children(node: Node, path: str) -> list[tuple[str, str, Node]]:
    found: list[tuple[str, str, Any]] = []
    for keyword, value in node.items():
        if keyword in _MAPS and isinstance(value, dict):
            found += [(keyword, f"{path}/{keyword}/{key}", child) for key, child in value.items()]
        elif keyword in _NESTED and isinstance(value, list):
            found += [(keyword, f"{path}/{keyword}/{index}", child) for index, child in enumerate(value)]
        elif keyword in _NESTED:
            found.append((keyword, f"{path}/{keyword}", value))
    return [entry for entry in found if isinstance(entry[2], dict)]
