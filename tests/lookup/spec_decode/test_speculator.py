import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookup.spec_decode.budget import Budget
from lookup.spec_decode.calibration import NO_TOKEN
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.defaults import default_speculator
from lookup.spec_decode.draft import NO_DRAFT, Draft, Source
from lookup.spec_decode.ngram.history import History
from lookup.spec_decode.ngram.index import LENGTH, index_of
from lookup.spec_decode.ngram.matches import MATCH, MAX_MATCHES, SCRATCH, find
from lookup.spec_decode.proposer import TAIL
from lookup.spec_decode.proposers.lookup import LookupProposer
from lookup.spec_decode.simd import LANES, exponentiate
from lookup.spec_decode.speculator import DraftState
from lookup.spec_decode.tree import TreeLimits
from tests.support.kernels import from_python

VOCAB = 5000
TEXT = list(range(100, 200))  # no token twice
_find = from_python(find)


def ids(tokens):
    return np.array(tokens, np.int32)


def new_speculator(history=True, corpus=None):
    return default_speculator(VOCAB, History(4096) if history else None, corpus and index_of(ids(corpus)))


def new_drafter(prompt, answer=(), shared=None, prediction=None, **options):
    made = DraftState(
        shared or new_speculator(), ids(prompt), prediction=prediction and index_of(ids(prediction)), **options
    )
    made.accept(ids(answer))
    return made


def chain(drafter, size=5, **options):
    """The best chain's tokens, and the names of their sources."""
    proposal = drafter.propose(size, size, 1e-4, branches=False, **options)
    draft = proposal.first(len(proposal.probabilities))
    assert draft.parents.tolist() == list(range(-1, len(draft) - 1))
    return draft.tokens.tolist(), {Source(source).label for source in draft.sources}


def report(drafter, known, draft, *successors):
    logprobs = np.log(np.tile(np.float32([0.9, 0.05]), (len(successors), 1)))
    drafter.report(ids(known), draft, np.array([[token, 0] for token in successors]), logprobs)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=80))
def test_the_index_finds_real_matches_with_their_true_lengths(tokens):
    def length_at(position):
        return max(
            n for n in range(min(position, TAIL) + 1) if tokens[position - n : position] == tokens[len(tokens) - n :]
        )

    matches, tail = np.zeros(MAX_MATCHES, MATCH), ids((tokens[::-1] + [NO_TOKEN] * TAIL)[:TAIL])
    scratch = np.zeros(1, SCRATCH)[0]
    found = matches[: _find(matches, 0, scratch, index_of(ids(tokens), 4096), tail, np.empty(0, np.int64), 0)]
    assert [(m["length"], m["token"]) for m in found] == [
        (length_at(m["position"]), tokens[m["position"]]) for m in found
    ]
    # The longest match is found, or else one of the same order: 1, 2 to 3, 4 to 7, or 8 and more.
    longest = max(map(length_at, range(len(tokens))))
    assert min(int(found["length"].max(initial=0)), 8).bit_length() == min(longest, 8).bit_length()


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=60), st.integers(1, 64), st.integers(1, 9), st.floats(0.001, 0.5)
)
def test_a_proposal_is_a_best_first_tree_within_its_limits(tokens, size, max_depth, floor):
    proposal = new_drafter(tokens, shared=new_speculator(history=False), stop_ids=[0]).propose(size, max_depth, floor)
    probabilities, draft = proposal.probabilities, proposal.first(len(proposal.probabilities))
    assert len(draft) <= size and 0 not in draft.tokens and (draft.depths <= max_depth).all()
    assert (np.diff(probabilities) <= 0).all() and (probabilities >= floor - 1e-6).all()
    assert len(set(zip(draft.parents, draft.tokens, strict=True))) == len(draft)
    for node in range(-1, len(draft)):
        children = np.flatnonzero(draft.parents == node)
        assert (children > node).all() and (
            draft.depths[children] == (draft.depths[node] if node >= 0 else 0) + 1
        ).all()
        assert probabilities[children].sum() <= (probabilities[node] if node >= 0 else 1) + 1e-6


def test_exponentiate_agrees_with_numpy_and_leaves_out_the_lanes_after_the_last_score():
    scores = np.float32([-99, -20.5, -1, 0.3, 2, 17.1, 99, 5])
    expected = np.exp(np.clip(scores - 2, -40, 40)) * (np.arange(LANES) < 7)
    total = from_python(exponentiate)(scores, 0, 7, np.float32(2))
    np.testing.assert_allclose([*scores, total], [*expected, expected.sum()], rtol=1e-5)


@pytest.mark.parametrize("room", [1, 7, 200])
def test_a_step_drafted_in_one_call_is_the_budgets_division_of_the_trees(room):
    pool = new_speculator()
    drafters = [new_drafter(np.random.default_rng(seed).integers(0, 3, 90), shared=pool) for seed in range(2)]
    states = np.array([drafters[0].address, 0, drafters[1].address])
    depths = np.array([9, 9, 3])
    contexts = np.array([90, 5, 90])
    costs = StepCosts(1 + np.arange(100) / 50, per_context=1e-4, per_pair=1e-5)
    budget = Budget(costs, 3, 185, 185, room)
    trees = pool.build_trees(states, depths, TreeLimits(min(budget.room, 64), budget.min_probability(), True))
    counts = budget.divide(trees.probabilities, trees.sizes, contexts).counts

    drafts = np.empty_like(trees.nodes)
    sizes = np.full(3, 99)
    least = pool.draft(costs, 3, 185, 185, room, True, states, depths, contexts, drafts, sizes)
    assert least == budget.min_probability()
    assert sizes.tolist() == counts.tolist() and sizes.any()
    for draft, tree, size in zip(drafts, trees.nodes, sizes, strict=True):
        assert draft[:, :size].tolist() == tree[:, :size].tolist()


