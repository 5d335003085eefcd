import struct

import gguf
import numpy as np
import psutil
import pytest
import torch

from lookup import LoadError
from lookup.models.checkpoint import Checkpoint
from lookup.models.families import GGUF_FAMILIES
from lookup.models.gguf.blocks import BLOCK_TYPES, read_matrix
from lookup.models.gguf.header import read_header
from lookup.models.matrix import Matrix
from lookup.models.quantize import Q8_0, QUANTIZERS, quantize
from tests.support import gguf_files
from tests.support.batches import Driver, open_runner
from tests.support.converted import CONVERTED, KEPT, TOKENS, converted, expected_logits
from tests.support.plain_model import PlainModel
from tests.support.quantized import FORMATS, random_quantized

CLOSE = {"atol": 3e-4, "rtol": 1e-4}
LLAMA = converted("llama3")


def logits_of(file):
    checkpoint = Checkpoint("tiny", file)
    checkpoint.fit_context(None)
    return PlainModel(checkpoint.describe()).logits(TOKENS)[-KEPT:]


def one_matrix(tmp_path, kind):
    blocks = gguf_files.random_blocks(kind, 9, 512)
    file = gguf_files.write(tmp_path / "one.gguf", {"general.architecture": "llama"}, {"m": (blocks, kind)})
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    return read_matrix(read_header(file).tensors["m"]), torch.from_numpy(expected)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_mean_what_the_gguf_package_says(tmp_path, kind):
    matrix, expected = one_matrix(tmp_path, kind)
    assert matrix.format == FORMATS[kind]
    assert torch.equal(matrix.floats(), expected)
    rows = np.array([7, 0, 1, 7, 4])
    assert torch.equal(matrix.floats(rows), expected[rows])


@pytest.mark.parametrize("kind", ["Q2_K", "IQ3_S", "IQ2_XXS", "TQ1_0"])
def test_other_types_are_requantized_to_eight_bits(tmp_path, kind):
    matrix, expected = one_matrix(tmp_path, kind)
    largest = expected.view(9, -1, 32).abs().amax(2).repeat_interleave(32, 1)
    assert matrix.format == Q8_0
    assert ((matrix.floats() - expected).abs() <= largest / 220 + 1e-5).all()


def test_requantizing_logs_its_cost(tmp_path, caplog):
    table = {"token_embd.weight": (np.zeros((8192, 84 * 4), np.uint8), "Q2_K")}
    Checkpoint("tiny", gguf_files.changed(LLAMA, tmp_path / "m.gguf", tensors=table))
    assert "Requantizing the Q2_K weights of tiny to Q8_0: they take 8 MiB in place of 3" in caplog.text


@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantizing_at_load_gives_llama_cpps_weights(name):
    weights = torch.randn(16, 96, generator=torch.Generator().manual_seed(0))
    weights[3] = 0
    kind = gguf.GGMLQuantizationType[name.upper()]
    expected = gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind)
    assert torch.equal(quantize(Matrix.of(weights), QUANTIZERS[name]).floats(), torch.from_numpy(expected))


@pytest.mark.parametrize(("kind", "moves"), [("Q4_1", True), ("AWQ", True), ("Q4_K", False)])
def test_columns_move_only_with_their_scales(kind, moves):
    matrix = Matrix.of(random_quantized(FORMATS[kind], 5, 512))
    places = np.arange(512).reshape(4, 128)[[2, 0, 3, 1]].ravel()
    assert (matrix.with_columns(places).order is None) == moves
    assert torch.equal(matrix.with_columns(places).floats(), matrix.floats()[:, places])


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_model_computes_what_its_original_does(name):
    torch.testing.assert_close(logits_of(converted(name)), expected_logits(name), **CLOSE)


@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        "mixtral",
        "gpt-oss",
        "gemma4",
        "qwen3.5-moe",
        "lfm2",
        "granite4-moe",
        "nemotron-h-moe",
        "lfm3",
        "glm4-moe",
    ],
)
def test_the_transformers_runner_serves_a_converted_model(name):
    logits, _ = Driver(open_runner(converted(name), "transformers")).feed(TOKENS, len(TOKENS))
    torch.testing.assert_close(logits[-KEPT:], expected_logits(name), **CLOSE)


