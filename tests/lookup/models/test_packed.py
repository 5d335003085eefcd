import dataclasses
import functools
import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lookup import EngineOptions, LoadError
from lookup.engine.builder import open_model
from lookup.models.checkpoint import Checkpoint
from lookup.models.matrix import Matrix
from lookup.models.quantized import Quantization
from lookup.models.spec import MoE
from lookup.progress import silent
from lookup.runners import memory
from lookup.runners.transformers.load import load_module
from lookup.runners.validation.batches import relative_error
from lookup.runners.validation.check import check_runner
from tests.support import packing
from tests.support.answers import NARROW, REPETITIVE, answer
from tests.support.batches import Driver, open_runner, random_tokens
from tests.support.models import reference_logits, reference_model, save_tiny_model
from tests.support.packing import PACKINGS, WIDE, pack_model
from tests.support.plain_model import PlainModel
from tests.support.quantized import FORMATS

CLOSE = {"atol": 1e-3, "rtol": 1e-4}
TOKENS = random_tokens(12)
_GPTQ = {"quant_method": "gptq", "group_size": 32}
DOWN = "model.layers.1.mlp.down_proj."


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return functools.cache(lambda name="llama": save_tiny_model(tmp_path_factory.mktemp(name), name, settings=WIDE))


def kind_of(format):
    """The runners take any of the spans and types of scale that these formats come with."""
    span = format.span if format.span not in (32, 64, 128) else 32
    return dataclasses.replace(format, span=span, scale_dtype=None, group=format.group and format.group / format.span)


def assert_same_matrices(packed, unquantized):
    ours, theirs = (Checkpoint("tiny", folder).describe().find(Matrix) for folder in (packed, unquantized))
    quantized = [each.format for each in ours if isinstance(each.format, Quantization)]
    assert quantized
    assert set(map(kind_of, quantized)) <= set(map(kind_of, FORMATS.values()))
    for one, other in zip(ours, theirs, strict=True):
        rows = np.random.default_rng(0).integers(one.rows, size=11)
        torch.testing.assert_close(one.floats(), other.floats(), atol=0, rtol=3e-7)
        assert torch.equal(one.floats(rows), one.floats()[rows])


def assert_dequantized_alike(packed, unquantized, runner="transformers"):
    logits, _ = Driver(open_runner(packed, runner)).feed(TOKENS, len(TOKENS))
    torch.testing.assert_close(logits, reference_logits(reference_model(unquantized), TOKENS), **CLOSE)


@pytest.mark.parametrize("name", PACKINGS)
def test_weights_mean_what_their_format_specifies(wide, tmp_path, name):
    assert_same_matrices(*pack_model(wide(), tmp_path, *PACKINGS[name]))


@pytest.mark.parametrize("name", ["fp8-block", "gptq-ordered", "nvfp4"])
def test_a_packed_model_runs_on_the_cpu_runner_and_dequantized_on_transformers(wide, tmp_path, name):
    packed, unquantized = pack_model(wide(), tmp_path, *PACKINGS[name])
    assert_dequantized_alike(packed, unquantized)
    checkpoint, options = open_model(str(packed), EngineOptions(device="cpu", threads=1), silent)
    assert check_runner("cpu", checkpoint, options, silent).comparison.passed


@pytest.mark.parametrize(
    ("model", "name"), [("qwen3-moe", "awq"), ("qwen3-moe", "fp8-block"), ("gemma3", "w4a16"), ("qwen3.5", "nvfp4")]
)
def test_experts_and_wrapped_models_are_unpacked_too(wide, tmp_path, model, name):
    def in_the_text_model(name):
        return name.endswith("_proj.weight") and "vision" not in name

    folders = pack_model(wide(model), tmp_path, *PACKINGS[name], in_the_text_model)
    assert_same_matrices(*folders)
    assert_dequantized_alike(*folders)


