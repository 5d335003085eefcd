import json
import os
import subprocess
import sys

import pytest

from lookup import LoadError
from lookup.models.download import fetch
from lookup.models.gguf.choice import choose_file
from lookup.progress import silent
from tests.support.hub import COMMIT, OLD_COMMIT, mock_hub

SPLIT = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
FILES = ["README.md", "M-Q4_K_M.gguf", "m.iq4_xs.GGUF", "M-UD-Q2_K_XL.gguf", "M-BF16.gguf", "mmproj-F16.gguf", *SPLIT]
# The hub's client reads its address once, so it gets a process of its own.
FETCH = """
import json, sys
from lookup import LoadError
from lookup.models.download import fetch
def outcome(name):
    try:
        name, _, revision = name.partition("@")
        path = fetch(name, lambda *_: None, revision=revision or None)
        return path.name if path.is_dir() else path.read_text()
    except LoadError as error:
        return str(error)
print(json.dumps([outcome(name) for name in sys.argv[1:]]))
"""


def fetched(hub, home, *names, offline=0):
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_HUB_OFFLINE": offline}
    env = os.environ | {name: str(value) for name, value in settings.items()} | {"no_proxy": "127.0.0.1"}
    return json.loads(subprocess.check_output([sys.executable, "-c", FETCH, *names], env=env, timeout=120))


def test_only_the_chosen_file_is_downloaded_and_it_is_found_again_without_the_hub(tmp_path):
    repos = {"a/many": {name: name.encode() for name in FILES}, "a/one": {"only.gguf": b"only"}}
    with mock_hub(repos) as hub:
        names = "a/many:q4_k_m", "a/many:Q8_0", "a/one", "a/many:Q5_K_M", "a/many", "a/none:Q8_0"
        *contents, lacking, unchosen, unknown = fetched(hub, tmp_path, *names)
    assert contents == ["M-Q4_K_M.gguf", SPLIT[0], "only"]
    assert hub.downloads == ["M-Q4_K_M.gguf", *SPLIT, "only.gguf"]
    choices = "Write a/many:NAME, with one of BF16, IQ4_XS, Q4_K_M, Q8_0, UD-Q2_K_XL."
    assert lacking == f"a/many has no Q5_K_M file. {choices}"
    assert unchosen == f"a/many has several GGUF files. {choices}"
    assert unknown.startswith("Can't find a/none")
    *again, absent = fetched(hub, tmp_path, *names[:3], "a/other:Q8_0")
    assert again == contents
    assert "downloading it failed" in absent


SHARDED = {
    "config.json": b"{}",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "model-1.safetensors"}}).encode(),
    "model-1.safetensors": b"weights",
    "notes.txt": b"which transformers does not fetch",
}


def test_a_revision_is_fetched_and_a_copy_with_what_is_needed_serves_offline(tmp_path):
    with mock_hub({"a/b": SHARDED}) as hub:
        *found, unknown = fetched(hub, tmp_path, "a/b", "a/b@old", "a/b@unknown")
        assert found == [COMMIT, OLD_COMMIT] and "Check --revision" in unknown
        for file in tmp_path.rglob("notes.txt"):
            file.unlink()
        next(tmp_path.rglob(f"{OLD_COMMIT}/model-1.safetensors")).unlink()
        whole, broken = fetched(hub, tmp_path, "a/b", "a/b@old", offline=1)
        assert whole == COMMIT and broken.startswith("Can't find a/b")


def test_the_weights_that_an_index_lists_are_downloaded_and_no_others(tmp_path):
    shards = ["layers-0.safetensors", "more/layers-[1].safetensors", "outside.safetensors"]
    index = json.dumps({"weight_map": dict(zip("abc", shards, strict=True))}).encode()
    unwanted = ["model-fp32.safetensors", "consolidated.safetensors", "pytorch_model.bin"]
    repos = {
        "a/shards": {"model.safetensors.index.json": index, **dict.fromkeys(shards + unwanted, b"")},
        "a/loose": dict.fromkeys(["gptq-4bit.safetensors", "consolidated.safetensors"], b""),
        "a/short": {"model.safetensors.index.json": index, shards[0]: b""},
    }
    repos = {name: {"config.json": b"{}"} | {k: v or k.encode() for k, v in own.items()} for name, own in repos.items()}
    with mock_hub(repos) as hub:
        *found, short = fetched(hub, tmp_path, *repos)
        assert sorted(name for name in hub.downloads if "json" not in name) == ["gptq-4bit.safetensors", *shards]
        assert found == fetched(hub, tmp_path, "a/shards", "a/loose", offline=1) == [COMMIT] * 2
        assert short.startswith("a/short lacks more/layers-[1].safetensors, which its index lists")


def test_a_cached_gated_model_serves_without_a_token_when_the_hub_has_moved_on(tmp_path):
    with mock_hub({"a/b": SHARDED, "a/c": SHARDED}) as hub:
        fetched(hub, tmp_path, "a/b")
        hub.commit = "b" * 40
        hub.gated = True
        cached, other = fetched(hub, tmp_path, "a/b", "a/c")
        assert [cached] == fetched(hub, tmp_path, "a/b", offline=1) == [COMMIT] and "is gated" in other


@pytest.mark.parametrize(
    ("wanted", "file"),
    [("IQ4_XS", FILES[2]), ("q2_k_xl", FILES[3]), ("UD-Q2_K_XL", FILES[3]), ("bf16", FILES[4]), (FILES[1], FILES[1])],
)
def test_a_file_is_chosen_by_its_quantization_or_its_name(wanted, file):
    assert choose_file("repo", FILES, wanted) == file


@pytest.mark.parametrize(
    ("names", "wanted", "message"),
    [
        (FILES, "F16", "has no F16 file"),
        (FILES, "Q4_K", "has no Q4_K file"),
        (FILES[:-1], "Q8_0", "00002-of-00002.gguf is missing"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf", "a-Q8_0.gguf"], "Q4_0", r"several Q4_0 files.*a-Q4_0.gguf, b-Q4_0.gguf\.$"),
        (["config.json"], "Q4_0", "has no GGUF files"),
    ],
)
def test_a_choice_that_fits_no_one_file_is_refused(names, wanted, message):
    with pytest.raises(LoadError, match=message):
        choose_file("repo", names, wanted)


def test_a_local_folder_of_gguf_files_is_chosen_from_in_the_same_way(tmp_path):
    (tmp_path / "M-Q4_0.gguf").touch()
    assert fetch(str(tmp_path), silent) == tmp_path / "M-Q4_0.gguf"
    (tmp_path / "M-Q8_0.gguf").touch()
    assert fetch(f"{tmp_path}:Q8_0", silent) == tmp_path / "M-Q8_0.gguf"
    with pytest.raises(LoadError, match=r"There is no file .*M-Q5_0\.gguf"):
        fetch(str(tmp_path / "M-Q5_0.gguf"), silent)


def test_the_weights_of_an_embedder_s_dense_module_are_downloaded_too(tmp_path):
    wanted = ["2_Dense/config.json", "2_Dense/model.safetensors", "config.json", "model.safetensors"]
    with mock_hub({"a/b": {name: json.dumps({name: 1}).encode() for name in [*wanted, "openvino/model.bin"]}}) as hub:
        assert fetched(hub, tmp_path, "a/b") == [COMMIT]
    assert sorted(hub.downloads) == wanted
