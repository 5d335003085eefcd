"""What a tool's schema says of the objects and lists in its arguments."""

from collections.abc import Mapping
from functools import cached_property

from lookup.chat.schema import Schema


class Members:
    """An object or a list that is being read."""

    def __init__(self, schema: Schema, closer: str = "", keyed: bool = True) -> None:
        self.closer = closer  # its closing bracket
        self.keyed = keyed
        self.given: set[str] = set()
        self._schema = schema

    def declares(self, key: str) -> bool:
        """Whether the schema names a key that is still to come."""
        return key not in self.given and any(key in properties for properties in self._properties)

    def expects(self, key: str) -> bool:
        """As `declares`, but a schema that names no keys takes any."""
        return self.declares(key) or (key not in self.given and not any(self._properties))

    def lacks_required(self) -> bool:
        return any(isinstance(key, str) and key not in self.given for key in self._schema.get("required", list, []))

    def value(self, key: str) -> Schema:
        nodes = [properties[key] for properties in self._properties if key in properties]
        return self._schema.part({"anyOf": nodes} if nodes else self._schema.get("additionalProperties", Mapping))

    @cached_property
    def item(self) -> Schema:
        nodes = [branch.get("items", Mapping) for branch in self._schema.branches() if branch.node["type"] == "array"]
        return self._schema.part({"anyOf": nodes} if any(nodes) else None)

    @cached_property
    def _properties(self) -> list[Mapping[str, object]]:
        objects = (branch for branch in self._schema.branches() if branch.node["type"] == "object")
        return [branch.get("properties", Mapping, {}) for branch in objects]
