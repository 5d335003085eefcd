"""What a folder's config and tensors may be like, and what is said when they can't be served."""

import codecs
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

from lookup import LoadError
from lookup.errors import UnsupportedError
from lookup.models.checkpoint import Checkpoint
from lookup.runners.transformers.load import _default_dtype
from tests.support import gguf_files
from tests.support.answers import answer
from tests.support.batches import Driver, open_runner, random_tokens
from tests.support.converted import converted
from tests.support.folders import change_json, change_tensors
from tests.support.models import EOS, reference_logits, reference_model

CLOSE = {"atol": 3e-4, "rtol": 1e-4}
TOKENS = random_tokens(8)
RUNNERS = ["cpu", "transformers"]


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda name="llama": shutil.copytree(tiny(name), tmp_path / name)


def assert_computes_as(folder, runner, original):
    logits, _ = Driver(open_runner(folder, runner)).feed(TOKENS, len(TOKENS))
    torch.testing.assert_close(logits, reference_logits(reference_model(original), TOKENS), **CLOSE)


@pytest.mark.parametrize(
    ("model", "runner", "rename"),
    [
        *(("llama", runner, lambda name: f"_orig_mod.{name}") for runner in RUNNERS),
        *(("qwen3-moe", runner, lambda name: f"base_model.model.{name}") for runner in RUNNERS),
        *(("llama", runner, lambda name: name.replace("model.", "transformer.")) for runner in RUNNERS),
        ("llama3", "cpu", lambda name: name.removeprefix("model.")),
        ("gemma3", "cpu", lambda name: f"module.{name}"),
        ("gpt2", "auto", lambda name: f"module.{name}"),
    ],
)
def test_tensors_under_another_prefix_are_found(tiny, copy, model, runner, rename):
    folder = copy(model)
    change_tensors(folder, lambda tensors: {rename(name): each for name, each in tensors.items()})
    assert_computes_as(folder, runner, tiny(model))


@pytest.mark.parametrize("runner", RUNNERS)
def test_weights_in_files_of_other_names_need_no_index(tiny, copy, runner):
    folder = copy()
    (folder / "model.safetensors").rename(folder / "llama-16bit.safetensors")
    assert_computes_as(folder, runner, tiny())


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_model_that_was_saved_without_its_head_is_called_that(copy, runner):
    folder = copy()
    change_tensors(folder, lambda tensors: {k.removeprefix("model."): v for k, v in tensors.items() if "head" not in k})
    with pytest.raises(LoadError, match=r"has no output head.*Name the language model"):
        open_runner(folder, runner)


def test_names_that_nothing_knows_are_shown(copy):
    folder = copy()
    change_tensors(folder, lambda tensors: {f"net.w{n}": each for n, each in enumerate(tensors.values())})
    with pytest.raises(LoadError, match=r"names such as net\.w0, where a llama model has model\..*save_pretrained"):
        open_runner(folder, "auto")


@pytest.mark.parametrize(
    ("kind", "auto_class", "message"),
    [
        ("bert", AutoModel, "is an encoder, "),
        ("bert", AutoModelForMaskedLM, "is an encoder, "),
        ("distilbert", AutoModel, "is an encoder, "),
        ("t5", AutoModel, "is an encoder-decoder model"),
    ],
)
def test_an_encoder_is_called_that(tmp_path, kind, auto_class, message):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
    auto_class.from_config(AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match=message):
        open_runner(tmp_path, "auto")


def test_a_decoder_that_was_made_an_encoder_is_called_that(copy):
    change_json((folder := copy("gemma3-text")) / "config.json", use_bidirectional_attention=True)
    with pytest.raises(LoadError, match="is an encoder"):
        open_runner(folder, "auto")


