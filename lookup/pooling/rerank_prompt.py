"""The inputs of a language model that reranks by answering yes or no, such as Qwen3-Reranker."""

import re
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from lookup.errors import LoadError, RequestError
from lookup.pooling.base import PoolingRequest
from lookup.pooling.inputs import Input, InputBuilder
from lookup.pooling.recipe import Recipe
from lookup.text.pacing import pace

_FIELD = re.compile(r"\{(instruction|query|document)\}")
_WRITTEN_INSTRUCTION = re.compile(r"(?<=<Instruct>: ).*")  # in a GGUF's template


class Prompts(NamedTuple):
    """Whole prompts, with {query} and {document} in them."""

    default: str
    instructed: str  # It also has {instruction}, if the model takes one.


def find_prompts(name: str, tokenizer: Any, chat_template: str | None) -> Prompts:
    """`tokenizer` is transformers'. `chat_template` replaces the model's own."""
    templates = chat_template or tokenizer.chat_template
    if isinstance(templates, dict) and "{document}" in templates.get("rerank", ""):  # as llama.cpp writes it
        prompt = str(templates["rerank"])
        return Prompts(default=prompt, instructed=_WRITTEN_INSTRUCTION.sub("{instruction}", prompt))

    def render(**contents: str) -> str:
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        try:
            return str(
                tokenizer.apply_chat_template(
                    messages, chat_template=chat_template, tokenize=False, add_generation_prompt=True
                )
            )
        except TemplateError as error:
            raise LoadError(f"The chat template of {name} can't render a query and a document: {error}") from error

    # Only a template that was written for reranking knows these roles. Another would print them as turns.
    if re.search(r"""["']document["']""", str(templates)):
        pair = {"query": "{query}", "document": "{document}"}
        prompts = Prompts(default=render(**pair), instructed=render(system="{instruction}", **pair))
        if all(field in prompts.default for field in pair.values()):
            return prompts
    raise LoadError(
        f"{name} has no chat template with the roles query and document, so its prompt is not known. "
        "Pass the one from its model card with --chat-template."
    )


class PromptBuilder(InputBuilder):
    """Special tokens count only in the prompt itself. In a query or a document they are ordinary text."""

    def __init__(
        self, tokenizer: Tokenizer, recipe: Recipe, max_tokens: int, vocab_size: int, prompts: Prompts
    ) -> None:
        plain = Tokenizer.from_str(tokenizer.to_str())
        plain.encode_special_tokens = True
        super().__init__(plain, recipe, max_tokens, vocab_size)
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        pattern = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._default_pieces, self._instructed_pieces = (re.split(f"({pattern})", prompt) for prompt in prompts)

    def build(self, request: PoolingRequest) -> list[Input]:
        limit = self._limit(request, 0)
        instruction = self._readable_part(self._prompt(request))
        pieces = self._instructed_pieces if instruction else self._default_pieces
        if request.instruction and not any("{instruction}" in piece for piece in pieces):
            raise RequestError("This model's prompt has no place for an instruction.", "instruction")
        fields = {"instruction": instruction, "query": self._readable_part(request.query or "")}
        inputs = []
        for index, document in enumerate(self._documents(request)):
            pace()
            tokens, places = self._render(pieces, {**fields, "document": self._readable_part(document)})
            excess = max(len(tokens) - limit, 0)
            if request.max_document_tokens is not None:
                excess = max(excess, len(places) - request.max_document_tokens)
            elif excess and request.truncate is None:
                raise self._too_long(request, index, len(tokens))
            if excess and excess >= len(places):
                message = f"The query and the prompt leave no room for a document in {limit} tokens."
                raise RequestError(message, "query", "context_length_exceeded")
            inputs.append(Input(np.delete(np.array(tokens, np.int32), places[len(places) - excess :])))
        return inputs

    def _render(self, pieces: list[str], fields: dict[str, str]) -> tuple[list[int], list[int]]:
        """The prompt's tokens, and the places of the document's, which alone may be cut."""

        def fill(text: str) -> str:
            return _FIELD.sub(lambda found: fields[found[1]], text)

        tokens: list[int] = []
        places: list[int] = []
        for piece in filter(None, pieces):
            if piece in self._special:
                tokens.append(self._special[piece])
                continue
            (encoding,) = self._tokenizer.encode_batch([fill(piece)], add_special_tokens=False)
            if "{document}" in piece:
                start = len(fill(piece[: piece.index("{document}")]))
                end = start + len(fields["document"])
                ends = (last for _, last in encoding.offsets)
                places += [place for place, last in enumerate(ends, len(tokens)) if start < last <= end]
            tokens += encoding.ids
        return tokens, places
