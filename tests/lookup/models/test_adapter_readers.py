import json
import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lookup import LoadError
from lookup.models.adapters.loading import load_adapters
from lookup.models.checkpoint import Checkpoint
from lookup.models.spec import LowRank
from lookup.progress import silent
from tests.support.adapters import adapted_reference, save_tiny_adapter
from tests.support.converted import KEPT, TOKENS, converted
from tests.support.converted_adapters import ADAPTED, converted_adapter, expected_logits, save_original
from tests.support.hub import mock_hub
from tests.support.models import reference_logits, save_tiny_model
from tests.support.plain_model import PlainModel

CLOSE = {"atol": 3e-4, "rtol": 1e-4}
WEIGHTS = "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0"
QUERY = f"{LAYER}.self_attn.q_proj"
# The hub's client reads its address once, so it gets a process of its own.
FETCH = """
import json, sys
from huggingface_hub import constants
from lookup import LoadError
from lookup.models.adapters.download import fetch_adapter
from lookup.models.adapters.spec import AdapterError
def outcome(name):
    try:
        path = fetch_adapter(name, lambda *_: None)
        return sorted(file.name for file in path.iterdir()) if path.is_dir() else path.name
    except (AdapterError, LoadError) as error:
        return str(error)
online = [outcome(name) for name in sys.argv[1:]]
constants.HF_HUB_OFFLINE = True
print(json.dumps([online, [outcome(name) for name in sys.argv[1:]]]))
"""


def adapted(base, adapter):
    checkpoint = Checkpoint("base", base)
    checkpoint.fit_context(64)
    return load_adapters(checkpoint, checkpoint.describe(), {"sql": adapter}, silent)


def logits_of(base, adapter):
    return PlainModel(adapted(base, adapter)).logits(TOKENS, adapter=0)


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    return save_tiny_adapter(tiny(), tmp_path_factory.mktemp("adapter"), dtype=torch.bfloat16)


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def change(folder, settings=None, tensors=None):
    """A tensor that is None is removed."""
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | (settings or {})))
    weights = load_file(folder / WEIGHTS) | (tensors or {})
    save_file({name: each.clone() for name, each in weights.items() if each is not None}, folder / WEIGHTS)


def pair(module, rows=72, columns=72, up=1.0):
    return {f"{module}.lora_A.weight": torch.ones(4, columns), f"{module}.lora_B.weight": torch.full((rows, 4), up)}


@pytest.mark.parametrize("name", ADAPTED)
def test_a_gguf_adapter_gives_pefts_logits_on_a_gguf_base_and_on_a_folder(tmp_path, name):
    for base in (converted(name), save_original(tmp_path, name)):
        torch.testing.assert_close(logits_of(base, converted_adapter(name))[-KEPT:], expected_logits(name), **CLOSE)


@pytest.mark.parametrize("name", ["llama-biased", "qwen3.5", "nemotron-h"])
def test_a_peft_adapter_fits_a_gguf_base_whose_rows_were_moved(tmp_path, name):
    original = save_original(tmp_path / "base", name)
    folder = save_tiny_adapter(original, tmp_path / "adapter")
    expected = reference_logits(adapted_reference(original, folder), TOKENS)
    torch.testing.assert_close(logits_of(converted(name), folder), expected, **CLOSE)


@pytest.mark.parametrize(
    ("name", "old", "new"), [("nemotron-h", ".model.layers", ".backbone.layers"), ("lfm3", ".g_proj", ".gate_proj")]
)
def test_a_peft_adapter_may_have_the_names_that_its_family_was_published_with(tiny, tmp_path, name, old, new):
    folder = save_tiny_adapter(tiny(name), tmp_path)
    expected = reference_logits(adapted_reference(tiny(name), folder), TOKENS)
    torch.testing.assert_close(logits_of(tiny(name), folder), expected, **CLOSE)
    weights = load_file(folder / WEIGHTS)
    assert any(old in key for key in weights)
    save_file({key.replace(old, new): each for key, each in weights.items()}, folder / WEIGHTS)
    torch.testing.assert_close(logits_of(tiny(name), folder), expected, **CLOSE)


def test_weights_keep_their_stored_type_unless_the_scale_would_round_them(tiny, adapter):
    def types():
        return {(term.down.dtype, term.up.dtype) for term in adapted(tiny(), adapter).find(LowRank)}

    assert types() == {(torch.bfloat16, torch.bfloat16)}
    change(adapter, {"lora_alpha": 5})
    assert types() == {(torch.bfloat16, torch.float32)}


