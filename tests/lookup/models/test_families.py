import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from lookup import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.models.families import FAMILIES
from lookup.models.safetensor_files import StoredTensor
from tests.support.batches import Driver, open_runner, random_tokens
from tests.support.models import FAMILY_MODELS, RECENT, WRAPPED, reference_logits, reference_model, save_tiny_model
from tests.support.plain_model import PlainModel

CLOSE = {"atol": 3e-4, "rtol": 1e-4}


def assert_described_as_transformers_computes(folder):
    tokens = random_tokens(40)
    logits = PlainModel(Checkpoint("tiny", folder).describe()).logits(tokens)
    torch.testing.assert_close(logits, reference_logits(reference_model(folder), tokens), **CLOSE)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "rewritten", {"format": "pt"})
    (folder / "rewritten").replace(folder / "model.safetensors")


@pytest.mark.parametrize("name", FAMILY_MODELS | RECENT)
def test_a_description_means_what_transformers_computes(tiny, name):
    assert_described_as_transformers_computes(tiny(name))


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3-moe", "granite-moe", "gemma3", "qwen3-vl-moe", "nemotron-h-moe", "lfm3"]
)
def test_the_names_that_transformers_uses_in_memory_are_read_too(tmp_path, name):
    assert_described_as_transformers_computes(save_tiny_model(tmp_path, name, save_original_format=False))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("granite4", {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
        ("nemotron-h-moe", {"moe_latent_size": None, "norm_topk_prob": False, "use_bias": True}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "conv_bias": True}),
        ("glm4-moe", {"use_qk_norm": False, "n_shared_experts": 2, "first_k_dense_replace": 0}),
    ],
)
def test_a_familys_variants_are_described_too(tmp_path, name, settings):
    assert_described_as_transformers_computes(save_tiny_model(tmp_path, name, settings=settings))


