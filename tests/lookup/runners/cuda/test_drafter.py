import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch

from lookup import Engine, EngineOptions
from lookup.engine.engine import InternalEngine
from lookup.models.spec import Linear
from lookup.offline.replay import COST_CURVES
from lookup.runners.cuda.backend import Backend
from lookup.runners.cuda.tables import SlotTables
from lookup.runners.cuda.tiling import DrafterLimits
from lookup.runners.cuda.weights import Loader
from lookup.runners.drafter import MAX_REWRITTEN, TOP
from lookup.runners.validation.batches import SegmentSpec, make_batch, relative_error
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.trained.profile import DrafterCosts
from tests.support.answers import Pending, answer, params
from tests.support.converted import converted
from tests.support.drafter_steps import check_against_reference, drive, open_pair
from tests.support.drafters import KINDS, VARIANTS, Pair, save_tiny_pair
from tests.support.models import VOCAB_SIZE
from tests.support.oracles import oracle_text
from tests.support.quantized import FORMATS
from tests.support.shapes import RandomTensors
from tests.support.training import FORMAT_1

ATOL = {"cpu": 1e-3, "cuda": 0.1}  # in a logit: fp32 under the interpreter, and fp16 on a GPU
# The interpreter is slow, so it takes the pair of each kind that has the most features.
RICHEST = ("padded draft model", "MTP with experts", "assistant", "sliding DFlash", "gated DSpark", "normed EAGLE-3")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    pairs = {}
    return lambda kind: pairs.get(kind) or pairs.setdefault(kind, save_tiny_pair(tmp_path_factory.mktemp("pair"), kind))


@pytest.fixture
def opened(pair, settings, unchecked, monkeypatch):
    monkeypatch.setattr(Backend, "programs", 1)  # Idle programs would take much of the interpreter's time.
    return lambda kind: open_pair(pair(kind), "cuda", **settings)


def one_node(slot=0, token=0, hidden_slot=0, output_slot=0):
    batch = make_batch([SegmentSpec([], 1)], np.array([slot]), VOCAB_SIZE)
    batch.tokens[0] = token
    return dataclasses.replace(batch, hidden_slots=np.int32([hidden_slot]), output_slots=np.int32([output_slot]))


@pytest.mark.parametrize("kind", RICHEST)
def test_each_kind_matches_its_reference_over_steps_with_rejections(pair, opened, device, kind):
    check_against_reference(opened(kind), pair(kind), atol=ATOL[device])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, *VARIANTS])
def test_every_pair_passes_the_self_check_in_both_types_and_matches_its_reference(pair, kind, monkeypatch):
    monkeypatch.setattr("lookup.models.checkpoint._OVERFLOW_FLOAT16", ())
    for dtype, atol in (("float16", ATOL["cuda"]), ("bfloat16", 8 * ATOL["cuda"])):
        runner = open_pair(pair(kind), "cuda", device="cuda", dtype=dtype, kv_cache_gib=0.05)
        check_against_reference(runner, pair(kind), atol=atol)


@pytest.mark.parametrize(
    ("device", "kind"),
    [
        pytest.param("cpu", "MTP", marks=pytest.mark.triton),
        *(pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in KINDS),
    ],
    indirect=["device"],
)
def test_the_engine_needs_half_the_steps_with_an_oracle(tmp_path, settings, opened, monkeypatch, device, kind):
    step = StepCosts.from_formula(COST_CURVES["gpu"], 2048)
    a_pass = StepCosts.from_formula(lambda nodes: COST_CURVES["gpu"](nodes) / 50, 2048)
    monkeypatch.setattr("lookup.engine.builder.measure_costs", lambda *arguments: step)
    monkeypatch.setattr(
        "lookup.spec_decode.proposers.trained.measure_drafter", lambda *arguments: DrafterCosts(a_pass, a_pass, 0.0)
    )
    target, drafter = save_tiny_pair(tmp_path, kind, "tokens" if kind == "draft model" else "hidden")
    options = EngineOptions(runner="cuda", speculation="drafter", draft_model=drafter, **settings)
    text = oracle_text(5, 16)
    with Engine(target, options) as engine:
        reply = answer(engine, text[:4], "drafter", max_tokens=12)
    assert reply.ids == text[4:] and reply.summary.decode_steps <= 6


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_head_that_gives_nan_leaves_a_hybrid_targets_steps_alone(pair, opened, device):
    runner = opened("MTP")
    with torch.inference_mode():
        runner.drafter.step.fusion._fusion.hidden_norm.weight.fill_(torch.nan)
    trace = drive(runner)
    assert all(
        each.logits.isnan().all() and 0 <= min(each.tokens) <= max(each.tokens) < VOCAB_SIZE for each in trace.guesses
    )
    runner.drafter = None
    assert torch.equal(trace.target_logits, drive(runner).target_logits)


