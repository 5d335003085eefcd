"""Fill-in-the-middle: the prompt for the text between a prefix and a suffix, in each family's tokens."""

from dataclasses import dataclass

from lookup.errors import RequestError
from lookup.text.tokenizer import Tokenizer

_PREFIX = "{prefix}"
_SUFFIX = "{suffix}"
_LAYOUTS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", _PREFIX, "<fim-suffix>", _SUFFIX, "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", _PREFIX, "<｜fim▁hole｜>", _SUFFIX, "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    ("<|code_prefix|>", _PREFIX, "<|code_suffix|>", _SUFFIX, "<|code_middle|>"),  # GLM
    ("<|prefix|>", _PREFIX, "<|suffix|>", _SUFFIX, "<|middle|>"),  # Falcon
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # Code Llama
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
)
# A middle may end with one of these, which a chat model's generation config does not name.
_ENDINGS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>"),
    *("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|repo_name|>"),
)


@dataclass(frozen=True)
class Infill:
    prompt: list[int]
    stop_ids: list[int]


def infill(tokenizer: Tokenizer, prefix: str, suffix: str, must_fit: bool = False) -> Infill:
    texts = {_PREFIX: prefix, _SUFFIX: suffix}
    for layout in (*_LAYOUTS, _named_layout(tokenizer)):
        markers = [part for part in layout if part not in texts]
        if all(tokenizer.marker_id(marker) is not None for marker in markers):
            break
    else:
        raise RequestError("suffix needs fill-in-the-middle tokens, and this model's tokenizer has none.", "suffix")
    escaper = tokenizer.escaper((*markers, *_ENDINGS))
    prompt = tokenizer.encode("")
    for part in layout:
        if part in texts:
            tokenizer.check_text(texts[part], "prompt")
            prompt += tokenizer.encode_marked(escaper.mark(texts[part]), escaper, continues=True, must_fit=must_fit)
        else:
            prompt += tokenizer.marker_ids([part])
    return Infill(prompt, tokenizer.marker_ids((*markers, *_ENDINGS)))


def _named_layout(tokenizer: Tokenizer) -> tuple[str, ...]:
    """A GGUF file can name the three tokens, whatever their text is."""
    prefix, suffix, middle = (tokenizer.special_token(f"fim_{role}_token") or "" for role in ("pre", "suf", "mid"))
    return prefix, _PREFIX, suffix, _SUFFIX, middle
