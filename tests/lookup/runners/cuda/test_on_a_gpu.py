"""What is too large for the interpreter."""

import numpy as np
import pytest
import torch

from lookup import Engine, EngineOptions
from lookup.runners.validation.batches import SegmentSpec, make_batch, relative_error
from tests.support.answers import MODES, answers_together, params
from tests.support.batches import open_runner
from tests.support.models import SMOL, VOCAB_SIZE, reference_logits, reference_model

pytestmark = pytest.mark.gpu

OPTIONS = {"device": "cuda", "dtype": "float16", "kv_cache_gib": 0.5}


def test_every_buckets_graph_matches_transformers(tiny):
    runner = open_runner(tiny(), "cuda", **OPTIONS)
    reference = reference_model(tiny())
    for bucket in runner.step.input_buffers.limits.buckets:
        parts = [SegmentSpec([], min(300, bucket - start)) for start in range(0, bucket, 300)]
        batch = make_batch(parts, np.arange(bucket), VOCAB_SIZE, seed=bucket)
        expected = [reference_logits(reference, batch.tokens[each.start : each.stop]) for each in batch.segments]
        assert relative_error(runner.logits(batch).cpu(), torch.cat(expected)) < 0.04, bucket


def test_a_real_model_leaves_the_greedy_path_only_at_near_ties_with_speculation_on_or_off():
    text = "The ferry leaves the north pier at seven, calls at both islands, and is back before the tide turns."
    with Engine(SMOL, EngineOptions(runner="cuda", **OPTIONS)) as engine:
        prompt = engine.render([{"role": "user", "content": f"Repeat this sentence three times: {text}"}])
        replies = answers_together(engine, [(prompt, params(mode, max_tokens=80)) for mode in MODES])
    reference = reference_model(SMOL)
    for mode, reply in zip(MODES, replies, strict=True):
        logits = reference_logits(reference, prompt + reply.ids)[len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(80), reply.ids]).max() < 0.2, mode
        assert (reply.summary.accepted_tokens > 0) == (mode != "off")
