"""Follows a JSON schema's references and unions, for the formats that don't write arguments as JSON."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import unquote

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_TYPE_OF = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
_MAX_STEPS = 1024  # in one expansion, since references may form a cycle


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


def resolve(root: Any, reference: Any) -> Any:
    """What a JSON pointer within the document names, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(key) if isinstance(root, Mapping) else None
    return root


@dataclass(frozen=True)
class Schema:
    """A part of the document `root`. It may be malformed: what makes no sense constrains nothing."""

    node: Any
    root: Any
    lenient: bool = True

    def part(self, node: Any) -> "Schema":
        return Schema(node, self.root, self.lenient)

    def get(self, keyword: str, kind: type, default: Any = None) -> Any:
        value = self.node.get(keyword) if isinstance(self.node, Mapping) else None
        return value if isinstance(value, kind) else default

    def branches(self) -> list["Schema"]:
        """Alternatives that each have one `type`, and no union or reference at their top."""
        return [self.part(node) for node in islice(self._expand(), _MAX_STEPS)]

    def types(self) -> set[str]:
        return {branch.node["type"] for branch in self.branches()} or set(TYPES)

    def standalone(self) -> dict[str, Any]:
        """A document of its own, which holds the root if it refers to it."""
        node = dict(self.node) if isinstance(self.node, Mapping) else {}
        if self.node is self.root or '"$ref": "#' not in json.dumps(node):
            return node
        root = {key: value for key, value in self.root.items() if key != "$id"}
        moved = json.dumps({**node, "$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        return dict(json.loads(moved))

    def _expand(self) -> Iterator[dict[str, Any]]:
        pending: list[tuple[dict[str, Any], list[Any]]] = [({}, [self.node])]  # what is merged, and what is still to be
        for _ in range(_MAX_STEPS):
            if not pending:
                return
            merged, nodes = pending.pop()
            if not nodes:
                yield from _by_type(merged)
                continue
            *nodes, last = nodes
            if last is False:
                continue
            node = dict(last) if isinstance(last, Mapping) else {}
            union = node.pop("anyOf", None) or node.pop("oneOf", None)
            nodes += [resolve(self.root, node.pop("$ref"))] if "$ref" in node else []
            nodes += parts if isinstance(parts := node.pop("allOf", None), list) else []
            merged = _merge(merged, node)
            choices = [[choice] for choice in reversed(union)] if isinstance(union, list) else [[]]
            pending += [(merged, nodes + choice) for choice in choices]


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = {**second, **first}
    for keyword in ("properties", "required"):
        match first.get(keyword), second.get(keyword):
            case dict(one), dict(other):
                both = {key: {"allOf": [one[key], other[key]]} for key in one.keys() & other.keys()}
                merged[keyword] = {**one, **other, **both}
            case list(some), list(more):
                merged[keyword] = some + more
    return merged


def _by_type(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    named = node.get("type")
    kinds = [kind for kind in TYPES if kind in (named if isinstance(named, list) else [named])]
    values = [node["const"]] if "const" in node else node.get("enum")
    for kind in kinds or TYPES:
        if not isinstance(values, list):
            yield {**node, "type": kind}
        elif fitting := [value for value in values if kind in (type_of(value), type(value) is int and "number")]:
            yield {**node, "type": kind, "enum": fitting}
