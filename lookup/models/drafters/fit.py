"""Whether a drafter fits its target. Each error says what differs."""

import re
from collections.abc import Sequence
from pathlib import Path

from lookup.errors import LoadError, UnsupportedError
from lookup.models.drafters.head_files import HeadFiles
from lookup.models.gguf.header import parts_of, read_part
from lookup.models.gguf.vocabulary import BYTE, NORMAL
from lookup.models.spec import Model
from lookup.models.tokenizer import load_tokenizer

Pieces = dict[int, str | None]  # by token; None for one that was added, such as a control token or padding


def misfit(drafter: str, fault: str) -> LoadError:
    return LoadError(f"The drafter {drafter} doesn't fit the model: {fault}. Choose one that was made for this model.")


def check_target(drafter: str, target: Model, width: int, vocab_size: int, layers: int | None = None) -> None:
    """The numbers are those of the model that the head was trained for."""
    if width != target.hidden:
        raise misfit(drafter, f"it reads hidden states of width {width}, and the model's have {target.hidden}")
    if vocab_size != target.vocab_size:
        raise misfit(drafter, f"it has a vocabulary of {vocab_size} tokens, and the model has {target.vocab_size}")
    if layers not in (None, len(target.layers)):
        raise misfit(drafter, f"it is for a model of {layers} layers, and this one has {len(target.layers)}")


def check_taps(drafter: str, target: Model, taps: Sequence[int]) -> None:
    if not taps or any(type(tap) is not int for tap in taps):
        raise ValueError(f"the target's layers must be a list of whole numbers, not {taps!r:.60}")
    if beyond := [tap for tap in taps if not 0 <= tap <= len(target.layers)]:
        raise misfit(drafter, f"it reads the state after {beyond[0]} layers, and the model has {len(target.layers)}")


def refuse_unread(files: HeadFiles, spare: str) -> None:
    """A weight that we leave out belongs to a design that we don't know. `spare` matches those that aren't needed."""
    if unread := [name for name in files.unread() if not re.match(spare, name)]:
        raise UnsupportedError(f"the tensor {min(unread)!r:.80} in a drafter")


def check_tokenizers(drafter: str, own: Pieces, target: Pieces) -> None:
    """Added tokens may differ, as they do between a base model and its fine-tunes. They are few, and rarely drafted."""
    for token in sorted(own.keys() | target.keys()):
        ours = own.get(token, "")
        theirs = target.get(token, "")
        if ours is not None and theirs is not None and ours != theirs:
            mine, models = (f"{piece!r:.40}" if piece else "missing" for piece in (ours, theirs))
            raise misfit(drafter, f"its vocabulary differs: token {token} is {mine} in it, and {models} in the model")


def read_pieces(name: str, path: Path) -> Pieces:
    if path.is_dir():
        tokenizer = load_tokenizer(name, path)
        added = tokenizer.added_tokens_decoder
        return {token: None if token in added else piece for piece, token in tokenizer.get_vocab().items()}
    metadata = read_part(path.with_name(parts_of(path.name)[0])).metadata
    if not isinstance(pieces := metadata.get("tokenizer.ggml.tokens"), list):
        raise LoadError(f"{name} has no tokenizer. Convert the model again.")
    types = metadata.get("tokenizer.ggml.token_type") or [NORMAL] * len(pieces)
    typed = enumerate(zip(pieces, types, strict=True))
    return {token: piece if kind in (NORMAL, BYTE) else None for token, (piece, kind) in typed}