def test_every_architecture_has_a_converted_model_and_is_in_the_docs(pytestconfig):
    assert {read_header(converted(name)).architecture for name in CONVERTED} == set(GGUF_FAMILIES)
    page = (pytestconfig.rootpath / "docs/models.md").read_text()
    assert [kind for kind in GGUF_FAMILIES if f"`{kind}`" not in page] == []


@pytest.mark.parametrize("name", ["llama3", "gpt-oss", "qwen3.5-moe", "granite4-moe", "nemotron-h-moe"])
def test_quantized_rows_and_columns_are_put_in_order_too(tmp_path, name):
    file = gguf_files.quantized(converted(name), tmp_path / "m.gguf", "Q8_0")
    exact = {
        name: (gguf.dequantize(data, gguf.GGMLQuantizationType[kind]), "F32")
        for name, (data, kind) in gguf_files.read_all(file)[1].items()
    }
    dequantized = gguf_files.changed(file, tmp_path / "wide.gguf", tensors=exact)
    torch.testing.assert_close(logits_of(file), logits_of(dequantized), **CLOSE)
    assert (Checkpoint("tiny", file).quantization, Checkpoint("tiny", dequantized).quantization) == ("Q8_0", None)


def test_an_nvfp4_tensor_is_multiplied_by_the_factor_beside_it(tmp_path):
    blocks = gguf_files.random_blocks("NVFP4", 32, 64)
    name = "blk.0.attn_output"
    tensors = {f"{name}.weight": (blocks, "NVFP4"), f"{name}.scale": (np.float32([0.25]), "F32")}
    model = Checkpoint("tiny", gguf_files.changed(LLAMA, tmp_path / "m.gguf", tensors=tensors)).describe()
    expected = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)) / 4
    assert torch.equal(model.layers[0].blocks[0].branches[0].part.output.matrix.floats(), expected)


@pytest.mark.parametrize(
    ("metadata", "tensor"),
    [({"llama.block_count": 3, "llama.nextn_predict_layers": 1}, "attn_norm"), ({}, "nextn.enorm")],
)
def test_a_block_for_multi_token_prediction_goes_unused(tmp_path, metadata, tensor):
    tensors = {f"blk.2.{name}.weight": (np.ones(32, "f"), "F32") for name in (tensor, "ffn_norm")}
    assert torch.equal(logits_of(gguf_files.changed(LLAMA, tmp_path / "m.gguf", metadata, tensors)), logits_of(LLAMA))


def test_fewer_heads_than_a_merged_tensor_has_are_refused(tmp_path):
    file = gguf_files.changed(converted("llama-biased"), tmp_path / "m.gguf", {"llama.attention.head_count_kv": 1})
    with pytest.raises(LoadError, match="attn_qkv"):
        logits_of(file)


@pytest.mark.parametrize(
    ("name", "metadata", "tensor", "feature"),
    [
        ("glm4-moe", {"glm4moe.expert_gating_func": 1}, None, "a router that is not the sigmoid one"),
        ("muse-glimmer", {}, "blk.1.attn_q_norm.weight", "trained weights in the norms"),
        ("lfm3", {}, "rope_freqs.weight", "scaled RoPE in LFM3"),
    ],
)
def test_what_a_familys_config_cannot_say_is_refused(tmp_path, name, metadata, tensor, feature):
    tensors = {tensor: (np.arange(1, 9, dtype="f"), "F32")} if tensor else {}
    with pytest.raises(LoadError, match=feature):
        logits_of(gguf_files.changed(converted(name), tmp_path / "m.gguf", metadata, tensors))


def test_an_architecture_that_transformers_lacks_asks_for_an_upgrade(monkeypatch):
    monkeypatch.setattr("lookup.models.gguf.model.CONFIG_MAPPING", {})
    with pytest.raises(LoadError, match=r"architecture lfm3.*pip install --upgrade transformers"):
        Checkpoint("tiny", converted("lfm3"))