@pytest.mark.parametrize("runner", ["auto", "transformers"])
@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("llama", {"num_hidden_layers": 1}, "they have 2 layers, and it says 1"),
        ("gpt2", {"n_layer": 1}, "they have 2 layers, and it says 1"),
        ("mixtral", {"num_local_experts": 4}, "don't match its config.json"),
        ("llama-biased", {"attention_bias": False}, r"they have model\.layers\.1\.self_attn\.v_proj\.bias"),
        ("granite", {"model_type": "llama", "num_hidden_layers": 3}, "is missing"),
        ("qwen3", {"model_type": "llama"}, r"they have model\.layers\.1\.self_attn\.q_norm\.weight"),
    ],
)
def test_a_config_that_leaves_weights_out_is_refused(copy, runner, model, settings, message):
    change_json((folder := copy(model)) / "config.json", **settings)
    with pytest.raises(LoadError, match=message) as refusal:
        open_runner(folder, runner)
    assert "Download" not in str(refusal.value)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_drafting_head_of_its_own_name_does_not_excuse_a_layer_too_few(copy, runner):
    folder = copy("qwen3.5")
    change_tensors(folder, lambda tensors: tensors | {"mtp.layers.0.input_layernorm.weight": torch.ones(72)})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text |= {"num_hidden_layers": 2, "layer_types": text["layer_types"][:2], "mtp_num_hidden_layers": 1}
    change_json(folder / "config.json", text_config=text)
    with pytest.raises(LoadError, match="they have 3 layers, and it says 2"):
        open_runner(folder, runner)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("model", "settings", "extra"),
    [
        ("llama", {}, ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight", "v_head.0.a.weight"]),
        ("llama", {"num_nextn_predict_layers": 1}, ["model.layers.2.mlp.up_proj.weight"]),
        ("llama", {}, ["mtp.layers.0.mlp.up_proj.weight", "model.vision_tower.layers.9.mlp.weight"]),
        ("llama", {}, ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale"]),
        ("llama", {}, ["model.layers.0.mlp.up_proj.bias"]),
        ("gemma4", {}, ["model.language_model.layers.3.self_attn.k_proj.weight"]),
    ],
)
def test_tensors_that_change_no_token_may_go_unused(tiny, copy, runner, model, settings, extra):
    folder = copy(model)
    change_tensors(folder, lambda tensors: tensors | dict.fromkeys(extra, torch.zeros(100)))
    change_json(folder / "config.json", **settings)
    assert_computes_as(folder, runner, tiny(model))


def test_every_file_that_names_an_end_token_counts_and_a_default_of_transformers_does_not(copy):
    folder = copy()
    change_json(folder / "generation_config.json", eos_token_id=[7, 8])
    assert Checkpoint("tiny", folder).eos_ids == [7, 8, EOS]
    change_json(folder / "generation_config.json", eos_token_id=None)
    assert Checkpoint("tiny", folder).eos_ids == [EOS]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "eos_token_id"}))
    assert Checkpoint("tiny", folder).eos_ids == []


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_an_end_token_that_only_the_config_names_ends_an_answer(copy, start_engine, mode):
    change_json((folder := copy()) / "config.json", eos_token_id=50)
    reply = answer(start_engine(folder), TOKENS, mode, logit_bias={50: 100}, ignore_eos=False)
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "config.json of .*its content is null"),
        ("config.json", {"eos_token_id": "2"}, 'config.json of .*eos_token_id is "2"'),
        ("config.json", {"model_type": None}, "model_type is null"),
        ("config.json", {"quantization_config": "gptq"}, "config"),
        ("config.json", {"num_hidden_layers": "2"}, "num_hidden_layers.*Correct its config.json"),
        ("generation_config.json", None, "generation_config.json of .*its content is null"),
        ("generation_config.json", [1], r"its content is \[1\]"),
        ("generation_config.json", {"eos_token_id": "<|im_end|>"}, "generation_config.json of .*eos_token_id is"),
        ("generation_config.json", {"eos_token_id": [2, None]}, r"eos_token_id is \[2, null\]"),
        ("hf_quant_config.json", None, "hf_quant_config.json of .*its content is null"),
        ("model.safetensors.index.json", None, "its content is null"),
        ("model.safetensors.index.json", {"weight_map": None}, "weight_map is null"),
        ("model.safetensors.index.json", {"weight_map": {"a": 1}}, "entry for a is 1"),
        ("model.safetensors.index.json", {"weight_map": {"a": "../a.safetensors"}}, "a file in the model's folder"),
        ("model.safetensors.index.json", {"weight_map": {"a": "b.safetensors"}}, "lacks b.safetensors"),
    ],
)
def test_a_wrong_value_is_named_with_its_file(copy, file, content, message):
    folder = copy()
    if "index" in file:
        (folder / "model.safetensors").unlink()
    if isinstance(content, dict) and (folder / file).is_file():
        change_json(folder / file, **content)
    else:
        (folder / file).write_text(json.dumps(content))
    with pytest.raises(LoadError, match=message):
        Checkpoint("tiny", folder)


