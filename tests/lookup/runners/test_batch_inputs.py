"""A batch's optional inputs and outputs: images, RoPE positions of their own, and pooled nodes."""

import dataclasses

import numpy as np
import pytest
import torch

from lookup import EngineOptions
from lookup.engine.builder import open_model
from lookup.models import spec
from lookup.progress import silent
from lookup.runners.base import ImageNodes
from lookup.runners.cpu.attention import SPAN
from lookup.runners.cpu.runner import CpuRunner
from lookup.runners.sampling import SamplingMetadata
from lookup.runners.select import load_runner
from tests.support.batches import Driver, random_tokens
from tests.support.models import reference_model
from tests.support.plain_model import PlainModel

CLOSE = {"atol": 3e-4, "rtol": 1e-4}


def opened(folder, **changes):
    checkpoint, options = open_model(str(folder), EngineOptions(device="cpu", max_num_seqs=4), silent)
    return checkpoint, dataclasses.replace(options, **changes)


def random_images(spans, levels):
    nodes = np.concatenate([np.arange(first, stop, dtype=np.int32) for first, stop in spans])
    last_nodes = np.concatenate([np.full(stop - first, stop - 1, np.int32) for first, stop in spans])
    features = torch.randn(levels, len(nodes), 72, generator=torch.Generator().manual_seed(0))
    return ImageNodes(nodes, features, last_nodes)


def rope_positions(count):
    return np.arange(count, dtype=np.int32) // 2 + np.random.default_rng(0).integers(5, size=(3, count), dtype=np.int32)


class WithInputs:
    """Stands in for a runner. It adds one sequence's inputs, given by position, to the last segment of each batch."""

    def __init__(self, runner, images=None, positions=None, pooled=None):
        self.pool_size, self.hidden = runner.pool_size, []
        self._runner, self._images, self._positions, self._pooled = runner, images, positions, pooled

    def logits(self, batch):
        *others, segment = batch.segments
        own = batch.positions[segment.start :]
        shift = segment.start - len(segment.context)
        batch = dataclasses.replace(batch, segments=(*others, segment._replace(key=-2)))
        if self._images and (here := np.isin(self._images.nodes, own[: segment.trunk])).any():
            nodes, features, last_nodes = self._images
            images = ImageNodes(nodes[here] + shift, features[:, here], last_nodes[here] + shift)
            batch = dataclasses.replace(batch, images=images)
        if self._positions is not None:
            positions = np.hstack([np.tile(batch.positions[: segment.start], (3, 1)), self._positions[:, own]])
            batch = dataclasses.replace(batch, rope_positions=positions)
        if self._pooled is None:
            return self._runner.logits(batch)
        batch = dataclasses.replace(batch, pooled=np.intersect1d(self._pooled, own) + shift, outputs=batch.outputs[:0])
        if (hidden := self._runner.run(batch, SamplingMetadata.of(0)).hidden) is not None:
            self.hidden.append(torch.from_numpy(hidden))
        return torch.zeros(len(batch.tokens), 1)


def in_chunks(runner, tokens, cuts, beside=()):
    driver, context, rows = Driver(runner), [], []
    for first, stop in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        logits, slots = driver.step(*beside, (context, tokens[first:stop]), in_place=True)[-1]
        rows.append(logits)
        context = context + slots
    return torch.cat(rows)


def with_attention(model, change):
    def block(each):
        [branch] = each.branches
        part = change(branch.part) if isinstance(branch.part, spec.Attention) else branch.part
        return dataclasses.replace(each, branches=(dataclasses.replace(branch, part=part),))

    layers = tuple(dataclasses.replace(layer, blocks=tuple(map(block, layer.blocks))) for layer in model.layers)
    return dataclasses.replace(model, layers=layers)


