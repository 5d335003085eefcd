"""The references and the oracles that the runners' and the engine's tests rely on."""

import shutil

import pytest
import torch

from tests.support.drafter_reference import _reference, reference_logits
from tests.support.drafters import HEADS, KINDS, Pair
from tests.support.folders import change_json
from tests.support.models import reference_logits as target_logits
from tests.support.models import reference_model
from tests.support.oracles import oracle_text
from tests.support.published_drafters import DEPTH, PUBLISHED, known_and_guessed, published_logits

TEXT = oracle_text(1000, 40)  # It wraps around the end of the cycle.


@pytest.mark.parametrize("kind", PUBLISHED)
def test_the_plain_references_give_what_the_authors_code_gave(saved_pair, kind):
    known, guessed = known_and_guessed(kind)
    ours = [reference_logits(saved_pair(kind), known, guessed[:depth]) for depth in range(DEPTH)]
    in_head = torch.stack([logits[logits.isfinite()] for logits in ours])
    torch.testing.assert_close(in_head, published_logits(kind), atol=1e-4, rtol=0)


@torch.inference_mode()
def test_an_assistants_whole_head_agrees_with_its_clusters_on_their_tokens(saved_pair):
    reference = _reference(*saved_pair("assistant"))
    clustered = reference.logits([5, 6, 7, 8], [9], whole_head=False)
    selected = clustered > clustered.min()
    assert selected.sum() == 2 * 37
    torch.testing.assert_close(reference.logits([5, 6, 7, 8], [9])[selected], clustered[selected])


@pytest.mark.parametrize(("kind", "oracle"), [(k, "tokens") for k in KINDS] + [(k, "hidden") for k in HEADS])
def test_an_oracle_knows_its_targets_text(saved_pair, kind, oracle):
    pair = saved_pair(kind, oracle)
    assert target_logits(reference_model(pair.target), TEXT).argmax(1).tolist()[1:-1] == TEXT[2:]
    for depth in range(3):
        assert reference_logits(pair, TEXT[:30], TEXT[30 : 30 + depth]).softmax(0)[TEXT[30 + depth]] > 0.99


@pytest.mark.parametrize("kind", HEADS)
def test_a_hidden_oracle_ignores_the_token_that_the_target_has_not_computed(saved_pair, kind):
    assert reference_logits(saved_pair(kind, "hidden"), [*TEXT[:29], TEXT[3]]).argmax() == TEXT[30]


@pytest.mark.parametrize("taps", [[0, 2, 3], [1, 3, 3], [1, 2, 2]])
@pytest.mark.parametrize("kind", ["DSpark", "EAGLE-3"])
def test_a_hidden_oracle_is_wrong_if_any_tap_is(saved_pair, tmp_path, kind, taps):
    target, drafter = saved_pair(kind, "hidden")
    shutil.copytree(drafter, tmp_path / "drafter")
    change_json(
        tmp_path / "drafter/config.json", aux_hidden_state_layer_ids=taps, eagle_aux_hidden_state_layer_ids=taps
    )
    assert reference_logits(Pair(target, tmp_path / "drafter"), TEXT[:30]).argmax() != TEXT[30]