def test_a_head_shares_the_targets_matrices_and_counts_in_a_slot(opened):
    runner = opened("MTP")
    ours = runner.drafter.step.decoder
    assert ours.tables[0] is runner.step.decoder.tables[0] and ours._head.matrix is runner.step.decoder._head.matrix
    pools = runner.step.pools
    by_slot = [pools.hidden_states[None], *pools.kv.values()]
    assert len(by_slot) == 3 and runner.slot_bytes == sum(pool[:, 0].nbytes for pool in by_slot)
    assert runner.drafter.scratch_slots == range(runner.capacity, runner.capacity + runner.drafter.max_nodes)
    assert runner.drafter.scratch_slots.stop <= len(pools.hidden_states)

    drafter = runner.drafter
    store = weakref.ref(pools.hidden_states)
    del ours, pools, by_slot
    runner.close()
    gc.collect()
    assert store() is None and drafter.drafter.kind == "MTP"


def test_a_pass_that_would_reach_out_of_bounds_is_refused(opened):
    drafter = opened("assistant").drafter
    beyond = drafter.scratch_slots.stop
    cases = [
        (one_node(slot=10**6), "outside the KV pool"),
        (one_node(hidden_slot=beyond), "outside the drafter's pool"),
        (one_node(output_slot=-1), "outside the drafter's pool"),
        (one_node(token=VOCAB_SIZE), "vocabulary"),
        (dataclasses.replace(one_node(), hidden_slots=None), "hidden states"),
    ]
    for batch, message in cases:
        with pytest.raises(ValueError, match=message):
            drafter.run(batch)
    with pytest.raises(ValueError, match="assistant has no such pass"):
        drafter.run_block(one_node())
    assert drafter.run(one_node(output_slot=beyond - 1)).tokens.shape == (1, TOP)


def test_a_context_longer_than_a_pass_is_projected_in_parts(opened):
    runner = opened("DFlash")
    drafter = runner.drafter
    pools = runner.step.pools
    slots = np.arange(drafter.max_nodes + 2, dtype=np.int32)
    with torch.inference_mode():
        pools.hidden_states[:] = 1
    drafter.project_context(slots, slots % drafter.max_nodes)
    *_, kv = pools.kv.values()
    assert relative_error(kv[:, slots[-2:]], kv[:, :2]) < 0.004 and not kv[:, len(slots) :].any()
    with pytest.raises(ValueError, match="rows at once"):
        drafter.rank_block(slots, slots)


def test_the_end_of_a_context_may_change_under_one_key():
    tables = SlotTables(DrafterLimits(16, 2, 300, 1, MAX_REWRITTEN), torch.device("cpu"))
    known = np.arange(200)
    guessed = 1000 + np.arange(MAX_REWRITTEN)
    for context in (np.r_[known[:100], guessed], known[:103], np.r_[known[:90], guessed[:5]], known):
        update = tables.update(make_batch([SegmentSpec(context, 1)], known, VOCAB_SIZE))
        table = tables.cells[update.table_starts[0] :][: len(context)]
        table[len(context) - update.missing_counts[0] :] = torch.tensor(update.missing_slots)
        assert table.tolist() == context.tolist()
    assert update.missing_counts == [200 - 95 + MAX_REWRITTEN]


@pytest.mark.parametrize("formats", [("Q4_K", "Q4_K", "Q6_K"), ("Q6_K", "Q4_K", "Q4_K")])
def test_keys_and_values_are_projected_from_a_view_of_the_fused_matrix(device, formats):
    linears = [
        Linear(RandomTensors(FORMATS[format]).matrix("", (rows, 256), False), torch.randn(rows))
        for format, rows in zip(formats, (48, 16, 32), strict=True)
    ]
    project = Loader(torch.float16, torch.device(device)).projection(*linears)
    x = torch.randn(3, 256).to(device, torch.float16)
    for actual, expected in zip(project.without_first()(x), project(x)[1:], strict=True):
        assert torch.equal(actual, expected)


def test_a_head_with_no_attention_guesses_as_on_the_cpu(settings, opened, device):
    pair = Pair(converted("llama3"), FORMAT_1)
    ours, expected = (drive(each).guesses for each in (open_pair(pair, "cuda", **settings), open_pair(pair, "cpu")))
    for guess, other in zip(ours, expected, strict=True):
        torch.testing.assert_close(guess.logits, other.logits, atol=ATOL[device], rtol=1e-3)


def test_the_residuals_for_training_are_those_of_the_cpu(tiny, settings, opened, device):
    def recorded(**options):
        with InternalEngine(tiny(), EngineOptions(speculation="off", **options), recorded_layers=(1, 2)) as engine:
            request = Pending(engine, [5, 6, 7], params(max_tokens=3))
            request.choices()
            return engine.take_transcript(request.id).states.float()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookup.engine.builder.measure_costs", lambda *_: StepCosts(np.ones(2049), learns=False))
        ours = recorded(runner="cuda", **settings)
    assert ours.shape == (5, 2 * 72) and relative_error(ours, recorded(device="cpu")) < 0.05
