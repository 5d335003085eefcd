import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup import PromptLookup

DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", ">u2"]


def the_rule(tokens, max_ngram_size, num_pred_tokens, match):
    for size in range(min(max_ngram_size, len(tokens) - 1), 0, -1):
        starts = [start for start in range(len(tokens) - size) if tokens[start : start + size] == tokens[-size:]]
        if starts:
            after = (starts[0] if match == "earliest" else starts[-1]) + size
            return tokens[after : after + num_pred_tokens]
    return []


@st.composite
def token_arrays(draw):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    limits = np.iinfo(dtype)
    # 1, 256 and 257 have bytes that also match across the boundary of two tokens.
    alphabet = [value for value in (0, 1, 256, 257, 65536, -1, limits.max) if limits.min <= value <= limits.max]
    array = np.array(draw(st.lists(st.sampled_from(alphabet), max_size=60)), dtype)[
        :: draw(st.sampled_from([1, 2, -1]))
    ]
    array.flags.writeable = draw(st.booleans())
    return array


@settings(max_examples=1500)
@given(
    token_arrays(),
    st.integers(0, 8),
    st.integers(0, 127),
    st.sampled_from([int, np.int8, np.uint8, np.int64, np.uint64]),
    st.sampled_from(["earliest", "latest"]),
)
def test_it_equals_the_plain_rule(tokens, max_ngram_size, num_pred_tokens, count, match):
    draft = PromptLookup(count(max_ngram_size), count(num_pred_tokens), match=match)(tokens)
    assert draft.tolist() == the_rule(tokens.tolist(), max_ngram_size, num_pred_tokens, match)
    assert draft.dtype == tokens.dtype
    assert not np.shares_memory(draft, tokens)


def test_defaults_and_call_are_those_of_llama_cpp_python():
    tokens = np.array([7, 1, 2, *range(20, 35), 9, 7, 8, 1, 2], np.intc)
    assert PromptLookup()(tokens, unknown="ignored").tolist() == list(range(20, 30))


@pytest.mark.parametrize("tokens", [[], [5], np.empty(0, np.int64)])
def test_too_few_tokens_give_an_empty_integer_draft(tokens):
    draft = PromptLookup()(tokens)
    assert draft.shape == (0,) and draft.dtype.kind == "i"


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="integers"):
        PromptLookup()([1.0, 2.0])
    with pytest.raises(ValueError, match="one dimension"):
        PromptLookup()([[1, 2]])
    with pytest.raises(ValueError, match="negative"):
        PromptLookup(-1)
    with pytest.raises(ValueError, match="match"):
        PromptLookup(match="best")


def test_using_it_does_not_load_torch():
    program = "import sys, lookup; lookup.PromptLookup()([1, 2, 1]); print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
