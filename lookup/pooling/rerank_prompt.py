"""The inputs of a language model that reranks by answering yes or no, such as Qwen3-Reranker."""

import re
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from lookup.errors import LoadError, RequestError
from lookup.pooling.base import PoolingRequest
from lookup.pooling.inputs import Input, InputBuilder
from lookup.pooling.recipe import Recipe
from lookup.text.pacing import pace

# Qwen3-Reranker was trained on exactly these words. Its first checkpoints have them only in their model card.
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_FIELD = re.compile(r"\{(instruction|query|document)\}")


def find_prompt(name: str, tokenizer: Any, model_type: str) -> str:
    """The whole prompt, with {query}, {document} and perhaps {instruction} in it. `tokenizer` is transformers'."""
    templates = tokenizer.chat_template
    if isinstance(templates, dict) and "{document}" in templates.get("rerank", ""):  # as llama.cpp writes it
        return str(templates["rerank"]).replace(_QWEN_INSTRUCTION, "{instruction}")
    roles = {"system": "{instruction}", "query": "{query}", "document": "{document}"}
    messages = [{"role": role, "content": content} for role, content in roles.items()]
    # Only a template that was written for reranking knows these roles. Another would print them as turns.
    if re.search(r"""["']document["']""", str(templates)):
        try:
            prompt = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise LoadError(f"The chat template of {name} can't render a query and a document: {error}") from error
        if "{query}" in prompt and "{document}" in prompt:
            return prompt
    if model_type == "qwen3":
        return _QWEN_PROMPT
    raise LoadError(f"{name} has no chat template with the roles query and document, so its prompt is not known.")


class PromptBuilder(InputBuilder):
    """Special tokens count only in the prompt itself. In a query or a document they are ordinary text."""

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe, max_tokens: int, vocab_size: int, prompt: str) -> None:
        plain = Tokenizer.from_str(tokenizer.to_str())
        plain.encode_special_tokens = True
        super().__init__(plain, recipe, max_tokens, vocab_size)
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        pattern = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._pieces = [piece for piece in re.split(f"({pattern})", prompt) if piece]
        self._default_instruction = _QWEN_INSTRUCTION if "{instruction}" in prompt else ""

    def build(self, request: PoolingRequest) -> list[Input]:
        limit = self._limit(request, 0)
        fields = {
            "instruction": self._readable_part(self._prompt(request) or self._default_instruction),
            "query": self._readable_part(request.query or ""),
        }
        inputs = []
        for index, document in enumerate(self._documents(request)):
            pace()
            tokens, places = self._render({**fields, "document": self._readable_part(document)})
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

    def _render(self, fields: dict[str, str]) -> tuple[list[int], list[int]]:
        """The prompt's tokens, and the places of the document's, which alone may be cut."""

        def fill(text: str) -> str:
            return _FIELD.sub(lambda found: fields[found[1]], text)

        tokens: list[int] = []
        places: list[int] = []
        for piece in self._pieces:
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
