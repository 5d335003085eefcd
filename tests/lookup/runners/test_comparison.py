import pytest
import torch

from lookup import LoadError
from lookup.runners.validation.comparison import trace
from tests.support.batches import Driver, random_tokens
from tests.support.ledger import LedgerRunner, expected_answer

KINDS = [{}, {"states": 3}, {"window": 9, "window_slots": 200}, {"states": 4, "window": 9, "window_slots": 200}]


@pytest.mark.parametrize("kind", KINDS)
def test_a_trace_gives_each_node_the_past_of_its_own_tokens(kind):
    found = trace(LedgerRunner(200, **kind))
    assert len(found) > 75
    assert all([int(logits.argmax())] == expected_answer(tokens, 1) for tokens, logits in found.items())


def test_a_pool_too_small_for_the_check_names_the_flag():
    with pytest.raises(LoadError, match=r"96 tokens and 3 states, and there is room for 200 and 2.*--kv-cache-gib"):
        trace(LedgerRunner(200, states=2))


@pytest.mark.parametrize("kind", KINDS[2:])
def test_the_driver_folds_an_accepted_path_in_and_computes_again_only_what_has_no_state(kind):
    driver, tokens = Driver(runner := LedgerRunner(200, **kind)), random_tokens(30)
    whole, slots = driver.feed(tokens, 7)
    [(_, tree)] = driver.step((slots, [5, 6, 7, 8], [-1, 0, 0, 2]))
    (accepted, _), (early, _) = driver.step(([*slots, tree[0], tree[2], tree[3]], [9]), (slots[:4], tokens[4:6]))
    assert [int(accepted.argmax())] == expected_answer([*tokens, 5, 7, 8, 9], 1) and torch.equal(early, whole[4:6])
    assert runner.trunk_tokens == 34 + 4 * ("states" in kind)
