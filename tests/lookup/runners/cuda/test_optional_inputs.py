"""Images, RoPE axes, adapters and pooled nodes, in batches that go straight to the runner."""

import dataclasses

import numpy as np
import pytest
import torch

from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.models import spec
from lookup.models.checkpoint import Checkpoint
from lookup.models.matrix import Matrix
from lookup.progress import silent
from lookup.runners.sampling import SamplingMetadata
from lookup.runners.select import load_runner
from lookup.runners.validation import cuda_self_check
from lookup.runners.validation.batches import SegmentSpec, bushy_draft, lineage, make_batch
from lookup.runners.validation.cuda_self_check import check_graphs, with_optional_inputs
from tests.support.models import VOCAB_SIZE, reference_model
from tests.support.plain_model import PlainModel
from tests.support.shapes import replacing, with_adapters, with_images

NEAR = {"cpu": 1e-3, "cuda": 0.1}  # in a logit: fp32 under the interpreter, and fp16 on a GPU
SLOTS = np.arange(100)


@pytest.fixture
def changed(tiny, settings, unchecked, monkeypatch):
    """Opens a runner on a tiny model whose description has gone through `change`."""
    describe = Checkpoint.describe

    def open_changed(name, change, runner="cuda", **more):
        monkeypatch.setattr(Checkpoint, "describe", lambda checkpoint: change(describe(checkpoint)))
        options = EngineOptions(runner=runner, **{**settings, **more})
        return load_runner(runner, *open_model(str(tiny(name)), options, silent), silent, images=True)

    return open_changed


def merged(model, adapter):
    def merge(linear):
        terms = sum(term.up @ term.down for term in linear.low_ranks if term.adapter == adapter)
        return spec.Linear(Matrix.of(linear.matrix.floats() + terms), linear.bias)

    return replacing(model, spec.Linear, merge)


@pytest.mark.parametrize(("name", "quantization"), [("qwen3.5", None), ("llama3", "q4_0")])
def test_adapters_and_the_base_share_a_batch_with_drafts_and_its_graph_serves_another_mix(
    changed, device, name, quantization
):
    models = []

    def adapted(model):
        models.append(with_adapters(model, [3, 20]))
        return models[-1]

    runner = changed(name, adapted, quantization=quantization)
    assert any(product.matrix.quantization for product in runner.step.decoder.products) == bool(quantization)
    plain = {adapter: PlainModel(merged(models[-1], adapter)) for adapter in (-1, 0, 1)}
    parts = [SegmentSpec([], 2, bushy_draft(3)), SegmentSpec([], 1), SegmentSpec([], 3), SegmentSpec([], 2, [-1])]
    for seed in range(2):
        batch = with_optional_inputs(make_batch(parts, SLOTS, VOCAB_SIZE), models[-1], seed)
        batch = dataclasses.replace(batch, rope_positions=None, images=None)
        logits = runner.logits(batch).cpu()
        assert {segment.adapter for segment in batch.segments} == set(plain)
        for segment in batch.segments:
            path = lineage(batch, segment, segment.stop - 1)
            assert (logits[path] - plain[segment.adapter].logits(batch.tokens[path])).abs().max() < NEAR[device]


def test_images_and_the_text_after_them_give_the_cpu_runners_logits(changed, device):
    """Gemma 4 adds windows, per-layer embeddings and layer scales to what `with_images` has."""

    def with_three_levels(model):
        return with_images(model, levels=3)

    ours = changed("gemma4", with_three_levels)
    theirs = changed("gemma4", with_three_levels, "cpu", device="cpu", dtype="float32")
    steps = [  # The second has no image, and replays the graph of the first.
        [SegmentSpec([], 1), SegmentSpec([], 12, bushy_draft(2))],
        [SegmentSpec(SLOTS[1:13], 1, bushy_draft(9))],
    ]
    for step, parts in enumerate(steps):
        batch = with_optional_inputs(make_batch(parts, SLOTS[20 * step :], VOCAB_SIZE), ours.step.model)
        assert (batch.images is None) == (step == 1)
        with torch.inference_mode():
            assert (ours.logits(batch).cpu() - theirs.logits(batch)).abs().max() < NEAR[device]
        ours.release(0)
        theirs.release(0)


def test_the_graphs_pass_the_self_check_with_images_and_adapters(changed, monkeypatch):
    runner = changed("llama", lambda model: with_images(with_adapters(model, [3])))
    batch = cuda_self_check.prompts(runner.step, 8)
    assert batch.images is not None and batch.segments[0].adapter == 0 and batch.rope_positions.ndim == 2
    monkeypatch.setattr(cuda_self_check, "_batches", lambda step, in_place: [batch])
    monkeypatch.setattr(runner.backend, "graphs_checked", 0)
    with torch.inference_mode():
        check_graphs(runner.step, runner.graphs, runner.backend)


def test_pooled_nodes_give_transformers_last_hidden_states_without_the_logits_scale(tiny, changed, device):
    runner = changed("qwen3", lambda model: dataclasses.replace(model, logit_scale=0.25))
    batch = make_batch([SegmentSpec([], 2), SegmentSpec([], 5)], SLOTS, VOCAB_SIZE)
    batch = dataclasses.replace(batch, outputs=batch.outputs[:0], pooled=np.array([2, 3, 6], np.int32))
    hidden = runner.run(batch, SamplingMetadata.of(0)).hidden
    with torch.inference_mode():
        expected = reference_model(tiny("qwen3")).model(torch.tensor(batch.tokens[None, 2:]).long()).last_hidden_state
    assert hidden.dtype == np.float32
    assert np.abs(hidden - expected[0, [0, 1, 4]].numpy()).max() < NEAR[device]


def test_an_adapter_features_or_a_pooled_node_that_is_not_there_is_refused(runner):
    batch = make_batch([SegmentSpec([], 5)], SLOTS, VOCAB_SIZE)
    cases = {
        "no adapter number 0": {"segments": (batch.segments[0]._replace(adapter=0),)},
        "features have the shape": {"images": with_optional_inputs(batch, with_images(runner.step.model)).images},
        "pooled node": {"pooled": np.array([5], np.int32)},
    }
    for message, fields in cases.items():
        with pytest.raises(ValueError, match=message):
            runner.logits(dataclasses.replace(batch, **fields))


def test_the_pool_leaves_room_for_a_tower_only_if_images_are_taken(changed, device, monkeypatch):
    monkeypatch.setattr("lookup.runners.memory.free_memory", lambda device: 2**29 + 2**22)
    monkeypatch.setattr("lookup.runners.cuda.runner.tower_bytes", lambda checkpoint, dtype: 2**18)
    for backend in ("Backend", "Gpu"):
        monkeypatch.setattr(f"lookup.runners.cuda.backend.{backend}.working_memory", lambda self, work: 0)
        monkeypatch.setattr(f"lookup.runners.cuda.backend.{backend}.tower_work_bytes", 2**20)
    blind, seeing = (
        changed("llama", change, kv_cache_gib=None, max_num_seqs=64) for change in (lambda model: model, with_images)
    )
    room = 2**20 + 2**18
    share = {"cpu": 0.5, "cuda": 0.95}[device]  # of the free memory, that a pool takes
    assert (blind.pool_size.bytes - seeing.pool_size.bytes) / room == pytest.approx(share, abs=0.01)
