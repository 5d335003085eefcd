"""POST /v1/chat/completions."""

import uuid
from typing import Any

from fastapi import APIRouter, Request, Response

from lookup_server.api.choices import Delta
from lookup_server.api.generation import Generation, generate
from lookup_server.api.openai.chat_schema import ChatRequest, chat_job
from lookup_server.api.openai.envelope import Envelope, logprob_entries

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    body, generation = await generate(request, ChatRequest, chat_job)
    return await _ChatCompletion(body, generation).respond()


class _ChatCompletion(Envelope):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._started = 0  # choices
        self._calls = [0] * body.n

    def once(self) -> dict[str, Any]:
        return {"prompt_token_ids": self._generation.job.prompts[0]} if self._body.return_token_ids else {}

    def whole(self, choice: Delta) -> dict[str, Any]:
        parts = self._parts(choice)
        for call in parts.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in parts else "", "refusal": None, **parts}
        return {**self._choice(choice), "message": message, "finish_reason": choice.chat_finish_reason}

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        # The role is sent with the first token, because load generators time the first chunk. The SDK's helper
        # needs choices to start in order, and doubles the logprobs of a later choice's first chunk, so those start
        # with a bare role.
        role = {"role": "assistant"}
        parts = self._parts(delta)
        starting = range(self._started, delta.index + 1)
        self._started += len(starting)
        choices = [{**self._choice(Delta(index)), "delta": role, "finish_reason": None} for index in starting]
        if starting and delta.index == 0:
            choices = []
            parts = {**role, **parts}
        if starting and delta.finish_reason and not self._calls[delta.index]:
            parts.setdefault("content", "")
        if parts or delta.scored or self._token_fields(delta):
            choices.append({**self._choice(delta), "delta": parts, "finish_reason": None})
        if delta.finish_reason:
            reason = delta.chat_finish_reason
            choices.append({**self._choice(Delta(delta.index)), "delta": {}, "finish_reason": reason})
        return choices

    def _parts(self, delta: Delta) -> dict[str, Any]:
        calls: dict[int, dict[str, Any]] = {}
        for piece in delta.pieces:
            self._calls[delta.index] += piece.kind == "call"
            index = self._calls[delta.index] - 1
            if piece.kind == "call":
                function = {"name": piece.text, "arguments": ""}
                calls[index] = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            elif piece.kind == "arguments":
                calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += piece.text
        parts = {
            "reasoning_content": delta.text("reasoning"),
            "content": delta.text("content"),
            "tool_calls": [{"index": index, **call} for index, call in calls.items()],
        }
        return {name: value for name, value in parts.items() if value}

    def _choice(self, delta: Delta) -> dict[str, Any]:
        entries = logprob_entries(delta.scored, self._tokenizer, self._body.return_tokens_as_token_ids)
        logprobs = {"content": entries, "refusal": None} if delta.scored else None
        return {"index": delta.index, "logprobs": logprobs, **self._token_fields(delta)}
