"""An answer's outline: the fixed text around its values, such as the markup, the name and the keys of a tool call.

A prompt lists tools in another form than that of a call, so the context gives little of a conversation's first call.
"""

import numpy as np

from lookup.limits import OUTLINE_BLANK
from lookup.spec_decode.draft import Source
from lookup.spec_decode.ngram.index import SEPARATOR, index_of
from lookup.spec_decode.ngram.texts.base import Codec, Text, TextSources


def index_outline(outline: str, codec: Codec) -> np.ndarray:
    """Each blank becomes a separator. No draft goes into it, and the cursor waits there for the value to end."""
    tokens = np.array(codec.encode_fragment(outline.encode(errors="replace").decode()), np.int32)
    tokens[np.isin(tokens, codec.encode_fragment(OUTLINE_BLANK)[-1:])] = SEPARATOR
    return index_of(tokens)


class Outline(Text):
    source = Source.CONTEXT
    followed = True
    priors = (1.0, 2.0, 0.5, 0.4, 0.3, 0.5, 0.0, 1.5, 1.0, 0.5, -0.4)

    def index(self, sources: TextSources, triggered: bool) -> np.ndarray:
        return sources.outline
