"""The model's tokenizer and chat template, safe to use from several threads."""

import contextvars
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

from lookup.errors import ContextError, LoadError, RequestError, context_exceeded, first_line
from lookup.models.tokenizer import load_tokenizer
from lookup.multimodal.processor import open_processor
from lookup.text.escaping import SpecialTokenEscaper
from lookup.text.image_parts import ImageSource, take_images
from lookup.text.image_template import ImageTemplate
from lookup.text.long_text import SECONDS_PER_CHARACTER, encode_long
from lookup.text.pacing import pace
from lookup.text.rendering import render_paced
from lookup.text.stream import Detokenizer, TextStream
from lookup.text.template_check import check_syntax, sample_prompt

_TEMPLATE_ARGUMENTS = ("tools", "documents", "add_generation_prompt", "continue_final_message")
# The characters that are tokenized at once.
_LEAST_WINDOW = 2**14
_LARGEST_WINDOW = 2**17
_SAMPLES = 64  # stretches of a text that is too long to read, from which its tokens are estimated
_SAMPLE_LENGTH = 512
_CHEAP_CHARACTERS = _SAMPLES * _SAMPLE_LENGTH
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Tokenizer:
    def __init__(
        self,
        name: str,
        path: Path,
        context: int,
        chat_template: str | None = None,
        vocab_size: int | None = None,
        *,
        mmproj: str | PathLike[str] | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        max_images: int = 16,
        language_model_only: bool = False,
    ) -> None:
        """`vocab_size` is the model's, where that is known already: see `fit_model`. `max_images` is for one prompt."""
        self._name = name
        self._path = path
        self._given_template = chat_template
        self._context = context
        self._vocab_size: int | None = None
        self._tokenizer = load_tokenizer(name, path)
        self._mmproj = mmproj
        self._processor_kwargs = dict(processor_kwargs or {})
        self.max_images = max_images
        blind = language_model_only or not max_images
        self.images = None if blind else open_processor(name, path, mmproj, self._processor_kwargs, self._tokenizer)
        vocabulary = self._tokenizer.get_vocab()
        if len(vocabulary) <= len(self._tokenizer.added_tokens_encoder):
            raise LoadError(f"{name} has no tokenizer. Put its tokenizer.json beside config.json.")
        self._tokenizer.model_max_length = 2**62  # The engine reports a long prompt; transformers would log it too.
        self._window = min(max(8 * context, _LEAST_WINDOW), _LARGEST_WINDOW)
        self._longest_piece = max(map(len, vocabulary))
        # The first call settles truncation and padding. Later ones change nothing, so they need no lock.
        self._before, self._after = _added_around(self._tokenizer)
        self._backend = getattr(self._tokenizer, "backend_tokenizer", None)
        plain = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        self._decode: Callable[..., str] = self._backend.decode if self._backend else plain
        self._arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._pieces = {token: piece for piece, token in vocabulary.items()}
        self.size = max(self._pieces) + 1
        added = self._tokenizer.added_tokens_decoder
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        # The tokens that llguidance keeps apart from text.
        self._markers = {
            entry.content: token
            for token, entry in added.items()
            if entry.special or re.fullmatch("<.*>", entry.content)
        }
        self._anchor = self.encode_fragment("a")[-1:]
        self.token_bytes = functools.cache(self._token_bytes)
        self._template_name = f"The chat template of {name}" if chat_template is None else "The chat template"
        if chat_template is not None:
            self._tokenizer.chat_template = chat_template
        if self.has_chat_template:
            check_syntax(self._tokenizer, self._template_name)
        if vocab_size is not None:
            self.fit_model(vocab_size, context)

    @property
    def constructor_arguments(self) -> dict[str, Any]:
        """The keyword arguments with which another process can make the same tokenizer."""
        return {
            "name": self._name,
            "path": self._path,
            "context": self._context,
            "chat_template": self._given_template,
            "vocab_size": self._vocab_size,
            "mmproj": self._mmproj,
            "processor_kwargs": self._processor_kwargs,
            "max_images": self.max_images,
            "language_model_only": self.images is None,
        }

    def fit_model(self, vocab_size: int, context: int) -> None:
        """Take the loaded model's real sizes, and refuse a tokenizer or a chat template that can't work with it.

        The model may lack an added token that no ordinary prompt holds, as Gemma 3's text models lack an image token.
        """
        prompt = sample_prompt(self._tokenizer, self._template_name) if self.has_chat_template else ""
        ordinary = self._pieces.keys() - self._tokenizer.added_tokens_decoder.keys()
        largest = max([*ordinary, *self._before, *self._after, *self.encode_fragment(prompt)])
        if largest >= vocab_size:
            raise LoadError(
                f"The tokenizer of {self._name} has {self.size:,} tokens, and its model has only {vocab_size:,}: "
                f"it lacks {self._pieces[largest]!r:.60}, for one. Use the tokenizer that the model was trained with."
            )
        self._vocab_size = vocab_size
        self._context = context
        vars(self).pop("_control_tokens", None)

    def info(self) -> dict[str, Any]:
        """What a client needs to know of the tokenizer, in the names of a tokenizer_config.json."""
        template = self._tokenizer.chat_template
        added = self._tokenizer.added_tokens_decoder
        flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
        return {
            "tokenizer_class": type(self._tokenizer).__name__,
            **dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")),
            **self._tokenizer.special_tokens_map,
            "add_bos_token": bool(self._before),
            "add_eos_token": bool(self._after),
            "added_tokens_decoder": {
                str(token): {flag: getattr(entry, flag) for flag in flags} for token, entry in added.items()
            },
            "clean_up_tokenization_spaces": False,
            "model_max_length": self._context,
            "chat_template": template.get("default") if isinstance(template, dict) else template,
        }

    def special_token(self, role: str) -> str | None:
        """The token that the model's files name for a role, such as `bos_token`."""
        piece: str | None = self._tokenizer.special_tokens_map.get(role)
        return piece

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def has_response_template(self) -> bool:
        return bool(getattr(self._tokenizer, "response_template", None))

    @property
    def eos_ids(self) -> list[int]:
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    @functools.cached_property
    def drops_leading_space(self) -> bool:
        """SentencePiece starts every text with a space, which decoding then takes off."""
        first = self.encode_fragment("a")[0]
        return self.token_bytes(first).startswith(b" ") and not self.decode([first]).startswith(" ")

    def escaper(self, markers: Iterable[str] = ()) -> SpecialTokenEscaper:
        """For the special tokens, the added tokens that the template writes, and those among `markers`."""
        return SpecialTokenEscaper([*self._control_tokens, *(marker for marker in markers if marker in self._markers)])

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """Control tokens in the messages stay text: only the template's own are encoded as such.

        With image parts, the result is an `ImagePrompt`.
        """
        messages, images = take_images(messages)
        self.check_conversation(messages, variables)
        escaper = self.escaper()
        return self.render_marked(escaper.mark(messages), escaper.mark(variables), escaper, images=images)

    def check_conversation(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> None:
        if not self.has_chat_template:
            raise RequestError("This model has no chat template. Give it one with --chat-template FILE.", "messages")
        if not messages:
            raise RequestError("messages must not be empty.", "messages")
        if taken := [name for name in variables if name in self._arguments and name not in _TEMPLATE_ARGUMENTS]:
            raise RequestError(f"{taken[0]} can't be used as a template variable.", "chat_template_kwargs")
        self.check_text([messages, variables], "messages")

    def render_marked(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        escaper: SpecialTokenEscaper,
        must_fit: bool = False,
        images: Sequence[ImageSource] = (),
    ) -> list[int]:
        """For a conversation that has been checked, and in which `escaper` has marked the users' text.

        `images` are those that `take_images` took out of it.
        """
        if images:
            self._check_images(images)
            messages, images = self._image_template.place(messages, images)
        arguments = {"add_generation_prompt": not variables.get("continue_final_message"), **variables}
        ids = self.encode_marked(render_paced(self._tokenizer, messages, arguments), escaper, must_fit=must_fit)
        if not (images and self.images):
            return ids
        pictures = [image.picture() for image in images]
        pace()
        return self.images.expand(ids, pictures)

    def encode_marked(
        self, text: str, escaper: SpecialTokenEscaper, continues: bool = False, must_fit: bool = False
    ) -> list[int]:
        """`continues` says that the text follows other text."""
        first, *others = escaper.pieces(text)
        if len(others) >= self._context:
            raise self._too_long("".join([first, *others]), least=len(others) + 1)
        room = self._most_read if must_fit else math.inf
        try:
            self._pace_before(first)
            ids = self._encode_continuation(first, room) if continues else self._encode(first, room)
            for piece in others:
                self._pace_before(piece)
                ids += self._encode_continuation(piece, room - len(ids))
        except ContextError as error:
            raise self._too_long("".join([first, *others]), least=error.tokens) from None
        self._check_known(ids, "prompt" if continues else "messages")
        return ids

    def try_template(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """What the template writes for a conversation, or nothing if it fails.

        It runs outside any request's pacing, because callers keep what they learn from it for all requests.
        """
        try:
            return contextvars.Context().run(render_paced, self._tokenizer, messages, variables)
        except RequestError:
            return ""

    def template_mentions(self, text: str) -> bool:
        return text in str(self._tokenizer.chat_template)

    def response_parser(self, prompt: str, tools: list[dict[str, Any]]) -> Any:
        """transformers' streaming parser for the answer to a prompt."""
        from transformers.utils.chat_parsing import ResponseParser

        try:
            return ResponseParser(self._tokenizer.response_template, prefix=prompt, tools=tools)
        except Exception as error:
            raise RequestError(
                f"The response template rejected the conversation: {first_line(error)}", "messages"
            ) from error

    def marker_id(self, text: str) -> int | None:
        """The token that stands for a piece of markup, if there is one."""
        return self._markers.get(text)

    def marker_ids(self, texts: Iterable[str]) -> list[int]:
        """The tokens of those that have one."""
        return [self._markers[text] for text in texts if text in self._markers]

    def markers_in(self, texts: Sequence[str]) -> dict[str, int]:
        """The tokens that stand for markup within these texts."""
        return {marker: token for marker, token in self._markers.items() if any(marker in text for text in texts)}

    def tokens_with(self, character: str) -> list[int]:
        """The tokens that hold a printable ASCII character."""
        return [token for token, piece in self._pieces.items() if character in piece]

    def encode(self, text: str, add_special_tokens: bool = True, must_fit: bool = False) -> list[int]:
        """With `must_fit`, a text that is longer than the context is refused, and a far longer one is not all read."""
        self.check_text(text, "prompt")
        self._pace_before(text)
        if len(text) <= self._window:
            ids = list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))
        else:
            try:
                ids = self._encode(text, self._most_read if must_fit else math.inf)
            except ContextError as error:
                raise self._too_long(text, least=error.tokens) from None
            ids = [*self._before, *ids, *self._after] if add_special_tokens else ids
        if must_fit and len(ids) >= self._context:
            raise context_exceeded(self._context, len(ids))
        self._check_known(ids, "prompt")
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._decode(list(token_ids), skip_special_tokens=False)

    def encode_fragment(self, text: str) -> list[int]:
        """Text of any length, as it would stand within an answer."""
        return self._encode(text, math.inf)

    def to_json(self) -> str | None:
        """The contents of a tokenizer.json, for a tokenizer that has such a form."""
        return None if self._backend is None else str(self._backend.to_str())

    def stream(
        self,
        prompt: np.ndarray,
        stops: Sequence[str],
        skip_special_tokens: bool,
        reasoning: tuple[str, str] | None = None,
    ) -> TextStream:
        decode = functools.partial(self._decode, skip_special_tokens=skip_special_tokens)
        return TextStream(Detokenizer(decode, prompt[-16:].tolist(), self._anchor), stops, reasoning)

    @functools.cached_property
    def _control_tokens(self) -> list[str]:
        named = getattr(self._tokenizer, "chat_control_tokens", None) or ()
        image_ids = self.images.token_ids if self.images else ()
        template = str(self._tokenizer.chat_template)
        vocab_size = self._vocab_size or self.size
        return [
            entry.content
            for token, entry in self._tokenizer.added_tokens_decoder.items()
            if entry.special
            or token >= vocab_size
            or token in image_ids
            or entry.content in named
            or (entry.content.strip() and entry.content in template)
        ]

    @functools.cached_property
    def _image_template(self) -> ImageTemplate:
        return ImageTemplate(self.try_template, self.images.markers if self.images else ())

    def _check_images(self, images: Sequence[ImageSource]) -> None:
        if not self.images:
            name = images[0].name
            message = f"{name} is an image, and {self._name} is loaded as a model that reads only text."
            raise RequestError(message, name, "unsupported_content")
        if len(images) > self.max_images:
            name = images[self.max_images].name
            message = (
                f"{name}: a prompt may hold at most {self.max_images} images, and this one has {len(images)}. "
                "Leave out the older ones, or raise --limit-mm-per-prompt."
            )
            raise RequestError(message, name, "too_many_images")

    @property
    def _most_read(self) -> int:
        """A prompt is read well past the context, because a client works out from its length how much to drop."""
        return 2 * self._context + _LEAST_WINDOW

    def _too_long(self, text: str, least: int = 0) -> ContextError:
        """The error for a text that has not been read to its end, and is known to have `least` tokens."""
        stride = max(len(text) // _SAMPLES, _SAMPLE_LENGTH)
        sample = "".join(text[start : start + _SAMPLE_LENGTH] for start in range(0, len(text), stride))
        tokens = len(self._tokenizer.encode(sample, add_special_tokens=False)) * len(text) // max(len(sample), 1)
        return context_exceeded(self._context, max(tokens, least, self._context + 1), estimated=True)

    def _pace_before(self, text: str) -> None:
        """A text that is longer than a window is paced again at each one."""
        pace(min(len(text), self._window) * SECONDS_PER_CHARACTER)

    def _check_known(self, ids: list[int], param: str) -> None:
        vocab_size = self._vocab_size or self.size
        if vocab_size < self.size and (largest := max(ids, default=0)) >= vocab_size:
            raise RequestError(
                f"The prompt holds {self._pieces[largest]}, a token that the tokenizer has and the model lacks.", param
            )

    def _encode(self, text: str, room: float) -> list[int]:
        if room >= 0 and (len(text) <= self._window or not self._backend):
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        if room < 0 or (ids := encode_long(self._backend, text, self._window, room)) is None:
            raise context_exceeded(self._context, self._most_read + 1, estimated=True)
        return ids

    def _encode_continuation(self, text: str, room: float) -> list[int]:
        """A line break before the text takes the space that SentencePiece would add to it."""
        if not self.drops_leading_space:
            return self._encode(text, room)
        line_break = self.encode_fragment("\n")
        ids = self._encode("\n" + text, room + len(line_break))
        return ids[len(line_break) :] if ids[: len(line_break)] == line_break else self._encode(text, room)

    def _token_bytes(self, token: int) -> bytes:
        """A token's text as it stands after another, which may be part of a character."""
        text = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]
        piece = self._pieces.get(token, "")
        if "\N{REPLACEMENT CHARACTER}" in text:
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if _BYTE_OF.keys() >= set(piece):
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()

    def check_text(self, value: object, param: str) -> None:
        """Refuse what is not Unicode, and what can't fit, before any time goes into tokenizing it."""
        characters = 0
        for text in _strings(value):
            characters += len(text)
            if text.isascii():
                continue
            try:
                text.encode()
            except UnicodeEncodeError:
                raise RequestError(f"{param} holds a lone surrogate, which is not valid Unicode.", param) from None
        if characters > max(self._context * self._longest_piece, _CHEAP_CHARACTERS):
            raise self._too_long("".join(_strings(value)))


def _added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that go before a text, and after it."""
    whole, bare = (list(tokenizer.encode("a", add_special_tokens=special)) for special in (True, False))
    start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        pace()
        yield from _strings(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
