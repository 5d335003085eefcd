"""How each kind of drafter is described. The runners' tests compare what that computes with the references."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lookup.errors import LoadError, UnsupportedError
from lookup.models.checkpoint import Checkpoint
from lookup.models.drafters.discovery import find_drafter
from lookup.models.matrix import Matrix
from lookup.models.quantize import Q4_0, Q8_0
from lookup.models.spec import Attention, KeyValues
from lookup.progress import silent
from tests.support import gguf_files, packing
from tests.support.converted_drafters import CONVERTED, converted_drafter
from tests.support.drafter_reference import reference_logits
from tests.support.drafters import KINDS, VARIANTS, describe_pair
from tests.support.folders import change_json, change_tensors
from tests.support.models import WINDOW
from tests.support.plain_model import PlainModel


def assert_same(ours, theirs, place="drafter"):
    assert type(ours) is type(theirs), place
    if isinstance(ours, Matrix):
        assert torch.equal(ours.floats(), theirs.floats()), place
    elif dataclasses.is_dataclass(ours):
        for name in (field.name for field in dataclasses.fields(ours) if field.name != "name"):
            assert_same(getattr(ours, name), getattr(theirs, name), f"{place}.{name}")
    elif isinstance(ours, tuple):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{place}[{index}]")
    elif isinstance(ours, torch.Tensor | np.ndarray | float):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7, err_msg=place)
    else:
        assert ours == theirs, place


def described(target, drafter, quantization=None):
    return describe_pair((target, drafter), quantization)[2]


@pytest.fixture
def copied(saved_pair, tmp_path):
    """The target's folder, and a copy of the folder that has the drafter, with these settings changed."""

    def copy(kind, **settings):
        target, drafter = saved_pair(kind)
        folder = shutil.copytree(drafter or target, tmp_path / "copy")
        change_json(folder / "config.json", **settings)
        return target, folder

    return copy


@pytest.mark.parametrize("kind", [*KINDS, *VARIANTS])
def test_the_kind_is_read_from_the_files_and_the_targets_matrices_are_shared(saved_pair, kind):
    _, target, drafter = describe_pair(saved_pair(kind))
    assert drafter.kind == VARIANTS.get(kind, kind)
    assert drafter.model.vocab_size == target.vocab_size
    has_own_embedding = drafter.kind == "draft model" or kind == "EAGLE-3"
    assert (drafter.model.embedding is target.embedding) != has_own_embedding
    has_own_head = drafter.kind in ("draft model", "assistant") or drafter.token_ids is not None
    assert (drafter.model.head is target.head) != has_own_head


@pytest.mark.parametrize("kind", ["padded draft model", "unpadded draft model"])
def test_a_draft_models_vocabulary_may_differ_by_padding(saved_pair, kind):
    _, target, drafter = describe_pair(saved_pair(kind))
    tokens = [*range(5, 20), target.vocab_size - 1, 7]
    expected = reference_logits(saved_pair(kind), tokens)
    rows = slice(None) if drafter.token_ids is None else drafter.token_ids
    torch.testing.assert_close(PlainModel(drafter.model).logits(tokens)[-1], expected[rows], atol=1e-4, rtol=0)


def test_an_assistant_reads_the_targets_last_keys_and_values_of_each_type(saved_pair):
    _, target, drafter = describe_pair(saved_pair("assistant"))
    assert drafter.model.find(KeyValues) == target.find(KeyValues)[-2:]
    assert [each.window for each in drafter.model.find(Attention)] == [WINDOW - 1, WINDOW - 1, None]


@pytest.mark.parametrize("kind", CONVERTED)
def test_a_gguf_file_gives_the_same_drafter_as_the_safetensors(saved_pair, kind):
    target, drafter = saved_pair(kind)
    assert_same(described(target, converted_drafter(kind)), described(target, drafter))


@pytest.mark.parametrize("kind", ["MTP", "GLM MTP", "Nemotron-H MTP"])
def test_the_head_inside_a_gguf_model_is_found(saved_pair, kind):
    assert_same(described(converted_drafter(kind), None), described(*saved_pair(kind)))


