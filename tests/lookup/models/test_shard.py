"""The ranks' shares of a model add up to the model. All ranks are computed in this process, in plain torch."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from lookup.errors import LoadError
from lookup.models import spec
from lookup.models.checkpoint import Checkpoint
from lookup.models.matrix import Matrix, compact_order
from lookup.models.quantized import Quantization
from lookup.models.transforms.shard import check_size, shard, shard_drafter, whole_head, working_sizes
from lookup.models.transforms.shard_linears import share_of_inputs, take_columns
from lookup.runners.memory import adapter_bytes, shard_bytes
from tests.support import packing
from tests.support.drafters import describe_pair
from tests.support.models import FAMILY_MODELS, RECENT, save_tiny_model
from tests.support.plain_model import PlainModel
from tests.support.quantized import FORMATS, random_quantized
from tests.support.shapes import random_model, replacing, with_adapters

TOKENS = [5, 80, 17, 258, 5, 80, 3, 131, 99, 200, 41, 5]
WIDE = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 32, "intermediate_size": 768}


def branches(model):
    return model.find(spec.Branch)


class AllRanks(PlainModel):
    """Does what the ranks' runners do together: it sums the sharded branches, and gathers the logits."""

    def __init__(self, shards):
        super().__init__(shards[0])
        self._shards = shards
        self._branches = {each[0].part: each for each in zip(*map(branches, shards), strict=True)}

    def part(self, part, x, residual):
        each = self._branches[part]
        parts = [branch.part for branch in each]
        if not any(branch.is_sharded for branch in each):
            return super().part(part, x, residual)
        assert all(branch.is_sharded for branch in each)
        if isinstance(part, spec.Mamba2) and part.norm_width > len(part.norm.weight):
            return self._mamba_with_one_norm(parts, x)
        return sum(PlainModel.part(self, share, x, residual) for share in parts)

    def _mamba_with_one_norm(self, parts, x):
        gated = [self.mamba(before_its_norm(part), x) for part in parts]
        mean_square = sum(y.square().sum(-1, keepdim=True) for y in gated) / parts[0].norm_width
        factor = (mean_square + parts[0].norm.epsilon).rsqrt()
        return sum(self.linear(y * factor * p.norm.weight, p.output) for y, p in zip(gated, parts, strict=True))

    def raw_logits(self, tokens, **inputs):
        hidden = self.hidden(tokens, **inputs)
        return torch.cat([functional.linear(hidden, each.head.floats()) for each in self._shards], 1)


def before_its_norm(mamba):
    """With so large an epsilon, the norm only multiplies by 1."""
    width = len(mamba.norm.weight)
    norm = spec.Norm(torch.full((width,), 2.0**40), epsilon=2.0**80)
    return dataclasses.replace(mamba, norm=norm, norm_width=width, output=spec.Linear(Matrix.of(torch.eye(width))))


def shards_of(model, size):
    return [shard(model, rank, size) for rank in range(size)]


