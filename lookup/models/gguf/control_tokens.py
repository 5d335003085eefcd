"""Knows control tokens by their text, as llama.cpp does.

A file names one end token where a chat model has several, and many files give their control tokens the wrong type.
"""

import re
from collections.abc import Collection

_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>", "<turn|>"),
    *("<end_of_utterance>", "<EOT>", "_<EOT>", "▁<EOT>", "[EOT]", "[e~["),
    *("<|tool_response>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    # What follows a filled middle: padding, another repository, or another file.
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
}
# Shapes that no tokenizer learns from text: bars inside the brackets, and the turn and infill tokens that have none.
_CONTROL = re.compile(r"<[|｜]\S*\w\S*>|<\w+\|>|<(start|end)_of_\w+>|<fim[_-]\w+>|▁?<(PRE|SUF|MID)>")  # noqa: RUF001
_BRACKETED = re.compile(r"▁?<\S*[A-Za-z]\S*>|\[/?[A-Z_]{3,}\]")


def end_pieces(pieces: Collection[str], typed_as_control: Collection[str]) -> set[str]:
    """Those of a vocabulary that end an answer."""
    ends = _ENDS.intersection(pieces)
    if "</s>" in typed_as_control:  # In Gemma's and Qwen's vocabularies it is an HTML tag.
        ends.add("</s>")
    if ends & {"<|return|>", "<|flush|>"}:  # In gpt-oss and Solar, more messages follow an <|end|>.
        ends.discard("<|end|>")
    return ends


def looks_like_control(piece: str) -> bool:
    return _CONTROL.fullmatch(piece) is not None


def looks_like_markup(piece: str) -> bool:
    """Such a piece may also be plain HTML, so it takes a role or a chat template to make it more than text."""
    return _BRACKETED.fullmatch(piece) is not None
