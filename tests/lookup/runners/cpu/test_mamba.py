"""Mamba-2 layers in shapes that fill no vector, against the plain model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lookup.models import spec
from lookup.models.matrix import Matrix
from lookup.models.transforms.shard import shard
from lookup.progress import silent
from lookup.runners.base import KVCacheSpec, PoolSize, RunnerOptions
from lookup.runners.cpu.forward import Forward
from lookup.runners.cpu.recurrent_layers import state_bytes
from lookup.runners.parallel.group import RankGroup
from tests.lookup.runners.cpu.test_adapters import WithAdapters
from tests.lookup.runners.cpu.test_runner import CLOSE, check_a_tree_against_its_paths
from tests.support.batches import Driver, random_tokens
from tests.support.plain_model import PlainModel
from tests.support.shapes import with_adapters

HIDDEN = 32
SHAPES = {
    "narrow heads": {"heads": 6, "head_dim": 5, "groups": 3, "state_dim": 7, "norm_width": 10},
    "heads of several slices": {"heads": 4, "head_dim": 40, "groups": 1, "state_dim": 18, "norm_width": 160},
    "one norm over two groups": {"heads": 4, "head_dim": 16, "groups": 2, "state_dim": 16, "norm_width": 64},
}


def mamba_model(heads, head_dim, groups, state_dim, norm_width):
    generator = torch.Generator().manual_seed(0)
    width = heads * head_dim
    channels = width + 2 * groups * state_dim

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def linear(rows, columns=HIDDEN):
        return spec.Linear(Matrix.of(normal(rows, columns) / columns**0.5), 0.3 * normal(rows))

    def norm(size):
        return spec.Norm(1 + 0.2 * normal(size), 1e-5)

    def layer():
        part = spec.Mamba2(
            heads=heads,
            head_dim=head_dim,
            groups=groups,
            state_dim=state_dim,
            input=linear(channels),
            gate=linear(width),
            step=linear(heads),
            convolution=spec.Convolution(0.5 * normal(channels, 4), 0.3 * normal(channels)),
            step_bias=normal(heads),
            step_limits=(0.2, 1.5),
            decay_scale=-torch.logspace(-2, 2, heads),  # from a long memory to none
            skip=normal(heads),
            norm=norm(width),
            norm_width=norm_width,
            output=linear(HIDDEN, width),
        )
        return spec.Layer((spec.Block((spec.Branch(norm(HIDDEN), part),)),))

    embedding = Matrix.of(normal(260, HIDDEN))
    return spec.Model(embedding=embedding, layers=(layer(), layer()), norm=norm(HIDDEN), head=linear(260).matrix)


class ForwardRunner:
    """As much of a runner as a `Driver` needs, for a model that has no checkpoint."""

    def __init__(self, model, threads=2, ranks=None):
        cache = KVCacheSpec(slot_bytes=0, state_bytes=state_bytes(model))
        self.pool_size = PoolSize(cache, slots=2048, states=8)
        options = RunnerOptions(torch.device("cpu"), None, threads, 256, 8, None, ranks=ranks)
        self._forward = Forward(model, self.pool_size, options, torch.float32, silent)
        self._vocab_size = model.vocab_size

    def logits(self, batch):
        return torch.from_numpy(self._forward.run(batch)[:, : self._vocab_size])


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_the_plain_model_and_no_bit_depends_on_chunks_threads_or_drafts(shape):
    model = mamba_model(**SHAPES[shape])
    tokens = random_tokens(40)
    runner = ForwardRunner(model, threads=1)
    whole, _ = Driver(runner).feed(tokens, len(tokens))
    torch.testing.assert_close(whole, PlainModel(model).logits(tokens), **CLOSE)
    threaded = ForwardRunner(model, threads=3)
    for chunk in (1, 3, 17):
        assert torch.equal(Driver(threaded).feed(tokens, chunk)[0], whole), chunk
    for context_length in (0, 2, 40):
        check_a_tree_against_its_paths(threaded, context_length)


def test_sequences_that_resume_from_a_snapshot_leave_it_as_it_was():
    driver = Driver(ForwardRunner(mamba_model(**SHAPES["narrow heads"])))
    prompt = random_tokens(9)
    _, snapshot = driver.feed(prompt, 9)
    (first, _), (second, _) = driver.step((snapshot, [5, 6]), (snapshot, [7, 8, 9], [-1, 0, 0]))
    [(again, _)] = driver.step((snapshot, [5, 6]))
    assert torch.equal(first, again)
    assert torch.equal(first, driver.feed([*prompt, 5, 6], 1)[0][-2:])
    assert torch.equal(second[[0, 2]], driver.feed([*prompt, 7, 9], 1)[0][-2:])


def test_an_adapter_changes_only_its_own_segments():
    model = with_adapters(mamba_model(**SHAPES["narrow heads"]), ranks=(3, 8))
    runner = ForwardRunner(model)
    tokens = random_tokens(12)
    together = Driver(WithAdapters(runner, 1, 0)).step(([], tokens), ([], tokens))
    for adapter, (logits, _) in zip((1, 0), together, strict=True):
        torch.testing.assert_close(logits, PlainModel(model).logits(tokens, adapter=adapter), **CLOSE)
        assert torch.equal(logits, Driver(WithAdapters(runner, adapter)).feed(tokens, 1)[0])


@pytest.mark.parametrize(
    ("shape", "norm_width"),
    [("heads of several slices", 160), ("one norm over two groups", 64), ("one norm over two groups", 32)],
)
def test_two_ranks_give_the_whole_models_logits_whether_or_not_the_norm_spans_them(tmp_path, shape, norm_width):
    model = mamba_model(**SHAPES[shape] | {"norm_width": norm_width})
    tokens = random_tokens(20)

    def run(rank):
        own = shard(model, rank, 2)
        assert [part.heads for part in own.find(spec.Mamba2)] == [2, 2]
        ranks = RankGroup(rank, 2, tmp_path)
        try:
            runner = ForwardRunner(own, threads=1, ranks=ranks)
            check_a_tree_against_its_paths(runner, 5)
            return Driver(runner).feed(tokens, 7)[0]
        finally:
            ranks.close()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, PlainModel(model).logits(tokens), **CLOSE)
