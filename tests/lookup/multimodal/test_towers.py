"""Each family's placeholders and features against transformers' own processor and model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lookup.errors import LoadError, RequestError
from lookup.models.checkpoint import Checkpoint
from lookup.models.spec import Attention
from lookup.models.tokenizer import load_tokenizer
from lookup.multimodal.pictures import read_picture
from lookup.multimodal.processor import open_processor
from lookup.multimodal.tower import Cancelled, load_tower
from tests.support.models import TEMPLATE, save_tiny_model
from tests.support.vision import (
    OTHER_VISION_MODELS,
    VISION_FAMILIES,
    picture_bytes,
    reference_inputs,
    reference_vision_model,
)

EVERY_MODEL = VISION_FAMILIES + OTHER_VISION_MODELS
PICTURE = read_picture(picture_bytes(0), "the part")


def conversation(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def expand(folder, messages, **kwargs):
    ids = load_tokenizer("tiny", folder).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    pictures = [read_picture(part["image"], "the part") for part in messages[0]["content"] if "image" in part]
    return open_processor("tiny", folder, kwargs=kwargs).expand(ids, pictures)


def tower_of(folder):
    return load_tower(Checkpoint("tiny", folder), open_processor("tiny", folder), torch.device("cpu"), torch.float32)


def edited(source, target, edit):
    shutil.copytree(source, target)
    tensors = load_file(target / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / "model.safetensors")
    return target


@pytest.mark.parametrize("family", EVERY_MODEL)
def test_the_text_model_gets_the_ids_positions_and_features_that_transformers_gives_it(vision_folder, family):
    folder = vision_folder(family)
    sizes = [(40, 28), (17, 90), (3, 3), (300, 40)]
    first, *others = (picture_bytes(seed, size) for seed, size in enumerate(sizes))
    messages = conversation(first, "\nand\n", *others, " differ?")
    prompt = expand(folder, messages)
    inputs = reference_inputs(folder, messages)
    assert prompt == inputs["input_ids"][0].tolist()

    model = reference_vision_model(str(folder))
    given = {}
    hook = model.get_decoder().register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True)
    with hook, torch.inference_mode():
        model(**inputs)
    tower = tower_of(folder)
    features = torch.cat([tower.encode(image.picture, lambda: False) for image in prompt.images], dim=1)
    places = [place for image in prompt.images for place in image.places.tolist()]
    expected = torch.stack([given["inputs_embeds"][0, places], *(given.get("deepstack_visual_embeds") or ())])
    torch.testing.assert_close(features, expected, atol=2e-4, rtol=2e-4)
    if "qwen" in family:
        assert prompt.rope_positions.tolist() == given["position_ids"][-3:, 0].tolist()
    else:
        assert prompt.rope_positions is None
    if family != "qwen2.5-vl":  # Its text model is not a native one.
        assert Checkpoint("tiny", folder).describe().image_levels == len(features)


@pytest.mark.parametrize(
    ("family", "expected"),
    [("gemma3", [True, True]), ("gemma4", [True, False] * 2), ("gemma4-causal", [False] * 4), ("smolvlm", [False] * 2)],
)
def test_which_layers_see_whole_images(vision_folder, family, expected):
    model = Checkpoint("tiny", vision_folder(family)).describe()
    assert [attention.sees_whole_images for attention in model.find(Attention)] == expected


def test_the_processors_template_is_used_where_the_tokenizers_has_no_images(vision_folder, tmp_path):
    folder = shutil.copytree(vision_folder("llava"), tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert load_tokenizer("tiny", folder).chat_template == template


def test_a_model_without_a_tower_or_an_image_processor_has_no_processor(tmp_path):
    for name in ("llama", "gemma3"):
        assert open_processor("tiny", save_tiny_model(tmp_path / name, name)) is None


@pytest.mark.parametrize(
    ("family", "kwargs"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 20}}),
        ("gemma4", {"max_soft_tokens": 140}),
        ("qwen3.5", {"size": {"shortest_edge": 64, "longest_edge": 300}}),
    ],
)
def test_processor_kwargs_mean_what_they_do_in_transformers(vision_folder, family, kwargs):
    messages = conversation(picture_bytes(0))
    prompt = expand(vision_folder(family), messages, **kwargs)
    assert prompt == reference_inputs(vision_folder(family), messages, **kwargs)["input_ids"][0].tolist()


@pytest.mark.parametrize(("family", "setting"), [("smolvlm", "max_pixles"), ("gemma3", "do_pan_and_scan")])
def test_a_setting_that_would_be_ignored_is_refused_at_the_start(vision_folder, family, setting):
    with pytest.raises(LoadError, match=f"--mm-processor-kwargs.*{setting}"):
        open_processor("tiny", vision_folder(family), kwargs={setting: True})


@pytest.mark.parametrize("family", ["qwen3.5", "mistral3"])
def test_a_shape_that_the_model_cannot_take_names_the_part(vision_folder, family):
    with pytest.raises(RequestError, match="the part has 900 by 1 pixels"):
        expand(vision_folder(family), conversation(picture_bytes(0, (900, 1))))


def test_a_template_that_drops_an_image_is_an_error(vision_folder):
    with pytest.raises(RequestError, match="wrote <image> 0 times"):
        open_processor("tiny", vision_folder("smolvlm")).expand([5, 6], [PICTURE])


@pytest.mark.parametrize(
    ("kind", "reason"), [("glm4v", "RoPE"), ("mllama", "cross-attention"), ("paligemma", "image tokens")]
)
def test_an_architecture_that_needs_more_than_embeddings_is_refused_by_name(vision_folder, tmp_path, kind, reason):
    folder = shutil.copytree(vision_folder("llava"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": kind}))
    with pytest.raises(RequestError, match=f"{kind} architecture.*{reason}"):
        expand(folder, conversation(picture_bytes(0)))


def test_encoding_stops_within_a_layer_and_the_tower_still_works(vision_folder):
    tower = tower_of(vision_folder("smolvlm"))
    before = tower.encode(PICTURE, lambda: False)
    answers = iter([False, False, False, True])
    with pytest.raises(Cancelled):
        tower.encode(PICTURE, lambda: next(answers))
    assert torch.equal(tower.encode(PICTURE, lambda: False, engine_is_busy=lambda: True), before)


def test_a_quantized_text_model_leaves_the_tower_as_it_is(vision_folder, tmp_path):
    def to_fp8(tensors):
        for name in [name for name in tensors if "text_model" in name and name.endswith("_proj.weight")]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.ones(1)

    folder = edited(vision_folder("smolvlm"), tmp_path / "model", to_fp8)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    expected = tower_of(vision_folder("smolvlm")).encode(PICTURE, lambda: False)
    assert torch.equal(tower_of(folder).encode(PICTURE, lambda: False), expected)


@pytest.mark.parametrize("fault", ["is missing", "has the wrong shape", "is quantized"])
def test_a_tower_that_is_not_whole_is_refused(vision_folder, tmp_path, fault):
    def spoil(tensors):
        name = "model.connector.modality_projection.proj.weight"
        tensor = tensors.pop(name)
        if fault != "is missing":
            tensors[name] = tensor[1:] if "shape" in fault else tensor.to(torch.float8_e4m3fn)

    with pytest.raises(LoadError, match=fault):
        tower_of(edited(vision_folder("smolvlm"), tmp_path / "model", spoil))
