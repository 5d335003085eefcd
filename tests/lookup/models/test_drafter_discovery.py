import json
import os
import shutil
import subprocess
import sys

import pytest

from lookup.models.checkpoint import Checkpoint
from lookup.models.download import fetch
from lookup.models.drafters.discovery import find_drafter
from lookup.models.gguf.choice import choose_file, drafter_beside
from lookup.progress import silent
from tests.support.converted_drafters import converted_drafter
from tests.support.gguf_files import changed, read_all
from tests.support.hub import OLD_COMMIT, mock_hub

PUBLISHED = ["M-Q4_K_M.gguf", "big/M-BF16.gguf", "mmproj-F16.gguf", "mtp-M-BF16.gguf", "mtp-M-Q8_0.gguf"]
# The hub's client reads its address once, so it gets a process of its own. Halfway, that goes offline.
FIND = """
import json, sys
from huggingface_hub import constants
from lookup.models.checkpoint import Checkpoint
from lookup.models.download import fetch
from lookup.models.drafters.discovery import find_drafter
from lookup.progress import silent
def outcome(model, named, revision):
    target = Checkpoint(model, fetch(model, silent, revision=revision))
    files = find_drafter(target, named, silent, revision)
    return files and [files.describe(target.describe()).kind, files.named, str(files.path)]
online = [outcome(*case) for case in json.loads(sys.argv[1])]
constants.HF_HUB_OFFLINE = True
print(json.dumps([online, [outcome(*case) for case in json.loads(sys.argv[1])]]))
"""


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("M-Q4_K_M.gguf", [], "mtp-M-Q8_0.gguf"),
        ("M-Q4_K_M.gguf", ["mtp-M-Q4_0.gguf", "mtp-M-Q4_K_M.gguf"], "mtp-M-Q4_K_M.gguf"),
        ("M-Q4_K_M.gguf", ["dflash-M-Q4_K_M.gguf", "big/mtp-M-Q4_K_M.gguf"], "mtp-M-Q8_0.gguf"),
        ("big/M-BF16.gguf", [], "mtp-M-BF16.gguf"),
        ("big/M-BF16.gguf", ["big/eagle3-M.gguf"], "big/eagle3-M.gguf"),
        ("N-8B-Q8_0.gguf", ["mtp-N-4B-Q8_0.gguf", "dspark-n-8b-f16.gguf"], "dspark-n-8b-f16.gguf"),
    ],
)
def test_the_nearest_drafter_is_chosen(model, others, expected):
    assert drafter_beside(model, PUBLISHED + others) == expected


def test_a_drafters_file_is_chosen_only_by_its_name_or_where_there_is_no_model():
    assert choose_file("a/b", ["M-Q8_0.gguf", "dflash-M-Q8_0.gguf", "eagle3-M.gguf"], None) == "M-Q8_0.gguf"
    assert choose_file("a/b", PUBLISHED, "BF16") == "big/M-BF16.gguf"
    assert choose_file("a/b", PUBLISHED, "mtp-m-q8_0.gguf") == "mtp-M-Q8_0.gguf"
    assert choose_file("a/b", PUBLISHED[2:], "Q8_0") == "mtp-M-Q8_0.gguf"


def test_a_drafter_beside_a_local_file_is_found(tmp_path):
    shutil.copy(converted_drafter("draft model"), tmp_path / "M-BF16.gguf")

    def found(name):
        return find_drafter(Checkpoint(name, fetch(name, silent)), None, silent)

    assert found(str(tmp_path)) is None
    head = shutil.copy(converted_drafter("DFlash"), tmp_path / "dflash-M-BF16.gguf")
    for name in (str(tmp_path), f"{tmp_path}:BF16", str(tmp_path / "M-BF16.gguf")):
        files = found(name)
        assert (files.name, files.path, files.named) == (head.name, head, False)


def test_only_the_drafter_that_is_used_is_downloaded_and_it_is_found_again_offline(saved_pair, tmp_path):
    whole = converted_drafter("MTP")
    head_names = [name for name in read_all(whole)[1] if name.startswith("blk.3.")]
    bare = changed(whole, tmp_path / "bare.gguf", tensors=dict.fromkeys(head_names)).read_bytes()
    trunk_names = [name for name in read_all(whole)[1] if name.startswith("blk.") and name not in head_names]
    head = changed(whole, tmp_path / "head.gguf", tensors=dict.fromkeys(trunk_names)).read_bytes()
    repos = {
        "a/beside": {"M-Q4_K_M.gguf": bare, "mtp-M-Q8_0.gguf": head, "mtp-M-BF16.gguf": b"unused"},
        "a/inside": {"I.gguf": whole.read_bytes(), "dflash-I.gguf": b"unused"},
        "a/alone": {"A.gguf": bare},
        "a/dspark": {file.name: file.read_bytes() for file in saved_pair("DSpark").drafter.iterdir()},
    }
    local = str(saved_pair("DSpark").target)
    cases = [("a/beside:Q4_K_M", None, "old"), ("a/inside", None, None), ("a/alone", None, None)]
    cases += [(local, "a/dspark", "unknown")]  # The revision is the target's.
    with mock_hub(repos) as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 0}
        env = os.environ | {name: str(value) for name, value in settings.items()} | {"no_proxy": "127.0.0.1"}
        output = subprocess.check_output([sys.executable, "-c", FIND, json.dumps(cases)], env=env, timeout=120)
    online, offline = json.loads(output)
    assert [each and each[:2] for each in online] == [["MTP", False], ["MTP", False], None, ["DSpark", True]]
    assert online[0][2].endswith(f"{OLD_COMMIT}/mtp-M-Q8_0.gguf")
    assert hub.downloads == ["M-Q4_K_M.gguf", "mtp-M-Q8_0.gguf", "I.gguf", "A.gguf", "config.json", "model.safetensors"]
    assert offline == online
