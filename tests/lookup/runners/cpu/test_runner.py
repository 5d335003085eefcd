import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from lookup import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.runners.cpu.attention import SPAN
from lookup.runners.cpu.pool import PAGE
from tests.support.batches import Driver, open_runner, path_to, random_tokens
from tests.support.models import (
    FAMILY_MODELS,
    HYBRID,
    MODERN,
    RECENT,
    WINDOW,
    reference_logits,
    reference_model,
    save_tiny_model,
)
from tests.support.operations import rounded_to_bytes
from tests.support.plain_model import PlainModel

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
TREE = [-1, 0, 1, 1, 2, 3, 1, 6, 5, 8, 9, 10, 11, 12, 13, 14, 15, 16, 4]  # one branch outruns the sliding window


@pytest.mark.parametrize("name", [*FAMILY_MODELS, *RECENT])
def test_logits_match_transformers_past_the_sliding_window(tiny, name):
    tokens = random_tokens(70)
    logits, _ = Driver(open_runner(tiny(name), "cpu")).feed(tokens, chunk=23)
    torch.testing.assert_close(logits, reference_logits(reference_model(tiny(name)), tokens), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_keep_their_published_type_and_lose_nothing(tiny, dtype):
    folder = tiny("llama3", dtype)
    tokens = random_tokens(30)
    runner = open_runner(folder, "cpu")
    assert runner.dtype == dtype
    for chunk in (1, 30):
        logits, _ = Driver(runner).feed(tokens, chunk)
        torch.testing.assert_close(logits, reference_logits(reference_model(folder), tokens), **CLOSE)


def test_longrope_beyond_its_original_context_matches_transformers(tiny):
    folder = tiny("phi3-longrope")
    tokens = random_tokens(150)
    expected = reference_logits(reference_model(folder), tokens)
    for runner in ("cpu", "transformers"):
        logits, _ = Driver(open_runner(folder, runner, max_model_len=200)).feed(tokens, chunk=40)
        torch.testing.assert_close(logits, expected, **CLOSE)


def test_a_sharded_checkpoint_loads(tiny, tmp_path):
    save_tiny_model(tmp_path, "llama", max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    sharded, whole = (Driver(open_runner(folder, "cpu")).feed([5, 6, 7], 3)[0] for folder in (tmp_path, tiny()))
    assert torch.equal(sharded, whole)


@pytest.mark.parametrize("name", ["llama3", "llama2", "mistral", "qwen3", *MODERN, *HYBRID, "nemotron-h-moe"])
def test_logits_are_bit_identical_however_a_prompt_is_chunked(tiny, name):
    driver = Driver(open_runner(tiny(name), "cpu"))
    tokens = random_tokens(SPAN + 31)
    whole, _ = driver.feed(tokens, len(tokens))
    for chunk in (1, 2, 3, 4, 5, 6, 7, 13, 50):
        assert torch.equal(driver.feed(tokens, chunk)[0], whole), chunk


def check_a_tree_against_its_paths(runner, context_length):
    """Each node in a batch, and then the token after an accepted path, whose other branches were rejected."""
    driver = Driver(runner)
    context = random_tokens(context_length)
    nodes = random_tokens(len(TREE), seed=1)
    slots = driver.feed(context, 64)[1] if context else []
    other = [], random_tokens(11, seed=2), TREE[:11]
    _, (logits, drafted), _ = driver.step(other, (slots, nodes, TREE), (slots[:2], [9]))
    [(after, _)] = driver.step((slots + path_to(10, drafted, TREE), [7, 8, 9], [-1, 0, 0]))
    assert torch.equal(after[2], driver.feed([*context, *path_to(10, nodes, TREE), 7, 9], 64)[0][-1])
    for leaf in set(range(len(TREE))) - set(TREE):
        alone, _ = driver.feed(context + path_to(leaf, nodes, TREE), 64)
        assert torch.equal(logits[path_to(leaf, range(len(TREE)), TREE)], alone[context_length:]), leaf


@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen2", *MODERN, *HYBRID, *RECENT])
def test_each_node_of_a_tree_in_a_batch_is_bit_identical_to_its_path_alone(tiny, name):
    runner = open_runner(tiny(name), "cpu")
    for context_length in (0, 3, 40, SPAN - 5):
        check_a_tree_against_its_paths(runner, context_length)


@pytest.mark.parametrize(
    ("name", "quantization"), [("llama", "q8_0"), ("granite-moe", "q4_0"), ("gemma4", "q4_0"), ("qwen3.5", "q8_0")]
)
def test_quantized_logits_match_the_reference_model_and_do_not_depend_on_the_batch(tmp_path, name, quantization):
    save_tiny_model(tmp_path, name, settings={"hidden_size": 96, "intermediate_size": 128})
    runner = open_runner(tmp_path, "cpu", quantization=quantization)
    tokens = random_tokens(12)
    model = Checkpoint(name, tmp_path, quantization).describe()
    expected = PlainModel(model, rounded_to_bytes, lambda x: x.half().float()).logits(tokens)
    # An activation that lies between two levels may round either way, and that changes every later token.
    errors = (Driver(runner).feed(tokens, 5)[0] - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.min() < 1e-5 and errors.max() < 0.05
    check_a_tree_against_its_paths(runner, 40)


def test_a_model_needs_no_attention(tmp_path):
    save_tiny_model(tmp_path, "nemotron-h", settings={"hybrid_override_pattern": "M-M"})
    runner = open_runner(tmp_path, "cpu")
    assert runner.slot_bytes == 0
    tokens = random_tokens(20)
    expected = PlainModel(Checkpoint("mamba", tmp_path).describe()).logits(tokens)
    torch.testing.assert_close(Driver(runner).feed(tokens, 7)[0], expected, **CLOSE)
    check_a_tree_against_its_paths(runner, 3)


def test_16_bit_keys_and_values_take_half_the_room_and_are_the_default_only_with_quantized_weights(tiny):
    choices = {}, {"kv_cache_dtype": "bfloat16"}, {"quantization": "q8_0"}
    default, asked, quantized = (open_runner(tiny(), "cpu", **choice).slot_bytes for choice in choices)
    assert default == 2 * asked == 2 * quantized


def test_a_nan_in_a_slot_before_the_window_changes_nothing(tiny):
    driver = Driver(open_runner(tiny("mistral"), "cpu"))
    _, context = driver.feed(random_tokens(WINDOW + 4), 64)
    [(expected, _)] = driver.step((context, [7]))
    [store] = driver.runner.forward.layers.attention._stores
    slot = driver._window_slot_of[context[4]] if store.sliding else context[4]
    for rows in store.pool.rows_of.values():
        rows[store.pool.row_of_slot[slot] + PAGE] = float("nan")  # the value, since there is one KV head
    assert torch.equal(driver.step((context, [7]))[0][0], expected)


def test_a_thread_may_generate_after_the_main_thread_has_ended(tiny):
    program = f"""
import threading
from tests.support.batches import Driver, open_runner
driver = Driver(open_runner({str(tiny())!r}, "cpu", threads=2))
threading.Thread(target=lambda: (threading.main_thread().join(), print(len(driver.feed([5, 6], 1)[0])))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"


def test_logits_do_not_depend_on_the_thread_count(tiny):
    tokens = random_tokens(60)
    one, *others = (Driver(open_runner(tiny(), "cpu", threads=n)).feed(tokens, 7)[0] for n in (1, 2, 5))
    assert all(torch.equal(one, other) for other in others)


def test_a_feature_that_it_lacks_selects_transformers_with_a_log_line(tiny, caplog):
    assert open_runner(tiny("llama"), "auto").name == "cpu"
    assert open_runner(tiny("llama-gelu"), "auto").name == "transformers"
    assert "gelu activation" in caplog.text
    with pytest.raises(LoadError, match=r"does not implement the gpt2 architecture.*--runner transformers"):
        open_runner(tiny("gpt2"), "cpu")


def test_weights_that_contradict_the_config_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "intermediate_size": 128}))
    with pytest.raises(LoadError, match=r"gate_proj.weight has the shape \(100, 72\), not \(128, 72\)"):
        open_runner(folder, "cpu")


def test_a_second_start_compiles_nothing_and_writes_only_to_the_user_cache(tiny, tmp_path):
    program = f"""
import lookup
from numba.core import event
with event.install_recorder("numba:compile") as compiled, lookup.Engine({str(tiny())!r}, lookup.EngineOptions(device="cpu")) as e:
    list(e.generate([5, 6, 7] * 60, lookup.SamplingParams(max_tokens=30, n=2, ignore_eos=True)))
print(len(compiled.buffer))
"""  # noqa: E501
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    first, second = (int(subprocess.check_output([sys.executable, "-c", program], env=env)) for _ in range(2))
    assert first > 0 and second == 0
    assert list((tmp_path / "lookup").rglob("*.nbc"))
