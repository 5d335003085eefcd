"""GGUF models with the mmproj files that llama.cpp's converter wrote for them."""

import shutil

import pytest
import torch

from lookup.errors import LoadError
from lookup.models import download
from lookup.models.checkpoint import Checkpoint
from lookup.models.gguf.choice import mmprojs_beside
from lookup.models.tokenizer import load_tokenizer
from lookup.multimodal.pictures import read_picture
from lookup.multimodal.processor import open_processor
from lookup.multimodal.tower import load_tower
from tests.support import gguf_files
from tests.support.converted import converted
from tests.support.converted_vision import CONVERTED_VISION, converted_mmproj, converted_model, expected, question
from tests.support.vision import picture_bytes

PICTURE = read_picture(picture_bytes(0), "the part")


def features_of(file, processor):
    tower = load_tower(Checkpoint("tiny", file), processor, torch.device("cpu"), torch.float32)
    return tower.encode(PICTURE, lambda: False).numpy()


@pytest.mark.parametrize("family", CONVERTED_VISION)
def test_the_file_beside_a_model_gives_the_originals_placeholders_and_features(family):
    file = converted_model(family)
    original = expected(family)
    processor = open_processor("tiny", file, kwargs=CONVERTED_VISION[family][1])
    ids = load_tokenizer("tiny", file).apply_chat_template(question(), add_generation_prompt=True, return_dict=False)
    prompt = processor.expand(ids, [PICTURE])
    original["prompt"][original["places"]] = prompt[original["places"][0]]  # Gemma 3's own placeholder is dropped.
    assert prompt == original["prompt"].tolist()
    assert prompt.images[0].places.tolist() == original["places"].tolist()
    torch.testing.assert_close(features_of(file, processor), original["features"], atol=2e-4, rtol=2e-4)
    assert Checkpoint("tiny", file).describe().image_levels == len(original["features"])


def test_an_older_file_with_its_mlps_names_swapped(tmp_path):
    original = converted_mmproj("smolvlm")
    tensors = gguf_files.read_all(original)[1]
    swapped = {
        name.replace(old, new): tensor
        for name, tensor in tensors.items()
        for old, new in (("ffn_up", "ffn_down"), ("ffn_down", "ffn_up"))
        if old in name
    }
    older = gguf_files.changed(original, tmp_path / "tower.gguf", tensors=swapped)
    file = converted_model("smolvlm")
    features = features_of(file, open_processor("tiny", file, mmproj=older))
    torch.testing.assert_close(features, expected("smolvlm")["features"], atol=2e-4, rtol=2e-4)


def test_in_a_folder_of_several_models_each_gets_the_file_that_fits_it(tmp_path):
    for number, family in enumerate(("gemma3", "smolvlm")):
        shutil.copy(converted_model(family), tmp_path / f"{family}.gguf")
        shutil.copy(converted_mmproj(family), tmp_path / f"MMPROJ-{number}.gguf")
    shutil.copy(converted("llama3"), tmp_path / "text.gguf")
    assert open_processor("tiny", tmp_path / "gemma3.gguf").family.settings.model_type == "gemma3"
    assert open_processor("tiny", tmp_path / "smolvlm.gguf").family.settings.model_type == "idefics3"
    assert open_processor("tiny", tmp_path / "text.gguf") is None


def test_the_nearest_name_comes_first_and_then_16_bits():
    names = ["mmproj-b-F16.gguf", "mmproj-a-Q8_0.gguf", "mmproj-a-F32.gguf", "mmproj-a-BF16.gguf", "x/mmproj-a.gguf"]
    assert mmprojs_beside("Q4/a-Q4_0.gguf", names) == [names[3], names[1], names[2], names[0]]


@pytest.mark.parametrize(
    ("mmproj", "fault"),
    [
        ("absent.gguf", "There is no file"),
        (converted_model("smolvlm"), "not an mmproj file"),
        (converted_mmproj("gemma3"), "made for another model"),
    ],
)
def test_a_named_file_that_does_not_fit_is_refused(mmproj, fault):
    with pytest.raises(LoadError, match=fault):
        open_processor("tiny", converted_model("smolvlm"), mmproj=mmproj)


def test_the_hubs_file_is_downloaded_once(tmp_path, monkeypatch):
    repo = {"tiny-BF16.gguf": converted_model("smolvlm"), "mmproj-F32.gguf": converted_mmproj("smolvlm")}
    snapshot = tmp_path / "models--owner--tiny/snapshots/commit"
    snapshot.mkdir(parents=True)
    downloads = []

    def hub_download(name, file, revision):
        downloads.append((name, file, revision))
        return shutil.copy(repo[file], snapshot / file)

    monkeypatch.setattr(download, "_hub_files", lambda name, revision: list(repo))
    monkeypatch.setattr(download, "hf_hub_download", hub_download)
    file = shutil.copy(repo["tiny-BF16.gguf"], snapshot / "tiny-BF16.gguf")
    for _ in range(2):
        assert open_processor("owner/tiny:BF16", file).family.settings.model_type == "idefics3"
    assert downloads == [("owner/tiny", "mmproj-F32.gguf", "commit")]