@pytest.mark.parametrize(("kind", "block"), [("GLM MTP", 2), ("Nemotron-H MTP", 3)])
def test_a_head_in_a_gguf_file_of_its_own_is_found_beside_its_model(saved_pair, tmp_path, kind, block):
    whole = converted_drafter(kind)
    in_blocks = {name for name in gguf_files.read_all(whole)[1] if name.startswith("blk.")}
    in_head = {name for name in in_blocks if name.startswith(f"blk.{block}.")}
    model = gguf_files.changed(whole, tmp_path / "M.gguf", tensors=dict.fromkeys(in_head))
    assert find_drafter(Checkpoint("M", model), None, silent) is None
    gguf_files.changed(whole, tmp_path / "mtp-M.gguf", tensors=dict.fromkeys(in_blocks - in_head))
    assert_same(described(model, None), described(*saved_pair(kind)))


def test_a_nemotron_head_of_other_layers_is_refused(copied):
    with pytest.raises(UnsupportedError, match="an MTP head with the layers"):
        described(*copied("Nemotron-H MTP", mtp_layers_block_type=["mamba", "moe"]))


def test_a_gguf_model_may_take_its_head_from_the_original_checkpoint(saved_pair):
    original = saved_pair("MTP").target
    assert_same(described(converted_drafter("MTP"), original), described(original, None))


def test_dspark_in_its_own_format(copied, saved_pair):
    target, folder = copied("DSpark")
    old = json.loads((folder / "config.json").read_text())
    own = {key: old[key] for key in ("block_size", "mask_token_id", "markov_rank", "draft_vocab_size")}
    own |= {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [0, 1, 2]}
    (folder / "config.json").write_text(json.dumps(old["transformer_layer_config"] | own))
    assert_same(described(target, folder), described(*saved_pair("DSpark")))


def test_eagle3_as_its_authors_publish_it(copied, saved_pair):
    target, folder = copied("original EAGLE-3")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    drafter = described(target, folder)
    assert [tap.layers for tap in drafter.taps.taps] == [2, 4, 5]
    assert_same(drafter, described(*saved_pair("original EAGLE-3")))
    del drafter  # It has the file mapped.
    (folder / "pytorch_model.bin").unlink()
    (folder / "pytorch_model.bin").write_bytes(b"cut short")
    with pytest.raises(LoadError, match=r"Can't read the pytorch_model\.bin"):
        described(target, folder)


def test_layer_ids_under_eagle_config_are_one_lower(copied):
    drafter = described(*copied("original EAGLE-3", eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}))
    assert [tap.layers for tap in drafter.taps.taps] == [1, 3, 7]


def test_a_copy_of_the_targets_embedding_is_not_kept(copied):
    target, folder = copied("EAGLE-3")
    embedding = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    change_tensors(folder, lambda tensors: tensors | {"embed_tokens.weight": embedding})
    _, model, drafter = describe_pair((target, folder))
    assert drafter.model.embedding is model.embedding


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("from_gguf", [False, True])
def test_a_drafter_is_quantized_with_its_target(saved_pair, kind, from_gguf):
    target, folder = saved_pair(kind)
    drafter = described(target, converted_drafter(kind) if from_gguf else folder, "q4_0")
    assert {each.query.matrix.format for each in drafter.model.find(Attention)} == {Q4_0}
    assert drafter.model.head.format == Q8_0


@pytest.mark.parametrize("kind", ["draft model", "MTP with experts", "assistant", "DSpark", "EAGLE-3"])
def test_a_quantized_gguf_drafter_stays_as_it_is(saved_pair, tmp_path, kind):
    target, folder = saved_pair(kind)
    file = gguf_files.quantized(converted_drafter(kind), tmp_path / "drafter.gguf", "Q8_0")
    ours, original = (
        described(target, *each).model.find(Attention)[0].query.matrix for each in ([file, "q4_0"], [folder])
    )
    assert ours.format.name == "Q8_0"
    torch.testing.assert_close(ours.floats(), original.floats(), atol=0.005, rtol=0)


