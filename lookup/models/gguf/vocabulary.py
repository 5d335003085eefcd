"""The tokenizer, the chat template and the generation settings that a GGUF file's metadata describes."""

import logging
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lookup.errors import LoadError
from lookup.models.gguf.header import Header
from lookup.models.gguf.splitting import SPLITTINGS, Splitting

logger = logging.getLogger(__name__)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of token
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# A file names one end token, and a chat model often has more. llama.cpp knows them by their text too.
_ENDS = {"<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}
_ENDS |= {"<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}


@dataclass(frozen=True)
class _Vocabulary:
    pieces: list[str]
    types: list[int]
    settings: dict[str, Any]  # the metadata under tokenizer.ggml

    @staticmethod
    def of(header: Header) -> "_Vocabulary":
        settings = _under(header, "tokenizer.ggml.")
        if not settings.get("tokens"):
            raise LoadError(f"{header.files[0]} has no tokenizer. Convert the model again.")
        pieces, seen = list(settings["tokens"]), set[str]()
        for token, piece in enumerate(pieces):  # An id needs a piece of its own.
            pieces[token] = f"[PAD{token}]" if piece in seen or not piece else piece
            seen.add(piece)
        return _Vocabulary(pieces, settings.get("token_type") or [NORMAL] * len(pieces), settings)

    def piece(self, role: str) -> str | None:
        token = self.settings.get(f"{role}_token_id", -1)
        return self.pieces[token] if 0 <= token < len(self.pieces) else None

    def learnt(self) -> dict[str, int]:
        """Without the tokens that were added at the end, as in a tokenizer.json."""
        last = max(token for token, kind in enumerate(self.types) if kind in (NORMAL, BYTE))
        return {piece: token for token, piece in enumerate(self.pieces[: last + 1])}

    def merges(self) -> list[tuple[str, str]]:
        if "merges" in self.settings:
            return [(each[: (at := each.index(" ", 1))], each[at + 1 :]) for each in self.settings["merges"]]
        # SentencePiece joins the neighbours whose union has the best score.
        normal = {piece: token for token, piece in enumerate(self.pieces) if self.types[token] == NORMAL}
        scores = self.settings.get("scores") or [0.0] * len(self.pieces)
        return [
            (piece[:at], piece[at:])
            for piece in sorted(normal, key=lambda piece: -scores[normal[piece]])
            for at in range(len(piece) - 1, 0, -1)
            if piece[:at] in normal and piece[at:] in normal
        ]


def build_tokenizer(header: Header) -> Any:
    """transformers' kind of tokenizer."""
    vocabulary = _Vocabulary.of(header)
    kind, phi3 = vocabulary.settings.get("model"), header.architecture == "phi3"
    if kind == "gpt2":
        splitting = _splitting(header, vocabulary)
        backend, starts = _byte_level(vocabulary, splitting), splitting.starts
    elif kind in ("llama", "gemma4"):
        backend, starts = _sentence_piece(vocabulary), True
    else:
        raise LoadError(f"{header.files[0]} has a tokenizer of the kind {kind!r}, which is not read.")
    backend.add_tokens(_added_tokens(vocabulary, backend.get_vocab_size(), strips=phi3))
    if (bos := vocabulary.piece("bos")) and vocabulary.settings.get("add_bos_token", starts):
        start = {"id": "start", "ids": [vocabulary.settings["bos_token_id"]], "tokens": [bos]}
        backend.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    templates = _under(header, "tokenizer.chat_template.")
    template = header.metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=vocabulary.piece("eos"),
        unk_token=vocabulary.piece("unknown"),
        pad_token=vocabulary.piece("padding"),
        chat_template={"default": template, **templates} if template and templates else template,
        clean_up_tokenization_spaces=False,
    )


def generation_config(header: Header) -> dict[str, Any]:
    vocabulary = _Vocabulary.of(header)
    marked = zip(vocabulary.pieces, vocabulary.types, strict=True)
    ends = {piece: token for token, (piece, kind) in enumerate(marked) if piece in _ENDS and kind != NORMAL}
    if "<|return|>" in ends:  # In gpt-oss, more messages follow an <|end|>.
        ends.pop("<|end|>", None)
    named = (vocabulary.settings.get(f"{role}_token_id") for role in ("eos", "eot", "eom"))
    stated = _under(header, "general.sampling.")
    sampling = {ours: round(stated[theirs], 6) for theirs, ours in _SAMPLING.items() if theirs in stated}
    return {"eos_token_id": sorted({*ends.values(), *(token for token in named if token is not None)}), **sampling}


def _splitting(header: Header, vocabulary: _Vocabulary) -> Splitting:
    name = vocabulary.settings.get("pre") or "default"
    if name == "refact" and header.architecture.startswith("granite"):
        name = "gpt-2"  # The converter can't tell the two apart, but Granite's own tokenizer doesn't cut before digits.
    if name not in SPLITTINGS:
        raise LoadError(
            f"{header.files[0]} splits text by a rule that is not known here, {name!r}, so its prompts would get the "
            "wrong tokens. Serve the original model, with --quantization if it is too large."
        )
    if name == "default":
        logger.warning("%s doesn't say how its tokenizer splits text, so answers may be worse.", header.files[0])
    return SPLITTINGS[name]


def _byte_level(vocabulary: _Vocabulary, splitting: Splitting) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocabulary.learnt(), vocabulary.merges(), ignore_merges=splitting.whole_words))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return backend


def _sentence_piece(vocabulary: _Vocabulary) -> Tokenizer:
    """Text after a control token gets a leading space too, except in Mistral's, whose templates write that space."""
    unknown, prefixed = vocabulary.piece("unknown"), vocabulary.settings.get("add_space_prefix", True)
    backend = Tokenizer(
        models.BPE(vocabulary.learnt(), vocabulary.merges(), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixed else steps)
    if prefixed and "[INST]" in vocabulary.pieces:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
    else:
        prefix = [normalizers.Prepend(_SPACE)] if prefixed else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    return backend


def _added_tokens(vocabulary: _Vocabulary, learnt: int, strips: bool) -> list[AddedToken]:
    """Those past the `learnt` ones get their ids in turn, so a gap among them is filled. Padding after them is not."""
    last = max(token for token, kind in enumerate(vocabulary.types) if kind != UNUSED)
    return [
        AddedToken(
            piece,
            normalized=False,
            special=kind != USER_DEFINED,
            rstrip=strips and piece not in ("<unk>", "<s>", "<|endoftext|>") and vocabulary.settings["model"] != "gpt2",
        )
        for token, (piece, kind) in enumerate(zip(vocabulary.pieces[: last + 1], vocabulary.types, strict=False))
        if kind in (UNKNOWN, CONTROL, USER_DEFINED) or token >= learnt
    ]


def _under(header: Header, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
