"""A trained drafter's passes have the target's RoPE positions, in a batch of sequences with and without a picture."""

from types import MethodType, SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from lookup.engine.request_images import RequestImages
from lookup.engine.sequence import SequenceState
from lookup.multimodal.prompt import ImagePrompt, Picture, PromptImage
from lookup.spec_decode.trained.guesses import NO_ENTRY, ROOT
from lookup.spec_decode.trained.passes import Expansion, passes_for
from lookup.spec_decode.trained.state import DrafterState

# Two tokens, a picture of two by two and a token. The rest is the answer.
PROMPT = 7
ROPE = np.array(
    [[0, 1, 2, 2, 2, 2, 4, 5, 6, 7, 8], [0, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8], [0, 1, 2, 3, 2, 3, 4, 5, 6, 7, 8]], np.int32
)
PLAIN = np.tile(np.arange(11), (3, 1))
LENGTH = 9


def state_of(with_picture):
    """It has no keys and values of the drafter's yet."""
    tokens = np.arange(LENGTH, dtype=np.int32)
    image = PromptImage(Picture(b"", b"1", 2, 2, "picture"), np.arange(2, 6))
    prompt = ImagePrompt(range(PROMPT), (image,), ROPE[:, :PROMPT])
    images = RequestImages(prompt, tokens[:PROMPT], encoder=None, tenant="", whole=False) if with_picture else None
    sequence = SimpleNamespace(tokens=tokens, slots=tokens, length=LENGTH, key=0)
    sequence.request = SimpleNamespace(images=images)
    sequence.rope_positions = MethodType(SequenceState.rope_positions, sequence)
    state = Mock(sequence=sequence, parents=[], tokens=[], depths=[], slots=[], written=lambda: 0)
    state.add_entry = MethodType(DrafterState.add_entry, state)
    return state


def passes_of(**drafter):
    runner = Mock(scratch_slots=range(100, 200), max_nodes=10, shortlist=None, drafter=Mock(**drafter))
    runner.drafter.model.embedding.rows = 50
    return passes_for(runner), runner


@pytest.mark.parametrize("fusion", [None, "a head"])
def test_autoregressive_passes(fusion):
    passes, runner = passes_of(block=None, fusion=fusion)
    states = [state_of(False), state_of(True)]
    count = LENGTH - bool(fusion)

    passes.run([Expansion(state, [NO_ENTRY], [1]) for state in states])
    assert np.array_equal(runner.run.call_args[0][0].rope_positions, np.hstack([PLAIN[:, :count], ROPE[:, :count]]))
    passes.run([Expansion(state, [ROOT], [2]) for state in states])
    assert np.array_equal(runner.run.call_args[0][0].rope_positions.T, [PLAIN[:, count], ROPE[:, count]])

    passes.catch_up(states[1], 6)
    assert np.array_equal(runner.run.call_args[0][0].rope_positions, ROPE[:, : 6 - bool(fusion)])
    passes.catch_up(states[0], 6)
    assert runner.run.call_args[0][0].rope_positions is None


def test_block_passes():
    passes, runner = passes_of(block=SimpleNamespace(size=3, first_guess=1, markov=None, mask_token=0))
    passes.run([Expansion(state_of(with_picture), [NO_ENTRY], [1]) for with_picture in (False, True)])
    root = LENGTH - 1
    projected = np.hstack([call[0][1] for call in runner.project_context.call_args_list])
    assert np.array_equal(projected, np.hstack([PLAIN[:, :root], ROPE[:, :root]]))
    assert np.array_equal(runner.run_block.call_args[0][0].rope_positions, np.hstack([PLAIN[:, root:], ROPE[:, root:]]))
