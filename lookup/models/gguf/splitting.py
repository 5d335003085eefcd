"""How a byte-level tokenizer cuts text into words. A GGUF file gives only a name for that, in tokenizer.ggml.pre."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    whole_words: bool = False  # whether a word that is in the vocabulary skips the merges
    starts: bool = False  # whether a text starts with the BOS token, if the file doesn't say
    composes: bool = False  # whether text is first brought into Unicode's form NFC


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_HAN = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"


def _by_letters(digits: int, letters: str = r"\p{L}") -> Splitting:
    words = rf"{_SUFFIX}|{_LEAD}[{letters}]+"
    return Splitting((rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",))


def _by_case(digits: int, suffix: str = "") -> Splitting:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return Splitting((rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",))


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo mellum trillion granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": Splitting((r"\p{N}", _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": replace(_by_letters(3), whole_words=True, starts=True),
    "smaug-bpe": replace(_by_letters(3), whole_words=True),
    "dbrx": _by_letters(3),
    "qwen2 deepseek-r1-qwen megrez": replace(_by_letters(1), composes=True),
    "qwen35": replace(_by_letters(1, r"\p{L}\p{M}"), composes=True),
    "tekken pixtral": replace(_by_case(1), whole_words=True, starts=True),
    "gpt-4o llama4": replace(_by_case(3, f"{_SUFFIX}?"), whole_words=True),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN, r"\p{N}")),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