@pytest.mark.parametrize("whole", [(), ("sliding",), ("sliding", "full")])
def test_image_features_and_positions_give_the_plain_logits_and_the_same_bits_in_any_batch(tiny, whole):
    def change(a):
        rope = dataclasses.replace(a.rope, axes=tuple(i % 3 for i in range(len(a.rope.frequencies))))
        return dataclasses.replace(a, rope=rope, sees_whole_images=("sliding" if a.window else "full") in whole)

    checkpoint, options = opened(tiny("qwen3"))
    model = dataclasses.replace(with_attention(checkpoint.describe(), change), image_levels=3)
    tokens = random_tokens(SPAN + 30)
    images = random_images([(2, 7), (7, 40), (SPAN - 11, SPAN + 20)], levels=3)  # longer than the window and a tile
    positions = rope_positions(len(tokens))
    runner = WithInputs(CpuRunner(checkpoint, model, options, silent), images, positions)
    logits = in_chunks(runner, tokens, [])
    torch.testing.assert_close(
        logits, PlainModel(model).logits(tokens, images=images, rope_positions=positions), **CLOSE
    )
    cuts = [7, 41, SPAN - 11, SPAN + 20] if whole else [5, 20, SPAN, SPAN + 1]
    assert torch.equal(in_chunks(runner, tokens, cuts, beside=[([], [5, 6, 7])]), logits)

    tree = [*range(-1, 39), 39, 39, 41]  # a draft straight after an image
    [(drafted, _)] = Driver(runner).step(([], [*tokens[:40], 9, *tokens[40:42]], tree, 40))
    assert torch.equal(drafted[[*range(40), 41, 42]], logits[:42])


@pytest.mark.parametrize("name", ["gemma3", "ministral3", "qwen3-vl", "qwen3.5"])
def test_the_transformers_runner_takes_features_in_place_of_embeddings(tiny, name):
    checkpoint, options = opened(tiny(name))
    runner = load_runner("transformers", checkpoint, options, silent, images=True)
    assert (runner.image_levels, runner.sees_whole_images) == (1, name == "gemma3")
    tokens = random_tokens(40)
    images = random_images([(2, 6), (20, 33)], levels=1)
    reference = reference_model(tiny(name))
    marks = torch.from_numpy(np.isin(range(40), images.nodes))[None].long()
    inputs = {"token_type_ids": marks} if name == "gemma3" else {}
    positions = rope_positions(40) if "qwen" in name else None
    if positions is not None:
        inputs["position_ids"] = torch.from_numpy(positions)[:, None].long()
    with torch.inference_mode():
        embeddings = reference.get_input_embeddings()(torch.tensor([tokens]))
        embeddings[0, images.nodes] = images.features[0]
        expected = reference(inputs_embeds=embeddings, attention_mask=torch.ones_like(marks), **inputs).logits[0]
    logits = in_chunks(WithInputs(runner, images, positions), tokens, [1, 7, 18, 36], beside=[([], [5, 6, 7])])
    torch.testing.assert_close(logits, expected, **CLOSE)


@pytest.mark.parametrize("runner", ["cpu", "transformers"])
def test_a_runner_takes_no_images_unless_it_is_asked_to(tiny, runner):
    loaded = load_runner(runner, *opened(tiny("gemma3")), silent)
    assert (loaded.image_levels, loaded.sees_whole_images) == (0, False)


@pytest.mark.parametrize("name", ["qwen3", "lfm2"])
@pytest.mark.parametrize("runner", ["cpu", "transformers"])
def test_pooled_nodes_give_the_last_hidden_states_with_nothing_sampled(tiny, name, runner):
    tokens = random_tokens(30)
    pooled = np.array([0, 3, 4, 29], np.int32)
    loaded = load_runner(runner, *opened(tiny(name), pools=True), silent)
    projected = []
    if runner == "transformers":
        loaded._model.module.lm_head.register_forward_hook(lambda _, x, logits: projected.append(logits.numel()))
    pooling = WithInputs(loaded, pooled=pooled)
    in_chunks(pooling, tokens, [4, 10, 17], beside=[([], [5, 6, 7])])
    with torch.inference_mode():
        expected = reference_model(tiny(name)).model(torch.tensor([tokens])).last_hidden_state[0, pooled]
    torch.testing.assert_close(torch.cat(pooling.hidden), expected, **CLOSE)
    assert not any(projected)
