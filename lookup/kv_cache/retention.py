"""Which conversations stay in the prefix cache once it is over its limit.

Most prompts never come back, but a conversation that has been continued once usually goes on. Recent requests are
remembered even after their slots are evicted, like the ghost entries of an ARC cache. So conversations that take turns,
and evict each other's first turn, are recognized at their second.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from lookup.kv_cache.forks import SLACK, shared_length

CPU_LIMIT_BYTES = 2**28
REMEMBERED_REQUESTS = 64
MAX_CONTINUED = 16
_OPENING = 128  # tokens. Prompts that have fewer in common may share only a chat template.
# A first turn of this many tokens outlives a few other requests, such as an agent's request for a title.
_LONG = 2048
_LONG_GRACE_REQUESTS = 2


@dataclass(slots=True)
class Conversation:
    """A request's prompt and answer."""

    namespace: Hashable
    tokens: np.ndarray
    prompt_length: int
    opening: bytes
    number: int  # of the request, in the order of finishing
    continued: bool = False


class Retention:
    def __init__(self) -> None:
        self._recent: list[Conversation] = []  # oldest first
        self._requests = 0

    def remember(self, namespace: Hashable, tokens: np.ndarray, prompt_length: int) -> None:
        """A prompt continues an earlier one if it repeats at least half of it, and then has something new."""
        self._requests += 1
        prompt = tokens[:prompt_length]
        opening = prompt[:_OPENING].astype(np.int64).tobytes()  # A later turn with a picture has wider keys.
        latest = Conversation(namespace, tokens.copy(), len(prompt), opening, self._requests)
        kept = []
        for earlier in self._recent:
            if self._requests - earlier.number >= REMEMBERED_REQUESTS:
                continue
            if earlier.opening == latest.opening and earlier.namespace == namespace and len(prompt) >= _OPENING:
                shared = shared_length(earlier.tokens, prompt)
                if 2 * shared >= earlier.prompt_length:
                    latest.continued |= earlier.continued or shared < len(prompt)
                if shared >= earlier.prompt_length - SLACK:  # The new turn takes its place.
                    continue
            kept.append(earlier)
        self._recent = [*kept, latest]

    def spared(self) -> list[Conversation]:
        """The latest conversation, very recent long ones, and those that were continued. The oldest comes first."""
        continued = [each.number for each in self._recent if each.continued][-MAX_CONTINUED:]
        return [
            each
            for each in self._recent
            if each.number in continued
            or self._requests - each.number <= (_LONG_GRACE_REQUESTS if len(each.tokens) >= _LONG else 0)
        ]