def test_a_split_model_opens_from_any_part_and_needs_them_all(tmp_path):
    gguf_files.changed(LLAMA, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert torch.equal(logits_of(second), logits_of(LLAMA))
    third.unlink()
    with pytest.raises(LoadError, match=r"m-00003-of-00003\.gguf is missing"):
        Checkpoint("tiny", first)
    with pytest.raises(LoadError, match="is one of 3 parts"):
        Checkpoint("tiny", first.rename(tmp_path / "renamed.gguf"))


def test_reading_leaves_no_page_of_the_file_mapped(tmp_path):
    file = gguf_files.quantized(LLAMA, tmp_path / "m.gguf", "Q4_0")
    rows = [matrix.read(np.arange(matrix.rows)) for matrix in Checkpoint("tiny", file).describe().find(Matrix)]
    assert rows
    assert str(file) not in {each.path for each in psutil.Process().memory_maps()}


def patched(data, at, value):
    return data[:at] + value + data[at + len(value) :]


def after(data, text):
    return data.index(text) + len(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "is not a GGUF file"),
        (lambda data: data[:10], "truncated or damaged: it ends inside its header"),
        (lambda data: data[:3000], "truncated or damaged"),
        (lambda data: data[:-100], "truncated or damaged: its tensors end at byte"),
        (lambda data: patched(data, 4, struct.pack("<I", 1)), "of version 1"),
        (lambda data: patched(data, 4, struct.pack(">I", 3)), "big-endian"),
        (lambda data: patched(data, 8, struct.pack("<Q", 2**60)), "promises 1,152,921,504,606,846,976 entries"),
        (lambda data: patched(data, 24, struct.pack("<Q", 2**40)), "promises a text of"),
        (lambda data: patched(data, after(data, b"ggml.tokens") + 8, struct.pack("<Q", 2**21)), "promises 2,097,152"),
        (lambda data: patched(data, after(data, b"token_embd.weight") + 12, struct.pack("<Q", 2**50)), "tensors end"),
        (lambda data: patched(data, after(data, b"token_embd.weight") + 20, b"\x63"), "unknown type 99"),
    ],
)
def test_a_damaged_or_foreign_file_is_called_that(tmp_path, change, message):
    (tmp_path / "m.gguf").write_bytes(change(LLAMA.read_bytes()))
    with pytest.raises(LoadError, match=message):
        open_runner(tmp_path / "m.gguf", "auto")


def test_no_damage_to_a_header_escapes_as_another_error(tmp_path):
    data = LLAMA.read_bytes()
    random = np.random.default_rng(0)
    refused = 0
    places = [*range(data.index(b"ggml.tokens") + 30), *range(data.index(b"rope_freqs"), after(data, b"blk.0.ffn_up"))]
    for at in random.choice(places, 150):
        (tmp_path / "m.gguf").write_bytes(patched(data, at, random.bytes(1)))
        try:
            Checkpoint("tiny", tmp_path / "m.gguf").describe()
        except LoadError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "rwkv6"}, {}, "has the architecture 'rwkv6'.*only for gemma3"),
        ({"general.architecture": "clip"}, {}, "vision or audio tower"),
        ({"general.type": "adapter"}, {}, "LoRA adapter.*--lora-modules"),
        ({"llama.block_count": None}, {}, "has no llama.block_count"),
        ({"llama.attention.head_count": "four"}, {}, "metadata of .* makes no sense"),
        ({"llama.block_count": 2**30}, {}, "block_count is 1,073,741,824, which is more than its tensors allow"),
        ({"llama.attention.head_count": 2**24}, {}, "more than its tensors allow"),
        ({"llama.attention.head_count_kv": 2**24}, {}, "4 heads can't share 16777216"),
        ({"llama.attention.causal": False}, {}, "has attention that is not causal"),
        ({"general.architecture": "bert", "bert.attention.causal": False}, {}, "It is an encoder"),
        ({"llama.block_count": 1}, {}, "they have 2 layers, and it says 1"),
        ({"tokenizer.ggml.tokens": None}, {}, "has no tokenizer"),
        ({}, {"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight is missing"),
        ({}, {"blk.1.ffn_up.weight": (np.zeros((3, 32), "f"), "F32")}, r"ffn_up.weight has the shape \(3, 32\)"),
        ({}, {"blk.1.ffn_up.weight": (np.zeros((32, 32), "i"), "I32")}, "has the type I32, which is not read"),
        ({}, {"blk.1.attn_gate.weight": (np.zeros((3, 32), "f"), "F32")}, "the tensor 'blk.1.attn_gate.weight'"),
    ],
)
def test_a_file_that_is_no_model_of_ours_says_why(tmp_path, metadata, tensors, message):
    with pytest.raises(LoadError, match=message):
        open_runner(gguf_files.changed(LLAMA, tmp_path / "m.gguf", metadata, tensors), "auto")