def assert_adds_up(model, size, tolerance=1e-4, **inputs):
    shards = shards_of(model, size)
    expected = functional.linear(PlainModel(model).hidden(TOKENS, **inputs), model.head.floats())
    actual = AllRanks(shards).raw_logits(TOKENS, **inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
    return shards


def in_activation_order(model):
    """Each quantized matrix of the layers gets a random order of columns, and so does each expert."""
    random = np.random.default_rng(0)
    counts = {linear.matrix: e.count for e in model.find(spec.MoE) for linear in (e.experts.up, e.experts.down)}

    def ordered(linear):
        matrix = linear.matrix
        if not isinstance(matrix.format, Quantization):
            return linear
        order = np.concatenate([random.permutation(matrix.columns) for _ in range(counts.get(matrix, 1))])
        return dataclasses.replace(linear, matrix=dataclasses.replace(matrix, order=compact_order(order)))

    return replacing(model, spec.Linear, ordered)


@pytest.mark.parametrize("name", [*FAMILY_MODELS, *RECENT])
def test_the_shares_of_every_family_add_up(name):
    model = random_model(name, tie_word_embeddings=True)
    for rank in assert_adds_up(model, 2):
        assert all(each.is_sharded != isinstance(each.part, spec.LayerEmbedding) for each in branches(rank))
    assert_adds_up(model, 4)


def test_kv_groups_are_divided_unevenly_and_then_repeated():
    model = random_model("llama", num_attention_heads=9, num_key_value_heads=3)

    def heads(size):
        attentions = [rank.find(spec.Attention)[0] for rank in assert_adds_up(model, size)]
        return [(each.heads, each.kv.heads) for each in attentions]

    assert working_sizes(model) == [1, 2, 3, 6, 9]
    assert heads(2) == [(3, 1), (6, 2)]
    assert heads(6) == [(1, 1), (2, 1)] * 3
    assert shard(model, 0, 1) is model


@pytest.mark.parametrize("size", [-1, 0, 4, 5, 12])
def test_a_size_that_cannot_divide_the_heads_is_refused_with_those_that_can(size):
    model = random_model("llama", num_attention_heads=9, num_key_value_heads=3)
    with pytest.raises(LoadError, match=rf"size {size} .* 9 attention heads and 3 KV heads.* are 1, 2, 3, 6 and 9\."):
        check_size(model, size)


def test_layers_that_share_keys_and_values_still_do():
    model = random_model("gemma4")
    rank = shard(model, 1, 2)
    assert len(rank.find(spec.KeyValues)) == len(model.find(spec.KeyValues)) < len(rank.find(spec.Attention))


@pytest.mark.parametrize(
    ("name", "settings", "size", "kind"),
    [
        ("qwen3.5", {}, 6, spec.GatedDeltaNet),  # four value heads
        ("nemotron-h", {}, 4, spec.Mamba2),  # Each of its two norms would span two of the ranks.
        ("llama", {"quantization": FORMATS["Q4_0"], "intermediate_size": 32}, 2, spec.MLP),  # one block
    ],
)
def test_a_part_that_cannot_be_cut_stays_whole(name, settings, size, kind):
    model = random_model(name, **settings)
    for rank in assert_adds_up(model, size):
        assert rank.find(kind) == model.find(kind)
        assert all(each.is_sharded != isinstance(each.part, kind) for each in branches(rank))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(("columns", "size"), [(1024, 2), (768, 2), (768, 5), (256, 8)])
def test_quantized_columns_are_cut_evenly_and_round_nothing(format, columns, size):
    matrix = Matrix.of(random_quantized(format, 3, columns))
    shares = [share_of_inputs(matrix, rank, size) for rank in range(size)]
    pieces = [take_columns(matrix, inputs) for inputs in shares]
    assert torch.equal(torch.cat([piece.floats() for piece in pieces], 1), matrix.floats())
    for piece in pieces:
        assert piece.format.bits == format.bits and piece.columns % math.lcm(32, piece.format.span) == 0
        assert piece.columns <= 1.125 * columns / size
        assert piece.format == format or columns < 1024


@pytest.mark.parametrize("name", ["llama", "mixtral", "lfm2"])
def test_only_attentions_output_leaves_its_format_in_activation_order(name):
    model = in_activation_order(random_model(name, FORMATS["AWQ"], **WIDE))
    for rank in assert_adds_up(model, 2, tolerance=3e-3):
        floats = {matrix for matrix in rank.find(Matrix) if not isinstance(matrix.format, Quantization)}
        assert floats == {attention.output.matrix for attention in rank.find(spec.Attention)}


@pytest.mark.parametrize("name", ["gptq-ordered", "awq", "fp8-block", "nvfp4"])
def test_the_readers_of_packed_files_give_a_ranks_rows(tmp_path, name):
    original = save_tiny_model(tmp_path / "original", "llama", settings=packing.WIDE | {"intermediate_size": 192})
    folder, _ = packing.pack_model(original, tmp_path, *packing.PACKINGS[name])
    assert_adds_up(Checkpoint("tiny", folder).describe(), 2, tolerance=3e-3)


def test_heads_that_a_file_has_reordered_within_a_span_stay_quantized():
    """As in the output of Qwen3.5's gated delta net in a GGUF file."""
    places = np.arange(512).reshape(4, 128)[[0, 2, 1, 3]].ravel()
    matrix = Matrix.of(random_quantized(FORMATS["Q4_K"], 3, 512)).with_columns(places)
    piece = take_columns(matrix, np.arange(256, 512)[None])
    assert matrix.order is not None and piece.order is None and piece.format.bits == 4
    assert torch.equal(piece.floats(), matrix.floats()[:, 256:])


@pytest.mark.parametrize("name", ["llama-biased", "qwen3.5-moe", "lfm2"])
def test_adapters_are_cut_too(name):
    model = with_adapters(random_model(name), ranks=[2, 4])
    for adapter in range(2):
        shards = assert_adds_up(model, 2, adapter=adapter)
    assert all(adapter_bytes(rank) < 0.85 * adapter_bytes(model) for rank in shards)


def test_an_adapter_follows_the_activation_order():
    model = with_adapters(in_activation_order(random_model("llama", FORMATS["GPTQ"], **WIDE)), ranks=[4, 4])
    assert_adds_up(model, 2, tolerance=3e-3, adapter=1)


def test_nothing_is_read_at_first_and_then_only_the_ranks_rows():
    model = random_model("llama")
    up = model.find(spec.MLP)[0].up
    asked = []

    def read(rows):
        asked.extend(rows)
        return up.matrix.read(rows)

    spy = dataclasses.replace(up.matrix, read=read)
    model = replacing(model, spec.Linear, lambda linear: spec.Linear(spy) if linear.matrix is up.matrix else linear)
    rank = shard(model, 1, 2)
    assert asked == []
    rank.find(spec.MLP)[0].up.matrix.floats()
    assert asked == list(range(50, 100))


@pytest.mark.parametrize("format", [None, "Q4_K"])
def test_each_of_two_ranks_holds_at_most_60_percent_of_smollm2_1_7b(format):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49152}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}
    model = random_model("llama", FORMATS.get(format), meta=True, tie_word_embeddings=True, **shape, **heads)
    assert sum(matrix.rows * matrix.columns for matrix in model.find(Matrix)) == pytest.approx(1.711e9, rel=1e-3)
    for rank in shards_of(model, 2):
        assert whole_head(rank) is rank.embedding
        assert 0.5 < shard_bytes(rank, torch.bfloat16) / shard_bytes(model, torch.bfloat16) <= 0.6


