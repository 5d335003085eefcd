"""Finds the text model among a checkpoint's tensors, whatever prefix they were saved under."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

Value = TypeVar("Value")

# Multimodal checkpoints keep their text model under one of these, by the version of transformers that wrote them.
_WRAPPED = re.compile(
    r"(?:model\.(?:language|text)_model|language_model\.(?:model|backbone))\.(?P<body>.*)"
    r"|language_model\.(?P<head>lm_head.*)"
)


def text_tensors(tensors: dict[str, Value], embedding: str | None = None) -> dict[str, Value]:
    """By the names that they have in a text-only checkpoint. A multimodal model's other towers are left out."""
    wrapped = {
        found["head"] or f"model.{found['body']}": tensor
        for name, tensor in tensors.items()
        if (found := _WRAPPED.fullmatch(name))
    }
    if not wrapped:
        return with_usual_prefix(tensors, body="model.", embedding=embedding or "embed_tokens", head="lm_head")
    return wrapped | {name: tensor for name, tensor in tensors.items() if name.startswith("lm_head.")}


def with_usual_prefix(tensors: Mapping[str, Value], body: str, embedding: str, head: str) -> dict[str, Value]:
    """Renames what lies beside the module `embedding` to start with `body`, and the module `head` to have no prefix.

    A model that was saved without its head has no prefix, and one saved from inside torch.compile, a distributed
    wrapper or peft has a longer one. Where several modules could be meant, nothing is renamed.
    """
    stored_body = _prefix_of(embedding, tensors)
    if stored_body in (None, body):
        return dict(tensors)
    stored_head = _prefix_of(head, tensors)

    def renamed(name: str) -> str:
        if stored_head is not None and name.startswith(f"{stored_head}{head}."):
            return name.removeprefix(stored_head)
        if stored_body is not None and name.startswith(stored_body):
            return body + name.removeprefix(stored_body)
        return name

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _prefix_of(module: str, names: Collection[str]) -> str | None:
    """Of the only module with this name. One inside a numbered layer, or in an MTP head, doesn't count."""
    pattern = re.compile(rf"((?:(?!mtp)\w*[^\W\d]\w*\.)*){re.escape(module)}\.\w+")
    prefixes = {found[1] for name in names if module in name and (found := pattern.fullmatch(name))}
    return prefixes.pop() if len(prefixes) == 1 else None