def test_the_text_model_of_lfm3_vl_is_described(tiny, tmp_path):
    folder = shutil.copytree(tiny("lfm3"), tmp_path / "model")
    config = {"model_type": "lfm3_vl", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    rewrite(folder, lambda tensors: {k.replace("model.", "model.language_model."): v for k, v in tensors.items()})
    wrapped, alone = (PlainModel(Checkpoint("tiny", each).describe()) for each in (folder, tiny("lfm3")))
    tokens = random_tokens(12)
    assert torch.equal(wrapped.logits(tokens), alone.logits(tokens))


def test_a_router_in_fp32_does_not_widen_the_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("glm4-moe"), tmp_path / "model")
    rewrite(folder, lambda tensors: {k: v.float() if ".gate." in k else v for k, v in tensors.items()})
    assert Checkpoint("tiny", folder).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("glm4-moe", {"n_group": 2}, "9 experts can't form 2 equal groups"),
        ("glm4-moe", {"topk_group": 1, "num_experts_per_tok": 4}, "can't go to 4 experts in 1 of 3 groups"),
        ("nemotron-h", {"n_groups": 3, "ssm_state_size": 16}, "8 Mamba heads can't form 3 equal groups"),
        ("granite4", {"time_step_limit": [2.0, 1.0]}, "no time step lies within"),
    ],
)
def test_groups_and_limits_that_make_no_sense_are_refused(tiny, tmp_path, name, settings, reason):
    config = shutil.copytree(tiny(name), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(LoadError, match=reason):
        Checkpoint("tiny", config.parent).describe()


def test_every_family_has_a_tiny_model_and_a_row_in_the_docs(tiny, pytestconfig):
    names = FAMILY_MODELS | RECENT
    assert {Checkpoint(name, tiny(name)).text_config.model_type for name in names} == set(FAMILIES)
    page = (pytestconfig.rootpath / "docs/models.md").read_text()
    assert [kind for kind in FAMILIES if f"`{kind}`" not in page] == []


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.3.w1.weight"),
        ("qwen3-moe", "model.layers.1.mlp.experts.3.gate_proj.weight"),
        ("granite-moe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("gpt-oss", "model.layers.0.mlp.experts.gate_up_proj"),
        ("gemma3", "language_model.model.layers.0.self_attn.q_proj.weight"),
        ("ministral3", "language_model.lm_head.weight"),
        ("gemma4", "model.language_model.embed_tokens_per_layer.weight"),
        ("qwen3-vl", "model.language_model.layers.0.self_attn.q_norm.weight"),
        ("qwen3.5", "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
        ("granite4-moe", "model.layers.0.block_sparse_moe.router.layer.weight"),
        ("nemotron-h-moe", "backbone.layers.1.mixer.experts.3.up_proj.weight"),
        ("lfm3", "model.layers.1.self_attn.gate_proj.weight"),
        ("glm4-moe", "model.layers.1.mlp.experts.3.gate_proj.weight"),
    ],
)
def test_the_tiny_models_have_their_published_names(tiny, name, tensor):
    assert tensor in load_file(tiny(name) / "model.safetensors")


@pytest.mark.parametrize("name", WRAPPED)
def test_the_transformers_runner_serves_a_wrapped_text_model_without_the_other_towers(tiny, tmp_path, name):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    tokens = random_tokens(20)
    expected = reference_logits(reference_model(folder), tokens)
    before = len(load_file(folder / "model.safetensors"))
    rewrite(folder, lambda tensors: {k: v for k, v in tensors.items() if "vision_tower" not in k and "visual" not in k})
    assert len(load_file(folder / "model.safetensors")) < before
    logits, _ = Driver(open_runner(folder, "transformers")).feed(tokens, 20)
    torch.testing.assert_close(logits, expected, **CLOSE)


@pytest.mark.parametrize("runner", ["auto", "transformers"])
@pytest.mark.parametrize("fault", ["is missing", "has the shape"])
def test_a_wrong_tensor_in_the_last_layer_is_named_before_any_matrix_is_read(
    tiny, tmp_path, monkeypatch, runner, fault
):
    folder = shutil.copytree(tiny("mixtral"), tmp_path / "model")
    name = "model.layers.1.self_attn.o_proj.weight"
    rewrite(folder, lambda t: {**t, name: t[name][1:]} if "shape" in fault else {k: t[k] for k in t if k != name})
    read = StoredTensor.read
    shapes = []
    monkeypatch.setattr(StoredTensor, "read", lambda tensor: shapes.append(tensor.shape) or read(tensor))
    with pytest.raises(LoadError, match=f"{name} {fault}"):
        open_runner(folder, runner)
    assert all(len(shape) == 1 for shape in shapes)


@pytest.mark.parametrize(
    ("name", "settings", "feature"),
    [
        ("llama", {"hidden_act": "relu"}, "the relu activation"),
        ("gemma3-text", {"attn_logit_softcapping": 30.0}, "a soft cap on attention's scores"),
        ("gemma3-text", {"use_bidirectional_attention": True}, "attention that is not causal"),
        ("gemma4-moe", {"hidden_activation": "gelu"}, "the gelu activation"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "layers with a rms_norm_eps of their own"),
        ("nemotron-h", {"mlp_hidden_act": "silu"}, "the silu activation in an MLP with no gate"),
        ("granite4", {"hidden_act": "gelu_new"}, "the gelu_new activation in a recurrent layer"),
    ],
)
def test_a_feature_that_the_native_runners_lack_is_named(tiny, tmp_path, name, settings, feature):
    config = shutil.copytree(tiny(name), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(LoadError, match=f"does not implement {feature}"):
        open_runner(config.parent, "cpu")


def test_a_lora_folder_is_called_that_with_the_remedy(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(LoadError, match=r"is a LoRA adapter.*merge_and_unload"):
        open_runner(tmp_path, "auto")


@pytest.mark.parametrize(
    ("model", "name", "fault"),
    [
        ("gemma2", "model.layers.1.mlp.up_proj.weight", "is missing"),
        ("gemma2", "model.norm.weight", "is missing"),
        ("gpt2", "transformer.wpe.weight", "has the shape"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w1.weight", "is missing"),
        ("gemma3", "language_model.model.layers.1.mlp.up_proj.weight", "has the shape"),
    ],
)
def test_the_transformers_runner_names_a_wrong_tensor_before_it_loads(tiny, tmp_path, monkeypatch, model, name, fault):
    folder = shutil.copytree(tiny(model), tmp_path / "model")
    rewrite(folder, lambda t: {**t, name: t[name][1:]} if "shape" in fault else {k: t[k] for k in t if k != name})
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", None)
    with pytest.raises(LoadError, match=f"{name} {fault}"):
        open_runner(folder, "transformers")


def test_an_older_name_that_transformers_renames_is_no_fault(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    tokens = random_tokens(5)
    rewrite(folder, lambda tensors: {name.removeprefix("transformer."): each for name, each in tensors.items()})
    logits, _ = Driver(open_runner(folder, "transformers")).feed(tokens, 5)
    torch.testing.assert_close(logits, reference_logits(reference_model(tiny("gpt2")), tokens), **CLOSE)
