"""Documents for the model to draw on, under templates that print all, some or nothing of them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lookup.chat.capabilities import TemplateCapabilities
from lookup.errors import RequestError
from lookup.text.pacing import pace

Document = Mapping[str, Any]


def checked_documents(documents: Any) -> Sequence[Document]:
    if documents is None:
        return []
    if not isinstance(documents, list | tuple) or not all(isinstance(each, Mapping) for each in documents):
        raise RequestError("documents must be a list of objects, such as those with a title and a text.", "documents")
    return documents


def documents_as_text(documents: Sequence[Document]) -> str:
    """For the system prompt, under a template that has no place for them."""
    numbered = (f"Document {number}\n{_lines(each)}" for number, each in enumerate(documents, 1))
    return "\n\n".join(["Use these documents where they help with the request.", *numbered])


def fit_document(document: Document, capabilities: TemplateCapabilities) -> Document:
    """The fields that the template would drop go into the text."""
    dropped = {key: value for key, value in document.items() if key not in capabilities.document_fields}
    if capabilities.any_document_field or not dropped:
        return document
    text = document.get("text")
    return {**document, "text": _lines(dropped) + (f"\n{_plain(text)}" if text else "")}


def _lines(fields: Document) -> str:
    return "\n".join(f"{key}: {_plain(value)}" for key, value in fields.items() if value is not None)


def _plain(value: Any) -> str:
    pace()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