@pytest.mark.parametrize("kind", ["MTP", "DFlash", "original EAGLE-3"])
def test_a_head_in_a_packed_format(saved_pair, tmp_path, kind):
    target, drafter = saved_pair(kind)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32}
    packing.pack_model(drafter or target, tmp_path, packing.awq, settings, lambda name: "o_proj." in name)
    pair = (target, tmp_path / "packed") if drafter else (tmp_path / "packed", None)
    assert {each.output.matrix.format.bits for each in described(*pair).model.find(Attention)} == {4}


@pytest.mark.parametrize(
    ("kind", "other", "fault"),
    [
        ("DFlash", "original EAGLE-3", "for a model of 4 layers, and this one has 8"),
        ("DSpark", "draft model", "reads the state after 3 layers, and the model has 2"),
        ("EAGLE-3", "unpadded draft model", "a vocabulary of 259 tokens, and the model has 272"),
        ("MTP", "DFlash", "for a model of 3 layers, and this one has 4"),
        ("assistant", "DFlash", "a layer with sliding attention, and the model has none"),
        ("assistant", "unified assistant", "full layers read 2 KV heads of size 16, and the model's have 1 KV heads"),
    ],
)
def test_a_head_for_another_model_is_refused(saved_pair, kind, other, fault):
    target, drafter = saved_pair(kind)
    with pytest.raises(LoadError, match=f"doesn't fit the model: .*{fault}"):
        described(saved_pair(other).target, drafter or target)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_head_for_another_width_is_refused(saved_pair, tiny, kind):
    target, drafter = saved_pair(kind)
    for files in (drafter or target, converted_drafter(kind)):
        with pytest.raises(LoadError, match="hidden states of width 64, and the model's have 72"):
            described(tiny(), files)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("draft model", "model.layers.1.mlp.up_proj.weight"),
        ("MTP", "mtp.fc.weight"),
        ("assistant", "post_projection.weight"),
        ("DFlash", "hidden_norm.weight"),
        ("gated DSpark", "markov_head.gate_proj.bias"),
        ("original EAGLE-3", "midlayer.self_attn.q_proj.weight"),
    ],
)
def test_a_tensor_that_is_misshapen_or_missing_is_named(copied, kind, name):
    target, folder = copied(kind)
    change_tensors(folder, lambda tensors: tensors | {name: tensors[name][1:]})
    with pytest.raises(LoadError, match=f"{name} has the shape"):
        described(target, folder)
    change_tensors(folder, lambda tensors: {key: each for key, each in tensors.items() if key != name})
    with pytest.raises(LoadError, match=f"{name} is missing"):
        described(target, folder)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda d2t: {}, "drafts 160 of the 259 tokens, and d2t is missing"),
        (lambda d2t: {"d2t": d2t + 300}, "d2t has the token 3.., and the model has 259"),
        (lambda d2t: {"d2t": -torch.arange(160)}, "a token of its own"),
        (lambda d2t: {"d2t": d2t[1:]}, r"lm_head.weight has the shape \(160, 64\), not \(159, 64\)"),
        (lambda d2t: {"d2t": d2t.float()}, "must have integers"),
    ],
)
def test_a_wrong_d2t_is_refused(copied, change, fault):
    target, folder = copied("EAGLE-3")
    change_tensors(folder, lambda tensors: change(tensors.pop("d2t")) | tensors)
    with pytest.raises(LoadError, match=fault):
        described(target, folder)


