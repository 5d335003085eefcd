"""A request's pictures: where they lie in its prompt, what the prefix cache knows them by, and their features."""

import bisect
import hashlib
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from lookup.engine.events import Failure
from lookup.engine.image_encoder import Encoding, ImageEncoder
from lookup.errors import RequestError, first_line
from lookup.multimodal.prompt import ImagePrompt, Picture


class RequestImages:
    """Any thread may make one, which raises RequestError. From then on it belongs to the engine's thread.

    If they are `whole`, a placeholder sees the later ones of its block. A block is a run of placeholders: a picture,
    or one crop of it. Pictures are cached for the `tenant`, or not at all if that is None.
    """

    def __init__(
        self, prompt: ImagePrompt, tokens: np.ndarray, encoder: ImageEncoder, tenant: str | None, whole: bool
    ) -> None:
        self.images = prompt.images
        self.places = _checked_places(prompt)
        self.placeholder_ids: list[int] = np.unique(tokens[self.places]).tolist()
        self.rope_positions = prompt.rope_positions
        # What is added to the position of each token after the prompt, to give its RoPE position.
        self.rope_offset = 0 if self.rope_positions is None else int(self.rope_positions.max()) + 1 - len(tokens)

        # Placeholders have the same id in every picture. So the prefix cache sees a negative hash of the picture.
        self.cache_keys = tokens.astype(np.int64)
        for image in self.images:
            digest = hashlib.blake2b(image.picture.digest, digest_size=8).digest()
            self.cache_keys[image.places] = ~(int.from_bytes(digest) >> 1)

        last_of_block = np.append(np.diff(self.places) > 1, True)
        self.block_stops = self.places[last_of_block] + 1
        block_starts = self.places[np.roll(last_of_block, 1)]
        self._whole_blocks = list(map(range, block_starts.tolist(), self.block_stops.tolist())) if whole else []
        self.longest_whole_block = max(map(len, self._whole_blocks), default=0)

        self._encoder = encoder
        self._private = tenant is None
        self._tenant: Hashable = object() if tenant is None else tenant
        self._encodings: dict[int, Encoding] = {}  # by the picture's number. They are kept for a preemption.

    def __len__(self) -> int:
        return len(self.images)

    def whole_block_at(self, position: int) -> range:
        """The block with this position, if it must be computed in one chunk. Otherwise the position alone."""
        before = bisect.bisect_right(self._whole_blocks, position, key=lambda block: block.start)
        if before and position in self._whole_blocks[before - 1]:
            return self._whole_blocks[before - 1]
        return range(position, position + 1)

    def rope_positions_at(self, positions: Sequence[int]) -> np.ndarray | None:
        """[3, position], in the prompt or after it. None if the model has no multimodal RoPE."""
        if self.rope_positions is None:
            return None
        places = np.array(positions, np.int32)
        in_prompt = self.rope_positions.take(places, axis=1, mode="clip")
        return np.where(places < self.rope_positions.shape[1], in_prompt, places + self.rope_offset)

    def encode_from(self, position: int) -> None:
        """Have the pictures encoded that have placeholders from here on."""
        needed = [number for number, image in enumerate(self.images) if image.places[-1] >= position]
        for place, number in enumerate(number for number in needed if number not in self._encodings):
            self._encodings[number] = self._encoder.acquire(
                self._tenant, self.images[number].picture, self._private, place
            )

    def first_unready(self, position: int) -> int | None:
        """The first position from here on that has to wait for the encoder."""
        for number, image in enumerate(self.images):
            if image.places[-1] >= position and not self._is_ready(number):
                return max(self.whole_block_at(int(image.places[0])).start, position)
        return None

    def features(self, start: int, stop: int) -> list[torch.Tensor]:
        """Those of the placeholders between these positions: [level, placeholder, hidden] for each picture."""
        parts = []
        for number, image in enumerate(self.images):
            first, last = np.searchsorted(image.places, (start, stop))
            if first < last:
                features = self._encodings[number].features
                assert features is not None
                parts.append(features[:, first:last])
        return parts

    def failure(self) -> Failure | None:
        for number, encoding in self._encodings.items():
            picture = self.images[number].picture
            if encoding.error:
                return _failure(encoding, picture)
            if encoding.features is not None and not self._is_ready(number):
                return Failure(
                    message=f"{picture.name} has {len(self.images[number].places)} placeholder tokens, but the vision "
                    f"tower gave {encoding.features.shape[1]} embeddings."
                )
        return None

    def release(self) -> None:
        while self._encodings:
            self._encoder.release(self._encodings.popitem()[1])

    def _is_ready(self, number: int) -> bool:
        encoding = self._encodings.get(number)
        if encoding is None or encoding.features is None:
            return False
        return encoding.features.shape[1] == len(self.images[number].places)


def _checked_places(prompt: ImagePrompt) -> np.ndarray:
    places = np.concatenate([image.places for image in prompt.images])
    in_order = (np.diff(places, prepend=-1, append=len(prompt)) > 0).all()
    has_positions = prompt.rope_positions is None or prompt.rope_positions.shape == (3, len(prompt))
    if not (in_order and has_positions and all(len(image.places) for image in prompt.images)):
        raise RequestError("The prompt's tokens don't match its images. Pass it as Engine.render gave it.", "prompt")
    return places


def _failure(encoding: Encoding, picture: Picture) -> Failure:
    assert encoding.error
    if isinstance(encoding.error, RequestError):  # Another request may have the same picture in another part.
        return Failure(message=str(encoding.error).replace(encoding.name, picture.name), param=picture.name)
    return Failure(message=f"{picture.name} could not be encoded: {first_line(encoding.error)}")
