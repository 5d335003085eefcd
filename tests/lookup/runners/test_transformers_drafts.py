"""Drafts for models with recurrent state on the transformers runner."""

import functools
import logging
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import DynamicCache, MambaForCausalLM

from lookup.engine.replay_drafting import MAX_REPLAY
from lookup.runners.base import ForwardBatch, Segment
from lookup.spec_decode.costs import StepCosts
from tests.support import models
from tests.support.answers import REPETITIVE, Pending, answer, answers_together, params
from tests.support.batches import open_runner, random_tokens

ATTENTION = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
HYBRID = {**ATTENTION, "num_hidden_layers": 2, "mamba_d_state": 4, "initializer_range": 0.3}
HYBRIDS = {
    "jamba": ("jamba", {**HYBRID, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
    "falcon-h1": ("falcon_h1", {**HYBRID, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_chunk_size": 8}),
}
RECURRENT = ["mamba", *HYBRIDS]
# transformers 5.17 has no way to continue Mamba's recurrence over several tokens, so the check refuses these two.
NO_DRAFTS = () if hasattr(DynamicCache, "get_recurrent_states_to_keep") else ("mamba", "jamba")
PROMPTS = [REPETITIVE, random_tokens(150), [7]]
LENGTH = 40
OPTIONS = {"runner": "transformers", "threads": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def save(name):
        with mock.patch.dict(models.OTHER, HYBRIDS):
            return models.save_tiny_model(tmp_path_factory.mktemp(name), name)

    return save


@functools.cache
def _generated(folder, prompt):
    tokens = torch.tensor([prompt])
    output = models.reference_model(folder).generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=LENGTH, do_sample=False, eos_token_id=None
    )
    return output[0, len(prompt) :].tolist()


def generated(folder, prompt):
    return _generated(folder, tuple(prompt))


def pass_widths(runner):
    """A list that gains the number of tokens in each forward pass."""
    widths = []
    embedding = runner._model.module.get_input_embeddings()
    embedding.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[1]))
    return widths


def flawed_prediction(engine, tokens):
    """A text that stands for `tokens` with every seventh one wrong. A random model's bytes are no valid text."""
    flawed = [token // 2 if place % 7 == 6 else token for place, token in enumerate(tokens)]
    engine.tokenizer.encode_fragment = {"flawed": flawed}.__getitem__
    return "flawed"


@pytest.mark.parametrize("name", [*RECURRENT, "lfm2"])
def test_drafts_leave_generates_tokens_unchanged_and_halve_the_steps_of_a_known_answer(
    start_engine, folder, caplog, name
):
    caplog.set_level(logging.INFO, "lookup")
    engine = start_engine(folder(name), **OPTIONS)
    expected = [generated(folder(name), prompt) for prompt in PROMPTS]
    requests = [(prompt, params(mode)) for mode in ("auto", "classic", "off") for prompt in PROMPTS]
    answers = answers_together(engine, requests)
    assert [each.ids for each in answers] == 3 * expected
    again = answer(engine, PROMPTS[1], "auto")
    assert again.ids == expected[1] and not again.summary.cached_tokens
    if name in NO_DRAFTS:
        assert "Speculation and the prefix cache are off" in caplog.text and not again.summary.draft_tokens
        return
    assert "Speculation is available" in caplog.text
    assert any(each.summary.accepted_tokens < each.summary.draft_tokens for each in answers)
    assert 1 + again.summary.decode_steps <= LENGTH / 2


@pytest.mark.parametrize("name", [name for name in RECURRENT if name not in NO_DRAFTS])
def test_each_way_that_a_draft_can_end_gives_the_reference_logits_in_one_pass(folder, name):
    runner = open_runner(folder(name), **OPTIONS)
    text = random_tokens(40)
    reference = models.reference_logits(models.reference_model(folder(name)), text)
    widths = pass_widths(runner)
    context = 0
    replays = []
    # The first has a draft right after its prefill, as a preempted sequence may.
    for trunk, drafted, accepted in [(9, 3, 1), (1, 4, 2), (1, 2, 0), (1, 3, 3), (1, 2, 1), (1, 0, 0), (1, 0, 0)]:
        right = trunk + accepted
        tokens = np.array(text[context : context + trunk + drafted], np.int32)
        tokens[right:] //= 2
        nodes = np.arange(len(tokens), dtype=np.int32)
        segment = Segment(key=0, context=np.arange(context, dtype=np.int32), start=0, stop=len(tokens), trunk=trunk)
        batch = ForwardBatch(tokens, context + nodes, context + nodes, nodes - 1, (segment,), nodes[trunk - 1 :])
        replays.append(runner.replay_length(0, context))
        logits = runner.logits(batch)[: 1 + accepted]
        torch.testing.assert_close(logits, reference[context + trunk - 1 : context + right], atol=1e-3, rtol=1e-3)
        context += right
    assert replays == [0, 1, 4, 5, 0, 2, 0]
    assert widths == [9, 3, 6, 7, 9, 3, 3, 1]


@pytest.mark.parametrize("name", RECURRENT)
def test_preemption_choices_and_cancellation_change_no_answer(start_engine, folder, name):
    """Two later requests preempt a first one's extra choices, and one of the two is cancelled."""
    later = []
    reports = []

    def on_step(report):
        reports.append(report)
        if len(reports) == 5:
            later.extend(Pending(engine, PROMPTS[0], params("auto", max_tokens=length)) for length in (LENGTH, 200))
        if len(later) == 2 and not later[1].events.empty():
            engine.cancel(later[1].id)

    engine = start_engine(folder(name), on_step, max_num_seqs=3, **OPTIONS)
    admission = engine.scheduler.admission
    admission._preempt_sequence = preempt = mock.Mock(wraps=admission._preempt_sequence)
    expected = generated(folder(name), PROMPTS[0])
    prediction = flawed_prediction(engine, expected)
    choices = Pending(engine, PROMPTS[0], params("auto", n=3, prediction=prediction)).choices()
    assert [each.ids for each in choices] == 3 * [expected]
    assert later[0].choices()[0].ids == expected
    [cancelled] = later[1].choices()
    assert cancelled.finish_reason == "abort" and cancelled.ids[:LENGTH] == expected[: len(cancelled.ids)]
    assert preempt.called
    assert name in NO_DRAFTS or all(0 < each.summary.accepted_tokens < each.summary.draft_tokens for each in choices)

    sampled = [
        [each.ids for each in Pending(engine, [7], params(mode, n=2, temperature=1, seed=5, max_tokens=16)).choices()]
        for mode in ("off", "auto")
    ]
    assert sampled[0] == sampled[1] and sampled[0][0] != sampled[0][1]
    assert not engine.runner._states


def test_preemption_for_lack_of_memory_changes_no_answer(start_engine, folder):
    slot_bytes = open_runner(folder("falcon-h1"), **OPTIONS).slot_bytes
    reports = []
    engine = start_engine(folder("falcon-h1"), reports.append, kv_cache_gib=120 * slot_bytes / 2**30, **OPTIONS)
    expected = generated(folder("falcon-h1"), REPETITIVE)
    sampling = params("auto", n=3, prediction=flawed_prediction(engine, expected))
    choices = Pending(engine, REPETITIVE, sampling).choices()
    assert [each.ids for each in choices] == 3 * [expected]
    assert any(report.preemptions for report in reports) and all(each.summary.accepted_tokens for each in choices)


@pytest.mark.parametrize("node_cost", [0.1, 0.6])
def test_auto_costs_no_more_than_plain_decoding_with_its_replays_counted(start_engine, folder, node_cost):
    engine = start_engine(folder("falcon-h1"), use_history=False, **OPTIONS)
    engine.drafting.costs = costs = StepCosts.from_formula(lambda nodes: 1 + node_cost * (nodes - 1), 120)
    expected = generated(folder("falcon-h1"), PROMPTS[1])
    widths = pass_widths(engine.runner)
    for _ in range(3):  # The calibration learns how far to trust such a prediction.
        widths.clear()
        result = answer(engine, PROMPTS[1], "auto", prediction=flawed_prediction(engine, expected))
    assert result.ids == expected
    assert costs.curve[widths[1:]].sum() <= (LENGTH - 1) * costs.curve[1]


def test_rejections_in_a_row_do_not_make_the_passes_grow_without_end(start_engine, folder):
    engine = start_engine(folder("falcon-h1"), **OPTIONS)
    widths = pass_widths(engine.runner)
    every_token = list(range(models.VOCAB_SIZE))  # Whatever comes, there is a draft for it, and a wrong one.
    result = answer(engine, every_token, "classic", max_tokens=2 * MAX_REPLAY)
    assert result.summary.spec_steps > 1.5 * MAX_REPLAY
    assert MAX_REPLAY < max(widths[1:]) <= MAX_REPLAY + 1 + params("classic").speculation.num_pred_tokens


def ignores_its_state(forward, module, tokens, cache):
    return forward(module, input_ids=tokens, cache=None if tokens.shape[1] > 1 else cache)


def takes_one_token(forward, module, tokens, cache):
    if cache is not None and tokens.shape[1] > 1:
        raise ValueError("one token at a time")
    return forward(module, input_ids=tokens, cache=cache)


def keeps_its_state_itself(forward, module, tokens, cache):
    module.text = tokens if cache is None else torch.cat([module.text, tokens], dim=1)
    return forward(module, input_ids=module.text, cache=None)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (ignores_its_state, "its logits change when it continues with several tokens at once"),
        (takes_one_token, "it can't continue with several tokens at once: one token at a time."),
        (keeps_its_state_itself, "a copy of its cache doesn't restore its state"),
    ],
)
def test_a_model_that_fails_the_check_is_served_without_drafts_and_the_log_says_why(
    start_engine, folder, caplog, monkeypatch, fault, reason
):
    expected = generated(folder("mamba"), REPETITIVE)
    forward = MambaForCausalLM.forward

    def with_cache(module, input_ids, cache):
        return forward(module, input_ids, use_cache=True, **{argument: cache})

    argument = open_runner(folder("mamba"), **OPTIONS)._model._cache_argument

    @functools.wraps(forward)
    def faulty(module, input_ids, **arguments):
        return fault(with_cache, module, input_ids, arguments[argument])

    monkeypatch.setattr(MambaForCausalLM, "forward", faulty)
    caplog.clear()
    engine = start_engine(folder("mamba"), **OPTIONS)
    assert "Speculation and the prefix cache are off" in caplog.text and reason in caplog.text
    for mode in ("classic", "auto"):
        result = answer(engine, REPETITIVE, mode, max_tokens=8)
        assert result.ids == expected[:8]
        assert not (result.summary.draft_tokens or result.summary.cached_tokens)
