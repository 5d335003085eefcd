"""Published chat templates, as the `trl` package ships them, on a tokenizer of bytes and each one's markers."""

import functools
import importlib.util
import re
import tempfile
from pathlib import Path

from lookup.chat.conversation import ChatFormat
from lookup.text.grammar import Grammars
from lookup.text.tokenizer import Tokenizer
from tests.support.imitations import IMITATIONS
from tests.support.models import EOS, byte_tokenizer, save_tiny_model

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>"  # noqa: RUF001
_ORDINARY = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"


def published_tokenizer(name, base=None):
    """`name` may also be a template's own text."""
    template = name if "{" in name else IMITATIONS.get(name) or (FOLDER / f"{name}.jinja").read_text()
    tokenizer = base or byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = template, "<|endoftext|>"
    unwritten = ["<|constrain|>"] * (name == "gptoss") + ["<|tool_call_start|>", "<|tool_call_end|>"] * ("lfm2" in name)
    tokenizer.add_tokens(sorted({*re.findall(_SPECIAL, template), *unwritten}), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(_ORDINARY, template))))
    return tokenizer


def save_published(folder, name, base=None, **settings):
    tokenizer = published_tokenizer(name, base)
    save_tiny_model(
        folder, "llama", settings={"vocab_size": len(tokenizer), "max_position_embeddings": 4096, **settings}
    )
    tokenizer.save_pretrained(folder)
    return folder


class Published:
    """All that a template needs but a model."""

    def __init__(self, name):
        self.reference = published_tokenizer(name)
        with tempfile.TemporaryDirectory() as folder:
            self.reference.save_pretrained(folder)
            self.tokenizer = Tokenizer("tiny", Path(folder), 2**20)
        self.format = ChatFormat(self.tokenizer)
        self._grammars = Grammars(self.tokenizer.to_json, self.tokenizer.size, frozenset([EOS]))

    def prompt(self, chat):
        return self.tokenizer.decode(self.format.render(chat))

    def matcher(self, chat):
        return self._grammars.compile(self.format.prepare(chat).grammar)

    def admits(self, chat, text):
        matcher = self.matcher(chat)
        for token in [*self.tokenizer.encode_fragment(text), EOS]:
            matcher.update()
            if not matcher.mask()[token // 32] >> token % 32 & 1:
                return False
            matcher.advance(token)
        return True


published = functools.cache(Published)
