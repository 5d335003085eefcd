"""`response_format`, and the Responses API's `text.format`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from lookup.chat.constraints import Json
from lookup_server.http.body import Schema, lower
from lookup_server.http.errors import ApiError


class JsonSchema(Schema):
    name: str = "answer"
    value: dict[str, Any] | None = Field(default=None, alias="schema")


class Format(JsonSchema):
    """llama-server also takes a `schema` beside the type json_object."""

    type: Annotated[Literal["text", "json_object", "json_schema"], lower]

    def constraint(self, param: str) -> Json | None:
        return self._constraint(self.value, param, f"{param}.schema")

    def _constraint(self, schema: dict[str, Any] | None, param: str, place: str) -> Json | None:
        if schema is None and self.type == "json_schema":
            raise ApiError(400, f"{place} is required for the type json_schema.", place)
        if self.type == "json_object":
            schema = schema or {"type": "object"}
        return None if self.type == "text" or schema is None else Json(schema, param)


class ResponseFormat(Format):
    json_schema: JsonSchema = JsonSchema()

    def constraint(self, param: str = "response_format") -> Json | None:
        schema = self.value if self.json_schema.value is None else self.json_schema.value
        return self._constraint(schema, param, f"{param}.json_schema.schema")