def test_older_files_and_prefixes_and_an_untrained_tower_change_nothing(tiny, saved, adapter):
    weights = load_file(adapter / WEIGHTS) | pair("base_model.model.vision_tower.layers.0.q_proj", up=0.0)
    renamed = {name.replace(".model.layers", ".language_model.model.layers"): each for name, each in weights.items()}
    torch.save(renamed, adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    config = adapter / "adapter_config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert torch.equal(logits_of(tiny(), adapter / "adapter_model.bin"), logits_of(tiny(), saved))


@pytest.mark.parametrize(
    ("settings", "tensors", "fault"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, {}, "saved modules"),
        ({"lora_bias": True}, {}, "biases"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "experts"),
        ({"alora_invocation_tokens": [5]}, {}, "activated LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base"),
        ({"r": 8}, {}, "the rank 4 .* says 8"),
        ({"lora_alpha": "high"}, {}, "invalid lora_alpha"),
        ({"rank_pattern": {"(": 4}}, {}, "invalid r or rank_pattern"),
        ({}, {f"{QUERY}.lora_magnitude_vector": torch.ones(72)}, "the tensor .*lora_magnitude_vector"),
        ({}, {f"{QUERY}.base_layer.bias": torch.ones(72)}, "the tensor .*bias"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 259)}, "embeddings"),
        ({}, pair("base_model.model.lm_head", rows=259), "lm_head"),
        ({}, pair(f"{LAYER}.mlp.experts.0.up_proj"), "experts"),
        ({}, pair("base_model.model.vision_tower.layers.0.q_proj"), "outside the text model .*vision_tower"),
        ({}, pair(QUERY.replace("0", "2")), "not for base: it adapts model.layers.2"),
        ({}, pair(QUERY, rows=96), r"not for base.*\(96, 72\), not \(72, 72\)"),
        ({}, pair(QUERY, up=torch.nan), "not finite"),
        ({}, {f"{QUERY}.lora_B.weight": None}, "only one of the two"),
    ],
)
def test_an_adapter_that_would_not_be_applied_whole_is_refused_by_name(tiny, adapter, settings, tensors, fault):
    change(adapter, settings, tensors)
    with pytest.raises(LoadError, match=f"The adapter sql .*{fault}"):
        adapted(tiny(), adapter)


def test_an_adapter_for_a_model_with_fewer_layers_or_for_a_router_is_refused(tiny, tmp_path):
    folder = save_tiny_adapter(tiny(), tmp_path / "adapter", target_modules=["q_proj"])
    deeper = save_tiny_model(tmp_path / "deeper", "llama", settings={"num_hidden_layers": 3})
    with pytest.raises(LoadError, match=r"sql .*not for base: it has no weights for model\.layers\.2"):
        adapted(deeper, folder)
    change(folder, tensors=pair(f"{LAYER}.block_sparse_moe.gate", rows=5))
    with pytest.raises(LoadError, match=r"sql .*moe\.gate, a part of .* the experts"):
        adapted(tiny("mixtral"), folder)


def test_missing_and_damaged_files_are_refused_by_name(tiny, adapter):
    def refusal(place=adapter):
        with pytest.raises(LoadError, match="The adapter sql") as raised:
            adapted(tiny(), place)
        return str(raised.value)

    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    assert "truncated or damaged" in refusal()
    save_file({}, adapter / WEIGHTS)
    assert "no weights for the text model" in refusal()
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    assert "damaged adapter_model.bin" in refusal()
    (adapter / "adapter_model.bin").unlink()
    assert f"has no {WEIGHTS}" in refusal()
    assert "no adapter_config.json" in refusal(tiny())
    assert "There is no folder" in refusal(adapter / "absent")
    assert "GGUF file of something else" in refusal(converted("llama3"))
    assert "its architecture is lfm2, not llama" in refusal(converted_adapter("lfm2"))
    assert "has the shape" in refusal(converted_adapter("llama3"))


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        (["blk.0.attn_norm.weight"], "the tensor blk.0.attn_norm"),
        (["token_embd.weight.lora_a", "token_embd.weight.lora_b"], "embeddings"),
        (["output.weight.lora_a", "output.weight.lora_b"], "the head"),
        (["blk.9.attn_q.weight.lora_a", "blk.9.attn_q.weight.lora_b"], "it adapts blk.9.attn_q"),
    ],
)
def test_a_gguf_adapter_with_a_tensor_left_over_is_refused(tiny, tmp_path, names, fault):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for name in names:
        writer.add_tensor(name, np.ones((72, 72), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(LoadError, match=f"The adapter sql .*{fault}"):
        adapted(tiny(), tmp_path / "a.gguf")


def test_only_the_adapter_is_downloaded_and_it_is_found_again_without_the_hub(tmp_path):
    files = ["adapter_config.json", WEIGHTS]
    others = ["adapter_model.bin", "tokenizer.json", f"checkpoint-9/{WEIGHTS}"]
    repos = {"a/peft": {name: name.encode() for name in files + others}, "a/gguf": {"A-F16.gguf": b"weights"}}
    repos["a/model"] = {"config.json": b"{}", "model.safetensors": b"weights"}
    with mock_hub(repos) as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 0}
        env = os.environ | {name: str(value) for name, value in settings.items()} | {"no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", FETCH, "a/peft", "a/gguf", "a/gguf:F16", "a/none", "a/model"]
        online, offline = json.loads(subprocess.check_output(command, env=env, timeout=120))
    assert online[:3] == offline[:3] == [files, "A-F16.gguf", "A-F16.gguf"]
    assert "Can't find a/none" in online[3]
    assert "not of a whole model" in online[4]
    assert hub.downloads == [*files, "A-F16.gguf"]
