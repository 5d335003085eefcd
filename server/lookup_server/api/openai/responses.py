"""POST /v1/responses. Nothing is stored."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from lookup.chat.reply import Piece
from lookup_server.api.choices import Delta, Scored, ScoredContent
from lookup_server.api.generation import Generation, generate
from lookup_server.api.openai.envelope import logprob_entries
from lookup_server.api.openai.responses_schema import ResponseRequest, response_job
from lookup_server.http.errors import ApiError
from lookup_server.http.sse import EventStream, event_parts, json_response

router = APIRouter()

Event = dict[str, Any]


class _ItemNames(NamedTuple):
    type: str
    id_prefix: str
    event: str


# For each kind of piece.
_ITEMS = {
    "reasoning": _ItemNames("reasoning", "rs", "reasoning_text"),
    "content": _ItemNames("message", "msg", "output_text"),
    "arguments": _ItemNames("function_call", "fc", "function_call_arguments"),
    "input": _ItemNames("custom_tool_call", "ctc", "custom_tool_call_input"),  # the arguments of a custom tool
}


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    body, generation = await generate(request, ResponseRequest, response_job)
    writer = _Writer(body, generation)
    if body.stream:
        return EventStream(_stream(writer, generation), generation.close)
    [choice] = await generation.collect()
    return await generation.write(lambda: json_response(deque(writer.events(choice), maxlen=1)[0]["response"]))


async def _stream(writer: "_Writer", generation: Generation) -> AsyncGenerator[bytes, None]:
    numbers = itertools.count()

    def numbered(content: Event) -> Iterator[bytes]:
        return event_parts({**content, "sequence_number": next(numbers)}, content["type"])

    for kind in ("response.created", "response.in_progress"):
        yield b"".join(numbered({"type": kind, "response": writer.response("in_progress")}))
    try:
        async for delta in generation.deltas_and_pauses():
            pause = {"type": "response.in_progress", "response": writer.response("in_progress")} if not delta else {}
            for content in writer.events(delta) if delta else [pause]:
                for part in numbered(content):
                    yield part
    except ApiError as error:
        failure = {"code": "server_error", "message": str(error)}
        for part in numbered({"type": "response.failed", "response": {**writer.response("failed"), "error": failure}}):
            yield part


class _Writer:
    """Builds the response's items, and says so in events. An event must be serialized before the next is taken."""

    def __init__(self, body: ResponseRequest, generation: Generation) -> None:
        self._generation = generation
        self._items: list[dict[str, Any]] = []
        self._kind: str | None = None  # of the pieces that the last item takes, while it is open
        self._text: list[str] = []
        self._scored: list[Scored] = []
        self._members = body.members
        self._as_ids = body.return_tokens_as_token_ids
        self._only_warms = body.prompt_cache_options.prewarm
        text_format = body.text_format
        choice = body.tool_choice
        named = choice.mode == "required" and len(choice.names) == 1
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model_name,
            **body.model_dump(include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}),
            **body.model_dump(include={"temperature", "top_p", "top_logprobs", "truncation"}),
            "reasoning": {"effort": body.reasoning.effort},
            "text": {
                "format": text_format.model_dump(
                    by_alias=True, include=None if text_format.type == "json_schema" else {"type"}
                )
            },
            "tool_choice": self._named(choice.names[0], "type") if named else choice.mode,
            "tools": [each for tool in body.tools for each in tool.echo()],
            "store": False,
        }

    def response(self, status: str) -> dict[str, Any]:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        response = {**self._head, "status": status, "error": None, "incomplete_details": details, "output": self._items}
        if status == "in_progress":
            return {**response, "usage": None}
        usage = self._generation.usage()
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        return {**response, "usage": counts, "metrics": self._generation.speculation_figures()}

    def events(self, delta: Delta) -> Iterator[Event]:
        for piece in delta.pieces:
            if piece.kind == "incomplete":
                yield from self._close("incomplete")
                continue
            if piece.kind not in (self._kind, "arguments"):
                yield from self._close("completed")
                yield from self._open(piece)
            if piece.kind != "call":
                scored = piece.scored if isinstance(piece, ScoredContent) else ()
                self._text.append(piece.text)
                self._scored += scored
                yield self._text_event("delta", scored, delta=piece.text)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" and not self._only_warms else "completed"
            if not self._items and not self._only_warms:
                yield from self._open(Piece("content", ""))
            yield from self._close(status)
            yield {"type": f"response.{status}", "response": self.response(status)}

    def _named(self, name: str, *fields: str) -> dict[str, Any]:
        """A tool as the client knows it."""
        member = self._members[name]
        namespace = {"namespace": member.namespace.name} if member.namespace else {}
        return {**member.tool.model_dump(include={"name", *fields}), **namespace}

    def _open(self, piece: Piece) -> Iterator[Event]:
        self._kind = piece.kind
        self._text = []
        self._scored = []
        if piece.kind == "call":
            self._kind = "input" if self._members[piece.text].tool.type == "custom" else "arguments"
        names = _ITEMS[self._kind]
        item: dict[str, Any] = {
            "id": f"{names.id_prefix}_{uuid.uuid4().hex}",
            "type": names.type,
            "status": "in_progress",
        }
        if piece.kind == "call":
            item |= {"call_id": f"call_{uuid.uuid4().hex[:24]}", **self._named(piece.text), self._kind: ""}
        else:
            item |= {"role": "assistant", "content": []} if names.type == "message" else {"summary": [], "content": []}
        self._items.append(item)
        yield {"type": "response.output_item.added", "output_index": len(self._items) - 1, "item": item}
        if "content" in item:
            yield self._item_event("content_part.added", part=self._part(""))

    def _close(self, status: str) -> Iterator[Event]:
        if self._kind is None:
            return
        item = self._items[-1]
        text = "".join(self._text)
        if "call_id" in item:
            item[self._kind] = text
            yield self._text_event("done", [], name=item["name"], **{self._kind: text})
        else:
            item["content"] = [self._part(text)]
            yield self._text_event("done", self._scored, text=text)
            yield self._item_event("content_part.done", part=item["content"][0])
        item["status"] = status
        self._kind = None
        yield {"type": "response.output_item.done", "output_index": len(self._items) - 1, "item": item}

    def _part(self, text: str) -> dict[str, Any]:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], **self._logprobs(self._scored)}

    def _logprobs(self, scored: Sequence[Scored]) -> dict[str, Any]:
        return {"logprobs": logprob_entries(scored, self._generation.service.tokenizer, self._as_ids)}

    def _text_event(self, stage: str, scored: Sequence[Scored], /, **fields: Any) -> Event:
        assert self._kind is not None
        fields |= self._logprobs(scored) if self._kind == "content" else {}
        return self._item_event(f"{_ITEMS[self._kind].event}.{stage}", **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Event:
        item = self._items[-1]
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{name}", **place, **({"content_index": 0} if "content" in item else {}), **fields}