@pytest.mark.parametrize(
    ("kind", "settings", "error", "message"),
    [
        ("DFlash", {"architectures": ["DFlash2DraftModel"]}, UnsupportedError, "DFlash2"),
        ("DFlash", {"conv_kernel_size": 2}, UnsupportedError, "DFlash2"),
        ("DFlash", {"num_hidden_layers": 1}, UnsupportedError, "the tensor 'layers.1"),
        ("DFlash", {"quantization_config": {"quant_method": "hqq"}}, UnsupportedError, "hqq quantization"),
        ("DFlash", {"dflash_config": {"target_layer_ids": [0, 1, 2]}}, LoadError, "mask_token_id must be"),
        ("DFlash", {"block_size": 1}, LoadError, "leaves nothing to guess"),
        ("DFlash", {"num_key_value_heads": 3}, LoadError, "4 heads can't share 3"),
        ("sliding DFlash", {"sliding_window": -1}, LoadError, "can't hold -1 tokens"),
        ("DSpark", {"speculators_model_type": "dflash2"}, UnsupportedError, "DFlash2"),
        ("DSpark", {"speculators_model_type": "xpress"}, UnsupportedError, "the type 'xpress'"),
        ("DSpark", {"markov_head_type": "rnn"}, UnsupportedError, "DSpark's rnn head"),
        ("DSpark", {"mask_token_id": 259}, LoadError, "its mask token is 259"),
        ("DSpark", {"aux_hidden_state_layer_ids": [1, 2]}, LoadError, "fc.weight has the shape"),
        ("DSpark", {"aux_hidden_state_layer_ids": "123"}, LoadError, "a list of whole numbers"),
        ("EAGLE-3", {"speculators_model_type": "eagle"}, UnsupportedError, "EAGLE-1 or EAGLE-2"),
        ("EAGLE-3", {"transformer_layer_config": {}}, LoadError, "makes no sense.*vocab_size"),
    ],
)
def test_other_designs_and_senseless_settings_are_refused(copied, kind, settings, error, message):
    with pytest.raises(error, match=message):
        described(*copied(kind, **settings))


@pytest.mark.parametrize(
    ("metadata", "tensors", "error", "message"),
    [
        ({"dflash.selector_rank": 8}, {}, UnsupportedError, "DFlash2"),
        ({}, {"joint_proj.weight": (np.ones((2, 2), np.float32), "F32")}, UnsupportedError, "DSpark's rnn head"),
        ({}, {"blk.0.attn_sinks.weight": (np.ones(4, np.float32), "F32")}, UnsupportedError, "blk.0.attn_sinks"),
        ({"dflash.target_layers": None}, {}, LoadError, "has no dflash.target_layers"),
        ({"dflash.block_count": "two"}, {}, LoadError, "metadata of .* makes no sense"),
        ({}, {"fc.weight": None}, LoadError, "fc.weight is missing"),
        ({"tokenizer.ggml.tokens": [f"t{n}" for n in range(259)]}, {}, LoadError, "token 3 is 't3' in it"),
    ],
)
def test_a_wrong_gguf_head_is_refused(saved_pair, tmp_path, metadata, tensors, error, message):
    file = gguf_files.changed(converted_drafter("DSpark"), tmp_path / "head.gguf", metadata, tensors)
    with pytest.raises(error, match=message):
        described(saved_pair("DSpark").target, file)


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "granite4", "nemotron-h"])
def test_a_recurrent_draft_model_is_refused(tiny, family):
    with pytest.raises(UnsupportedError, match="a draft model with recurrent layers"):
        described(tiny(), tiny(family))


def test_a_draft_model_needs_the_same_ordinary_tokens_but_may_add_others(copied, saved_pair):
    target, folder = copied("draft model")
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_start|>", "<|start|>"))
    assert described(target, folder).kind == "draft model"
    with pytest.raises(LoadError, match="token 259 is missing in it, and 'Ġw259' in the model"):
        described(saved_pair("draft model", "tokens").target, folder)
    content = json.loads(file.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(content))
    with pytest.raises(LoadError, match=r"token \d+ is 'b' in it, and 'a' in the model"):
        described(target, folder)


def test_a_model_without_its_heads_tensors_has_no_drafter(copied):
    _, folder = copied("MTP")
    change_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if "mtp" not in name})
    assert find_drafter(Checkpoint("tuned", folder), None, silent) is None


@pytest.mark.parametrize("kind", ["MTP with experts", "assistant", "DFlash", "EAGLE-3"])
def test_a_heads_gguf_file_is_not_served_as_a_model(kind):
    with pytest.raises(LoadError, match=r"is the file of a drafter.*--draft-model"):
        Checkpoint("head", converted_drafter(kind))
