"""The tokenizer, the chat template and the generation settings that a GGUF file's metadata describes."""

import logging
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lookup.errors import LoadError
from lookup.models.gguf.control_tokens import end_pieces, looks_like_control, looks_like_markup
from lookup.models.gguf.header import Header
from lookup.models.gguf.sampling import sampling_config
from lookup.models.gguf.splitting import SPLITTINGS, UNSPLIT, Splitting
from lookup.models.gguf.tokenizer_keys import END_ROLES, INFILL_ROLES, ROLES, refuse_unknown_keys

logger = logging.getLogger(__name__)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of token
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class _Vocabulary:
    pieces: list[str]
    types: list[int]  # corrected, where the file has them wrong
    settings: dict[str, Any]  # the metadata under tokenizer.ggml
    ends: frozenset[int]  # the tokens that end an answer

    @staticmethod
    def of(header: Header) -> "_Vocabulary":
        settings = _under(header, "tokenizer.ggml.")
        if not settings.get("tokens"):
            raise LoadError(f"{header.files[0]} has no tokenizer. Convert the model again.")
        pieces = list(settings["tokens"])
        seen = set[str]()
        for token, piece in enumerate(pieces):  # An id needs a piece of its own.
            pieces[token] = f"[PAD{token}]" if piece in seen or not piece else piece
            seen.add(piece)
        types = list(settings.get("token_type") or [NORMAL] * len(pieces))
        ends = _end_tokens(pieces, types, settings)
        named = {settings.get(f"{role}_token_id") for role in ROLES}
        templates = " ".join(map(str, _under(header, "tokenizer.chat_template").values()))
        for token, piece in enumerate(pieces):
            if token in ends or (types[token] == NORMAL and looks_like_control(piece)):
                types[token] = CONTROL
            elif types[token] == NORMAL and looks_like_markup(piece):
                if token in named:
                    types[token] = CONTROL
                elif piece in templates:
                    types[token] = USER_DEFINED
        return _Vocabulary(pieces, types, settings, ends)

    def piece(self, role: str) -> str | None:
        token = self.settings.get(f"{role}_token_id", -1)
        return self.pieces[token] if 0 <= token < len(self.pieces) else None

    def special_piece(self, role: str) -> str | None:
        """A converter may fill a role that the model lacks with any id, and a comma must not become special by that."""
        piece = self.piece(role)
        return piece if piece and self.types[self.settings[f"{role}_token_id"]] not in (NORMAL, BYTE) else None

    def learnt(self) -> dict[str, int]:
        """Without the tokens that were added at the end, as in a tokenizer.json.

        It goes by the file's own types, because corpus and history files store a hash of the result.
        """
        types = self.settings.get("token_type") or [NORMAL] * len(self.pieces)
        last = max(token for token, kind in enumerate(types) if kind in (NORMAL, BYTE))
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
    kind = vocabulary.settings.get("model")
    phi3 = header.architecture == "phi3"
    if kind == "gpt2" and vocabulary.settings.get("pre") not in UNSPLIT:
        splitting = _splitting(header, vocabulary)
        backend = _byte_level(vocabulary, splitting)
        starts = splitting.starts
    elif kind in ("llama", "gemma4", "gpt2"):
        backend = _sentence_piece(vocabulary)
        starts = kind != "gpt2"
    else:
        raise LoadError(f"{header.files[0]} has a tokenizer of the kind {kind!r}, which is not read.")
    refuse_unknown_keys(header)
    if vocabulary.settings.get("normalizer.nfc"):
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [backend.normalizer])])
    backend.add_tokens(_added_tokens(vocabulary, backend.get_vocab_size(), strips=phi3))
    # Early Gemma 4 files say that it takes no BOS token, which llama.cpp overrules too.
    starts = vocabulary.settings.get("add_bos_token", starts) or kind == "gemma4"
    backend.post_processor = _post_processor(vocabulary, starts, vocabulary.settings.get("add_eos_token", False))
    infill = {
        f"{role}_token": piece
        for role, older in INFILL_ROLES.items()
        if (piece := vocabulary.special_piece(role) or vocabulary.special_piece(older))
    }
    templates = _under(header, "tokenizer.chat_template.")
    template = header.metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=vocabulary.special_piece("bos"),
        eos_token=vocabulary.piece("eos"),
        unk_token=vocabulary.special_piece("unknown"),
        pad_token=vocabulary.special_piece("padding"),
        extra_special_tokens=infill,
        chat_template={"default": template, **templates} if template and templates else template,
        clean_up_tokenization_spaces=False,
    )


def generation_config(header: Header) -> dict[str, Any]:
    vocabulary = _Vocabulary.of(header)
    config = {"eos_token_id": sorted(vocabulary.ends), **sampling_config(_under(header, "general.sampling."))}
    suppressed = vocabulary.settings.get("suppress_tokens", ())
    if suppressed := [int(token) for token in suppressed if 0 <= token < len(vocabulary.pieces)]:
        config["suppress_tokens"] = suppressed
    return config


def _end_tokens(pieces: list[str], types: list[int], settings: dict[str, Any]) -> frozenset[int]:
    typed_as_control = {piece for piece, kind in zip(pieces, types, strict=True) if kind == CONTROL}
    ends = end_pieces(pieces, typed_as_control)
    named = [settings.get(f"{role}_token_id", -1) for role in END_ROLES]
    named += settings.get("eos_token_ids", ())  # as Ollama writes them
    by_text = [token for token, piece in enumerate(pieces) if piece in ends]
    return frozenset(int(token) for token in (*by_text, *named) if 0 <= token < len(pieces))


def _post_processor(vocabulary: _Vocabulary, adds_bos: bool, adds_eos: bool) -> processors.TemplateProcessing:
    special_tokens = {
        role: {"id": role, "ids": [vocabulary.settings[f"{role}_token_id"]], "tokens": [piece]}
        for role, wanted in (("bos", adds_bos), ("eos", adds_eos))
        if wanted and (piece := vocabulary.piece(role))
    }
    parts = [part for part in ("bos", "$A", "eos") if part == "$A" or part in special_tokens]
    return processors.TemplateProcessing(parts, special_tokens=list(special_tokens.values()))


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
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentence_piece(vocabulary: _Vocabulary) -> Tokenizer:
    """Text after a control token gets a leading space too, except in Mistral's, whose templates write that space."""
    unknown = vocabulary.piece("unknown")
    prefixed = vocabulary.settings.get("add_space_prefix", vocabulary.settings["model"] == "llama")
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
