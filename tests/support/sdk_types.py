"""Walks an SDK's request types, and finds the fields that one of our schemas would drop without a word."""

import collections.abc
import functools
import json
import re
import types
import typing

from typing_extensions import get_type_hints, is_typeddict

from lookup_server.http.body import parse
from lookup_server.http.errors import ApiError

_SAMPLES = {str: ["a", "b"], int: [2, 3], float: [0.5, 0.25], bool: [True, False], object: ["a", "b"], bytes: []}
_ON_PURPOSE = re.compile(r"not supported|can't run|belongs in|Input should be '")


@functools.cache
def _fields(kind):
    """The type of each field, and whether a request must have it."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: (hint, typing.get_origin(hint) is typing.Required or name == "type") for name, hint in hints.items()}


def _same(value):
    return value


def _forms(hint, enclose=_same):
    """Each type that a value may have, with a function that puts it in the lists around it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        yield from _forms(arguments[0], enclose)
    elif origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _forms(argument, enclose)
    elif origin in (list, collections.abc.Iterable, collections.abc.Sequence) or "SequenceNotStr" in str(origin):
        yield from _forms(arguments[0], lambda value: enclose([value]))
    elif hint is not type(None) and not hasattr(hint, "model_fields"):  # A response's own objects mirror the types.
        yield hint, enclose


def _values(form):
    if is_typeddict(form):
        return [_least(form)]
    if typing.get_origin(form) is typing.Literal:
        return list(typing.get_args(form))
    if typing.get_origin(form) is dict:  # biases by token id, or anything else, such as a reference to a tool
        return [{"7": 1}, {"8": 1}] if typing.get_args(form)[1] is int else [{"name": "a"}, {"name": "b"}]
    return _SAMPLES[form]


def _candidates(hint):
    return (enclose(value) for form, enclose in _forms(hint) for value in _values(form))


@functools.cache
def _least(kind):
    return {name: next(_candidates(hint)) for name, (hint, required) in _fields(kind).items() if required}


def least_objects(union):
    """An object of each type of a union, with only its required fields."""
    return list(_candidates(union))


class Walk:
    """A field is dropped if no value of it is refused, and all leave the parsed request as it is without it."""

    def __init__(self, schema, ignored, left_out):
        """`left_out(path, type)` tells the objects that the docs say the model is never shown."""
        self._schema, self._ignored, self._left_out = schema, ignored, left_out
        self.dropped = set()
        self.read = set()

    def outcome(self, body):
        try:
            return parse(json.dumps(body).encode(), self._schema).model_dump()
        except ApiError as error:
            return str(error)

    def visit(self, kind, least, place=_same, path=(), above=()):
        """`place` makes a whole request of an object of this kind."""
        without = self.outcome(place(least))
        if isinstance(without, str):
            assert path and _ON_PURPOSE.search(without), f"The sample at {path} is faulty: {without}"
            return
        if kind in above or self._left_out(path, least.get("type")):
            return
        for name, (hint, required) in _fields(kind).items():
            names = {name, f"{least.get('type')}.{name}", *(f"{parent}.{name}" for parent in path[-1:])}
            candidates = list(_candidates(hint))
            objects = [(form, enclose) for form, enclose in _forms(hint) if is_typeddict(form)]
            if names & self._ignored or (required and len(candidates) == 1 and not objects):
                continue

            def place_value(value, enclose=_same, name=name):
                return place({**least, name: enclose(value)})

            where = ".".join([*path, f"{least['type']}:{name}" if "type" in least else name])
            if any(self.outcome(place_value(value)) != without for value in candidates):
                self.read.add(where)
            elif not any(_fields(form).keys() - {"type"} for form, _ in objects):
                self.dropped.add(where)
            for form, enclose in objects:
                inner = functools.partial(place_value, enclose=enclose)
                self.visit(form, _least(form), inner, (*path, name), (*above, kind))