@pytest.mark.parametrize(("model", "name"), [("nemotron-h-moe", "nvfp4"), ("granite4", "w4a16")])
def test_mamba_hybrids_are_unpacked_too(tmp_path, model, name):
    def is_packed(name):
        return name.endswith(("in_proj.weight", "out_proj.weight", "up_proj.weight", "input_linear.weight"))

    original = save_tiny_model(tmp_path / "original", model, settings=WIDE | {"moe_latent_size": 64})
    folders = pack_model(original, tmp_path, *PACKINGS[name], is_packed)
    assert_same_matrices(*folders)
    assert_dequantized_alike(*folders)


def test_experts_with_activation_order_stay_packed_on_the_cpu_runner(wide, tmp_path, start_engine):
    shuffles = itertools.cycle([True, True, True, False])  # Some experts have their columns in order.
    packed, unquantized = pack_model(
        wide("qwen3-moe"), tmp_path, lambda shape: packing.gptq(shape, size=32, shuffled=next(shuffles)), _GPTQ
    )
    assert_same_matrices(packed, unquantized)
    runner = open_runner(packed, "auto")
    logits, _ = Driver(runner).feed(TOKENS, len(TOKENS))
    assert runner.name == "cpu"
    assert relative_error(logits, reference_logits(reference_model(unquantized), TOKENS)) < 0.1
    engine = start_engine(packed)
    undrafted, drafted = (answer(engine, REPETITIVE, mode, logit_bias=NARROW) for mode in ("off", "auto"))
    assert drafted.ids == undrafted.ids and drafted.summary.accepted_tokens


@pytest.mark.parametrize(("model", "name"), [("gemma4-moe", "fp8-tensor"), ("qwen3-vl-moe", "fp8-block")])
def test_fp8_experts_in_one_tensor_are_read_either_way_round(wide, tmp_path, model, name):
    folders = pack_model(wide(model), tmp_path, *PACKINGS[name], lambda name: name.endswith("_proj"))
    assert_same_matrices(*folders)
    assert_dequantized_alike(*folders)


def test_gpt_oss_is_read_as_published_in_mxfp4(wide, tmp_path):
    def pack(shape):
        tensors, _ = packing.mxfp4((shape[0], shape[2], shape[1]), ("_blocks", "_scales"))
        return tensors, convert_moe_packed_tensors(*tensors.values(), dtype=torch.float32)

    folders = pack_model(
        wide("gpt-oss"), tmp_path, pack, {"quant_method": "mxfp4"}, lambda name: name.endswith("_proj")
    )
    assert_same_matrices(*folders)
    assert_dequantized_alike(*folders)


@pytest.mark.parametrize(
    ("model", "pack", "feature"),
    [
        ("gemma2", packing.awq, "gemma2 architecture"),
        ("llama", functools.partial(packing.awq, size=16), "multiple of 32"),
    ],
)
def test_what_the_native_runners_lack_is_dequantized_and_the_log_says_so(wide, tmp_path, caplog, model, pack, feature):
    assert_dequantized_alike(*pack_model(wide(model), tmp_path, pack, {"quant_method": "awq"}), "auto")
    assert feature in caplog.text
    assert "The transformers runner dequantizes the AWQ weights" in caplog.text


@pytest.mark.parametrize(
    ("settings", "feature"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes quantization"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ's gemv layout"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ's marlin layout"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "AutoRound's mlx format"),
        ({"quant_method": "auto-round", "data_type": "mx_int"}, "AutoRound's mx_int type"),
        ({"quant_method": "auto-round", "rotation_config": {"a": 1}}, "quantization with rotated inputs"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "the marlin-24 format"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "quantization with rotated inputs"),
    ],
)
def test_a_format_that_is_not_read_is_named(wide, tmp_path, settings, feature):
    with pytest.raises(LoadError, match=f"does not implement {feature}"):
        open_runner(pack_model(wide(), tmp_path, packing.awq, settings)[0], "cpu")