@pytest.mark.parametrize("model", ["qwen2.5", "gpt-oss"])
def test_no_wrong_setting_escapes_as_another_error(copy, model):
    file = copy(model) / "config.json"
    config = json.loads(file.read_text())
    rope = config["rope_parameters"]
    refused = 0
    for value in (None, "text", 0, [1]):
        changes = [{key: value} for key in config] + [{"rope_parameters": rope | {key: value}} for key in rope]
        for change in changes:
            file.write_text(json.dumps(config | change))
            try:
                checkpoint = Checkpoint("tiny", file.parent)
                checkpoint.fit_context(None)
                checkpoint.describe()
            except (LoadError, UnsupportedError):
                refused += 1
    assert refused > 2 * len(config)


def test_more_experts_for_a_token_than_there_are_is_refused(copy):
    change_json((folder := copy("mixtral")) / "config.json", num_experts_per_tok=6)
    with pytest.raises(LoadError, match="6 of 5 experts"):
        Checkpoint("tiny", folder).describe()


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_index_and_a_config_may_start_with_a_byte_order_mark(tiny, copy, runner):
    folder = copy()
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors, folder / "outside.safetensors")
    (folder / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(tensors, "outside.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        (folder / file).write_bytes(codecs.BOM_UTF8 + (folder / file).read_bytes())
    assert_computes_as(folder, runner, tiny())


def test_a_model_that_needs_its_own_code_is_told_that_the_flag_does_not_help(copy):
    folder = copy()
    change_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    assert Checkpoint("tiny", folder).config.model_type == "llama"
    change_json(folder / "config.json", model_type="own")
    with pytest.raises(LoadError, match=r"needs the code that comes with it.*even with --trust-remote-code"):
        Checkpoint("tiny", folder)


@pytest.mark.parametrize("has_config", [False, True])
def test_mistrals_own_format_is_called_that_unless_the_other_is_there_too(copy, has_config):
    folder = copy()
    (folder / "params.json").write_text("{}")
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    assert Checkpoint("tiny", folder).tensors
    (folder / "model.safetensors").unlink()
    if not has_config:
        (folder / "config.json").unlink()
    with pytest.raises(LoadError, match="has only Mistral's"):
        Checkpoint("tiny", folder)


@pytest.mark.parametrize(("model", "expected"), [("gemma3", torch.bfloat16), ("llama3", torch.float16)])
def test_one_f16_tensor_does_not_make_gemma_compute_in_float16(tmp_path, model, expected):
    file = gguf_files.quantized(converted(model), tmp_path / "q.gguf", "Q8_0")
    table = torch.zeros(259, 32, dtype=torch.float16).numpy()
    file = gguf_files.changed(file, tmp_path / "m.gguf", tensors={"token_embd.weight": (table, "F16")})
    assert Checkpoint("tiny", file).dtype == expected


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("model", "has_bfloat16", "expected"),
    [
        ("gemma3", False, torch.float32),
        ("gemma2", False, torch.float32),
        ("gemma2", True, torch.bfloat16),
        ("llama", False, torch.float16),
    ],
)
def test_gemma_avoids_float16_on_any_gpu(tiny, monkeypatch, stored, model, has_bfloat16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    assert _default_dtype(Checkpoint("tiny", tiny(model, stored)), torch.device("cuda")) == expected


@pytest.mark.parametrize(("model", "expected"), [("gemma3", torch.float32), ("llama", torch.float16)])
def test_gemma_avoids_float16_even_if_it_is_asked_for(tiny, caplog, model, expected):
    assert open_runner(tiny(model), "transformers", dtype="float16").dtype == expected
    assert ("overflow float16" in caplog.text) == (model == "gemma3")