def test_the_longest_match_wins_and_both_continuations_are_in_the_tree():
    drafter = new_drafter([1, 2, 3, 4, 5, 6, 50, 51, 9, 5, 6, 70, 71, 8], [1, 2, 3, 4, 5, 6])
    assert chain(drafter, 2) == ([50, 51], {"context"})
    draft = drafter.propose(12, 2, 1e-3).first(4)
    assert draft.tokens[draft.parents == -1].tolist() == [50, 70]


def test_a_match_that_overlaps_its_own_end_is_extended():
    assert chain(new_drafter([7, 8, 7], [8]), 9)[0] == [7, 8, 7, 8, 7, 8, 7, 8, 7]


@pytest.mark.parametrize(
    ("written", "goes_on_at"), [([4000], 21), ([4000, 4001], 22), ([4000, 4001, 120], 21), ([125], 26)]
)
@pytest.mark.parametrize("source", ["context", "prediction"])
def test_a_copy_is_taken_up_again_after_an_edit(source, written, goes_on_at):
    texts = {"prompt": [*TEXT, 1]} if source == "context" else {"prompt": [1], "prediction": TEXT}
    assert chain(new_drafter(answer=TEXT[:20] + written, **texts)) == (TEXT[goes_on_at : goes_on_at + 5], {source})


def test_the_cursor_picks_its_own_place_among_equal_matches():
    decoys = [token for other in range(300, 330) for token in (125, other)]
    assert chain(new_drafter([*TEXT, *decoys], [*TEXT[:20], 4000, 125]), 1)[0] == [126]


def test_a_prediction_is_followed_from_its_first_token():
    assert chain(new_drafter([1, 2], prediction=TEXT)) == (TEXT[:5], {"prediction"})


def test_a_context_may_outgrow_its_first_index():
    drafter = new_drafter(TEXT)
    for start in range(1000, 4000, 50):
        drafter.accept(ids(range(start, start + 50)))
    drafter.accept(ids(TEXT[:9]))
    assert chain(drafter)[0] == TEXT[9:14]


def test_a_corpus_drafts_within_its_documents_and_the_vocabulary():
    shared = new_speculator(corpus=[*TEXT[:8], -1, *TEXT[8:12], VOCAB])
    assert chain(new_drafter([1], TEXT[:6], shared)) == (TEXT[6:8], {"corpus"})
    assert chain(new_drafter([1], TEXT[8:11], shared)) == (TEXT[11:12], {"corpus"})


def test_forced_tokens_are_certain_and_other_sources_go_on_after_them():
    drafter = new_drafter([*TEXT, 1], forced_tokens=lambda limit: [9, 150])
    assert chain(drafter) == ([9, 150, 151, 152, 153], {"grammar", "context"})
    assert drafter.propose(3, 3, 1e-4).probabilities[:2].tolist() == [1, 1]


def test_the_logits_of_rejected_nodes_are_recycled():
    drafter = new_drafter([1, 2])
    report(drafter, [1, 2], Draft.chain(ids([30, 31]), Source.CONTEXT), 7, 31, 32)
    drafter.accept(ids([7, 30]))
    assert chain(drafter, 2) == ([31, 32], {"recycled"})


@pytest.mark.parametrize(("history", "salt", "shared"), [(True, "a", True), (True, "b", False), (False, "a", False)])
def test_history_and_recycled_logits_stay_within_a_salt_and_can_be_turned_off(history, salt, shared):
    pool = new_speculator(history)
    first = new_drafter([1], TEXT, pool, salt="a")
    report(first, [77], NO_DRAFT, 78)
    first.finish()
    assert chain(new_drafter([2], TEXT[:4], pool, salt=salt)) == ((TEXT[4:9], {"history"}) if shared else ([], set()))
    assert chain(new_drafter([77], shared=pool, salt=salt), 1)[0] == ([78] if shared else [])


def test_many_salts_share_one_fixed_history_and_never_see_each_other():
    pool = default_speculator(VOCAB, History(256))  # so small that every chain holds several tenants
    for salt in range(1000):
        assert chain(new_drafter([1], TEXT[:8], pool, salt=str(salt)))[0] == []
        new_drafter([1], [*TEXT[:8], 1000 + salt], pool, salt=str(salt)).finish()
    assert pool.proposer(LookupProposer).history.index[LENGTH] <= 256
    assert chain(new_drafter([1], TEXT[:8], pool, salt="995"))[0] == [1995]
    assert chain(new_drafter([1], TEXT[:8], pool, salt="5"))[0] == []


def test_an_answer_that_keeps_surprising_is_doubted_more_than_the_next():
    pool, surprises = new_speculator(history=False), [token for i in range(30) for token in (100 + i, 3000 + i)]
    surprised = new_drafter(TEXT, [*surprises, 150], pool)
    probabilities = [
        each.propose(1, 1, 1e-4).probabilities[0] for each in (surprised, new_drafter([*TEXT, 150], shared=pool))
    ]
    assert probabilities[0] < 0.6 * probabilities[1]


@pytest.mark.parametrize("reliability", [0.2, 0.8])
def test_probabilities_converge_to_how_often_a_guess_is_right(reliability):
    rng, pool, probabilities = np.random.default_rng(0), new_speculator(history=False), []
    for _ in range(600):
        drafter = new_drafter([*TEXT[:5], 1, *TEXT[:4]], shared=pool)
        probabilities.append(drafter.propose(1, 1, 1e-4).probabilities[0])
        drafter.accept(ids([TEXT[4] if rng.random() < reliability else 9]))
    assert np.mean(probabilities[300:]) == pytest.approx(reliability, abs=0.07)
