"""Reads a request's JSON body into a schema."""

import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from lookup_server.http.errors import ApiError

MAX_DEPTH = 128
MAX_OBJECTS = 100_000
MAX_VALUES = 2**21

FIELD_NAMES: set[str] = set()  # of every schema, so that they can be told from a client's own keys

lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Schema(BaseModel):
    """Types are strict, but 4.0 is an integer. Unknown fields are ignored, and a null field is an absent one."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    # Fields that would change the answer, each with the values that ask for nothing. Any other value is refused,
    # unless the schema declares the field.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        cls.unsupported = {name: neutral for name, neutral in cls.unsupported.items() if name not in declared}
        FIELD_NAMES.update(declared, cls.unsupported)

    @classmethod
    def refusal(cls, name: str) -> Exception:
        return ValueError(f"{name} is not supported")

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, neutral in cls.unsupported.items():
            if data.get(name) is not None and data[name] not in neutral:
                raise cls.refusal(name)
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in data.items()
            if value is not None
        }


class RequestBody(Schema):
    model: str | None = None

    @classmethod
    def refusal(cls, name: str) -> Exception:
        return ApiError(400, f"{name} is not supported on this route.", name, "unsupported_parameter")


Body = TypeVar("Body", bound=RequestBody)


def decoded_bytes(body: bytes | bytearray) -> int:
    """About what a body takes once it is decoded. One wide character can make a string take four bytes for each."""
    wide = not body.isascii() or (b"\\" in body and b"\\u" in body)  # One byte is found much faster.
    values = min(_count(body, b","), MAX_VALUES)
    objects = min(_count(body, b"[{"), MAX_OBJECTS)
    return len(body) * (4 if wide else 1) + 64 * values + 1024 * objects


def _count(body: bytes | bytearray, marks: bytes) -> int:
    """numpy is several times faster than `bytes.count`, and releases the GIL."""
    return sum(int(np.count_nonzero(np.frombuffer(body, np.uint8) == mark)) for mark in marks)


def parse(body: bytes | bytearray, schema: type[Body], blobs: Mapping[str, str] | None = None) -> Body:
    """The content type is not consulted, since `curl -d` sends a wrong one. A BOM and UTF-16 are understood.

    `blobs` are the strings that `split_blobs` took out of the body.
    """
    # Estimated beforehand, because decoding holds the GIL and takes many times the body's memory.
    if _count(body, b",[{") > MAX_VALUES:
        raise ApiError(400, f"The request body may hold at most {MAX_VALUES} JSON values.", code="too_many_values")
    try:
        data = json.loads(body, object_hook=partial(_with_blobs, blobs) if blobs else None)
    except RecursionError:
        raise _too_deep(None) from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The request body must be a JSON object.", code="invalid_json")
    check_fields(data)
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in problem["loc"])[1:]
        reason = problem["msg"].removeprefix("Value error, ")
        code = "missing_required_parameter" if problem["type"] == "missing" else "invalid_value"
        raise ApiError(400, f"{param}: {reason}." if param else f"{reason}.", param or None, code) from None


def _with_blobs(blobs: Mapping[str, str], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: blobs.get(value, value) if isinstance(value, str) else value for name, value in fields.items()}


def check_fields(fields: dict[str, Any]) -> None:
    """Refuse what Python's decoder lets through, and JSON or the parts behind this one can't take.

    A stricter decoder would give a line and a column. Clients need the field, as `param`.
    """
    objects = 0

    def check(value: object, param: str, depth: int) -> None:
        nonlocal objects
        if isinstance(value, float) and not math.isfinite(value):
            raise ApiError(400, f"{param} must hold finite numbers, not {value}.", param)
        if isinstance(value, str) and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise ApiError(400, f"{param} holds a lone surrogate, which is not valid Unicode.", param) from None
        if isinstance(value, dict | list):
            objects += 1
            if depth > MAX_DEPTH:
                raise _too_deep(param)
            if objects > MAX_OBJECTS:
                raise ApiError(400, f"The request body may hold at most {MAX_OBJECTS} objects and arrays.", param)
            for item in (*value, *value.values()) if isinstance(value, dict) else value:
                if not isinstance(item, int):
                    check(item, param, depth + 1)

    for name, value in fields.items():
        check(value, name[:100], 2)


def _too_deep(param: str | None) -> ApiError:
    return ApiError(400, f"The request body may be nested at most {MAX_DEPTH} levels deep.", param, "too_deep")