def test_a_format_that_needs_another_package_says_which(wide, tmp_path):
    folder, _ = pack_model(wide(), tmp_path, packing.awq, {"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(LoadError, match=r"bitsandbytes.*pip install"):
        open_runner(folder, "auto")


def test_modelopt_may_keep_its_settings_in_a_file_of_their_own(wide, tmp_path):
    packed, unquantized = pack_model(wide(), tmp_path, PACKINGS["nvfp4-modelopt"][0], None)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (packed / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_same_matrices(packed, unquantized)


@pytest.mark.parametrize("name", ["fp8-block", "awq", "gptq-ordered", "w4a16-zeros", "w8a8-zeros", "mxfp4", "nvfp4"])
def test_every_missing_or_misshapen_part_of_a_matrix_is_named(wide, tmp_path, name):
    folder, _ = pack_model(wide(), tmp_path, *PACKINGS[name])
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    for part in (key for key in tensors if key.startswith(DOWN)):
        wrong = [torch.cat([tensors[part]] * 7)[1:], tensors[part].flatten()[:5].repeat(3)]
        for other in wrong if part.endswith(("g_idx", "zero_point")) else [None, *wrong]:
            save_file(
                {k: v for k, v in (tensors | {part: other}).items() if v is not None}, folder / "model.safetensors"
            )
            with pytest.raises(LoadError, match=DOWN):
                Checkpoint("tiny", folder).describe()


def test_quantizing_at_load_leaves_routers_alone_and_the_vocabulary_in_eight_bits(wide):
    checkpoint = Checkpoint("tiny", wide("granite-moe"), "q4_0")
    model = checkpoint.describe()
    experts = model.find(MoE)[0]
    assert (experts.router.matrix.format, experts.experts.up.matrix.format) == (torch.bfloat16, FORMATS["Q4_0"])
    assert model.head is model.embedding
    assert model.head.format == FORMATS["Q8_0"]
    assert (
        0.28
        < checkpoint.weight_bytes(torch.bfloat16) / checkpoint.weight_bytes(torch.bfloat16, dequantized=True)
        < 0.34
    )


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss", "gemma3"])
def test_the_reference_for_a_check_has_the_same_quantized_weights(wide, name):
    checkpoint = Checkpoint("tiny", wide(name), "q4_0")
    expected = PlainModel(checkpoint.describe()).logits(TOKENS)
    torch.testing.assert_close(reference_logits(load_module(checkpoint, torch.float32), TOKENS), expected, **CLOSE)


def test_the_memory_check_counts_packed_sizes_except_for_transformers(wide, tmp_path, monkeypatch):
    folder = pack_model(wide(), tmp_path, *PACKINGS["awq"])[0]
    cpu = torch.device("cpu")
    size = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "available_memory", lambda: int(1.1 * size))
    memory.require_room(Checkpoint("tiny", folder), torch.bfloat16, cpu)
    with pytest.raises(LoadError, match="doesn't fit"):
        open_runner(folder, "transformers", dtype="bfloat16")
    with pytest.raises(LoadError, match=r"doesn't fit.*--quantization q8_0"):
        memory.require_room(Checkpoint("tiny", wide()), torch.bfloat16, cpu)
    monkeypatch.setattr(memory, "available_memory", lambda: int(0.9 * size))
    with pytest.raises(LoadError, match="doesn't fit"):
        memory.require_room(Checkpoint("tiny", folder), torch.bfloat16, cpu)


def test_an_option_that_can_have_no_effect_is_refused(wide, tmp_path):
    with pytest.raises(LoadError, match="already quantized, as AWQ"):
        open_runner(pack_model(wide(), tmp_path, *PACKINGS["awq"])[0], "auto", quantization="q8_0")
    with pytest.raises(LoadError, match="Leave out --quantization"):
        open_runner(wide("gemma2"), "auto", quantization="q8_0")
    with pytest.raises(LoadError, match="Leave out --kv-cache-dtype"):
        open_runner(wide(), "transformers", kv_cache_dtype="float16")