def test_a_head_runs_whole_on_rank_0_alone(saved_pair):
    _, model, drafter = describe_pair(saved_pair("EAGLE-3"))
    each = [shard_drafter(drafter, model, shard(model, rank, 2), rank, 2) for rank in range(2)]
    assert each == [drafter, None]


def test_an_assistant_is_cut_as_the_keys_and_values_that_it_reads(saved_pair):
    _, model, drafter = describe_pair(saved_pair("assistant"))
    queries = []
    for number, rank in enumerate(shards_of(model, 2)):
        own = shard_drafter(drafter, model, rank, number, 2).model
        assert set(own.find(spec.KeyValues)) <= set(rank.find(spec.KeyValues))
        assert own.head is drafter.model.head and all(branch.is_sharded for branch in branches(own))
        queries.append(own.find(spec.Attention)[0].query.matrix.floats())
    assert torch.equal(torch.cat(queries), drafter.model.find(spec.Attention)[0].query.matrix.floats())

    two_heads = dataclasses.replace(drafter.model.find(spec.Attention)[0], heads=2)
    layer = spec.Layer((spec.Block((spec.Branch(None, two_heads),)),))
    narrow = dataclasses.replace(drafter, model=dataclasses.replace(drafter.model, layers=(layer,)))
    with pytest.raises(LoadError, match=r"can't divide the drafter .* work with it are 1 and 2\."):
        shard_drafter(narrow, model, shard(model, 0, 4), 0, 4)
