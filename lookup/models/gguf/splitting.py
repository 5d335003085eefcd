"""How a byte-level tokenizer cuts text into words. A GGUF file gives only a name for that, in tokenizer.ggml.pre."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    whole_words: bool = False  # whether a word that is in the vocabulary skips the merges
    starts: bool = False  # whether a text starts with the BOS token, if the file doesn't say
    composes: bool = False  # whether text is first brought into Unicode's form NFC


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_HAN = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"
_CJK = r"\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}"
# DeepSeek LLM's words have only letters with a case, and only those of these blocks.
_CASED_BLOCKS = (
    r"\x{41}-\x{556}\x{10a0}-\x{10c5}\x{13a0}-\x{13fd}\x{1c90}-\x{2cf3}\x{a640}-\x{a78e}\x{ab70}-\x{ff5a}"
    r"\x{10400}-\x{104fb}\x{10c80}-\x{10cf2}\x{118a0}-\x{118df}\x{1e900}-\x{1e943}"
)
_CASED = rf"[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[{_CASED_BLOCKS}]]"
_DEEPSEEK_MARKS = r"[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]"
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
_BLOOM = r" ?[^()|\s.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c}]+"
_RAON_LETTERS = rf"(?:[\p{{L}}&&[^{_CJK}]]\p{{M}}*)+"

_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
# Threes, counted from a number's end. Only the first group looks ahead, so a long number takes linear time.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{3}"
_MARKS = r" ?[^\s\p{L}\p{N}]+"


def _first_of(*patterns: str) -> Splitting:
    """Whitespace is the last choice."""
    return Splitting(("|".join([*patterns, _SPACES]),))


def _by_letters(digits: str, letters: str = r"\p{L}") -> Splitting:
    return _first_of(_SUFFIX, f"{_LEAD}[{letters}]+", digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*")


def _by_case(digits: str, suffix: str = "") -> Splitting:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return _first_of(words, digits, rf"{_MARKS}[\r\n/]*")


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo mellum trillion granite-docling gigachat a.x-4.0 exaone4 jais": Splitting((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b codeshell exaone mellum2": Splitting((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": replace(
        _by_letters(_THREE_DIGITS), whole_words=True, starts=True
    ),
    "smaug-bpe glm4 glm5": replace(_by_letters(_THREE_DIGITS), whole_words=True),
    "dbrx chatglm-bpe": _by_letters(_THREE_DIGITS),
    "minicpm5": Splitting((_THREE_DIGITS, *_by_letters(r"\p{N}+").patterns), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez": replace(_by_letters(_DIGIT), composes=True),
    "kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open grok-2": _by_letters(_DIGIT),
    "bailingmoe bailingmoe2 llada-moe": _by_letters(_DIGIT),
    "qwen35": replace(_by_letters(_DIGIT, r"\p{L}\p{M}"), composes=True),
    "seed-coder": _first_of(_SUFFIX, rf"{_LEAD}\p{{L}}+", _DIGIT, _MARKS),
    "ufakzeka": _first_of(rf"{_LEAD}\p{{L}}+", _DIGIT, rf"{_MARKS}[\r\n]*"),
    "k2-horizon": _first_of(
        _SUFFIX, rf"{_LEAD}[\p{{L}}\p{{M}}\x{{200c}}\x{{200d}}]+", _THREE_DIGITS, rf"{_MARKS}[\r\n]*"
    ),
    "raon": replace(
        _first_of(f" ?[{_CJK}]+", f" ?{_RAON_LETTERS}(?: {_RAON_LETTERS})*", _THOUSANDS, rf"{_MARKS}[\r\n/]*"),
        composes=True,
    ),
    "tekken pixtral": replace(_by_case(_DIGIT), whole_words=True, starts=True),
    "tekken-num3": replace(_by_case(_THOUSANDS), whole_words=True, starts=True),
    "gpt-4o llama4 inkling2": replace(_by_case(_THREE_DIGITS, f"{_SUFFIX}?"), whole_words=True),
    "kanana2 talkie minimax-m2": _by_case(_THREE_DIGITS, f"{_SUFFIX}?"),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN, _DIGIT)),
    "deepseek-llm": Splitting((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_DEEPSEEK_MARKS}+", r"\s+$", _HAN, r"\p{N}+")),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Splitting((_THREE_DIGITS, f"[{_CJK}]+", f"{_DEEPSEEK_V3}|{_SPACES}")),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "superbpe": Splitting((_THOUSANDS,)),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
# These name tokenizers that are not byte-level: as in SentencePiece, their merges run over the whole text.
UNSPLIT = ("gemma4", "sarvam-moe", "domyn-small")
