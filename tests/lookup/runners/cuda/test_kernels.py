import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lookup.runners.cuda import selfcheck
from lookup.runners.cuda.attention import attend
from lookup.runners.cuda.layers import place_heads
from lookup.runners.cuda.tiling import Limits
from lookup.runners.trial import SegmentPlan, bushy_draft, make_batch
from tests.support.shapes import make_step

SLOTS = np.random.default_rng(0).permutation(800)
LIMITS = Limits(nodes=640, segments=4, context=300, programs=16)


def small_step(device, heads, kv_heads, head_dim, kind="mistral"):
    sizes = {"hidden_size": 8 * heads, "intermediate_size": 40, "vocab_size": 50, "head_dim": head_dim}
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, **sizes}
    return make_step(kind, torch.float16, device, LIMITS, **shape)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "kind", "parts"),
    [
        pytest.param(4, 1, 128, "llama", [(300, 1, 0)], id="one token, split"),
        pytest.param(1, 1, 96, "llama", [(130, 1, 64)], id="the largest tree, split"),
        pytest.param(7, 1, 64, "mistral", [(127, 3, 40), (0, 1, 0), (64, 1, 2)], id="ragged, in a window"),
        pytest.param(1, 1, 16, "llama", [(70, 480, 0), (9, 1, 0)], id="a prompt"),
        pytest.param(1, 1, 16, "mistral", [(0, 520, 0)], id="a prompt in a window"),
        pytest.param(20, 1, 256, "llama", [(40, 1, 0)], id="many wide heads"),
    ],
)
def test_the_kernels_match_plain_torch(device, heads, kv_heads, head_dim, kind, parts):
    parts = [SegmentPlan(SLOTS[::-1][:context], trunk, bushy_draft(draft)) for context, trunk, draft in parts]
    selfcheck.check_batch(small_step(device, heads, kv_heads, head_dim, kind), make_batch(parts, SLOTS, 50), window=37)


def test_slots_beyond_two_to_the_31_elements_are_addressed(device):
    step, slot = small_step(device, 1, 1, 128), 2**24 + 1
    pool = torch.empty(slot + 2, 1, 128, dtype=torch.float16, device=device)  # The host touches only two slots of it.
    kv = (pool[:-1], pool[1:])
    step.feed.write_batch(make_batch([SegmentPlan([], 1)], np.array([slot]), 50))
    step.feed.upload()
    step.write_tables(1)
    qkv = torch.randn(1, 3 * 128).to(pool)
    queries = place_heads(step.architecture, qkv, None, None, step.feed.device.slots, kv)
    assert torch.equal(pool[slot:].flatten(), qkv[0, 128:])
    assert torch.equal(attend(step.architecture, step.feed, queries, kv, None)[0], qkv[0, 256:])


@pytest.mark.triton
@given(
    st.sampled_from([(32, 8), (32, 32), (28, 4), (32, 1)]),
    st.lists(st.tuples(st.integers(0, 4000), st.sampled_from([1, 2, 17, 33, 65])), min_size=1, max_size=31),
)
def test_every_batch_fits_the_launch_of_its_bucket(heads, segments):
    shape = {"hidden_size": 128 * heads[0], "num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    step = make_step("llama", torch.float16, "meta", **shape)
    batch = make_batch([SegmentPlan(np.zeros(context), size) for context, size in segments], np.arange(2048), 50)
    tiling = step.feed.tilings[step.feed.limits.bucket(len(batch.tokens))]
    work = list(zip(tiling.splits(batch.segments), (size for _, size in segments), strict=True))
    assert sum(splits * -(-size // tiling.nodes) for splits, size in work) <= tiling.items
    assert sum(splits * size for splits, size in work if splits > 1) <= tiling.split_items * tiling.nodes
