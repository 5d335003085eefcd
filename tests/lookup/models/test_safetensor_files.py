import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.loading import write_model
from lookup.models import safetensor_files
from lookup.models.checkpoint import Checkpoint
from lookup.models.packed import scheme
from tests.support.batches import open_runner
from tests.support.folders import change_json


def test_a_header_is_parsed_once_and_the_other_work_grows_as_the_tensors_do(tmp_path, monkeypatch):
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.update([name]) or function(*arguments))

    count(safetensor_files, "safe_open")
    count(safetensor_files.StoredTensor, "read")
    count(scheme, "_found")
    work = []
    for layers in (1, 10):
        folder = tmp_path / str(layers)
        write_model(folder, layers, experts=4)
        each = {name: {"group_size": 32} for name in load_file(folder / "model.safetensors")}
        change_json(folder / "config.json", quantization_config={"quant_method": "gptq", "dynamic": each})
        calls.clear()
        open_runner(folder, "cpu").close()
        work.append(calls.copy())
    assert [each["safe_open"] for each in work] == [1, 1]
    assert all(0 < work[1][name] <= 10 * work[0][name] for name in ("read", "_found"))


@pytest.mark.parametrize("model", ["qwen3-moe", "gpt2"])
def test_transformers_gets_all_its_tensors_from_one_mapping(tiny, monkeypatch, model):
    files = []
    mapped = safetensor_files._mapped
    monkeypatch.setattr(safetensor_files, "_mapped", lambda file: files.append(file.name) or mapped(file))
    open_runner(tiny(model), "transformers")
    assert files == ["model.safetensors"]


@pytest.mark.parametrize("padding", [0, 1])
def test_every_type_and_shape_is_read_as_safetensors_reads_it_at_any_alignment(tmp_path, padding):
    write_model(tmp_path, 1, 2)
    types = [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.int8, torch.int64, torch.bool]
    shapes = [(), (0, 3), (5,), (3, 70)]
    tensors = {f"{dtype}{shape}": (9 * torch.rand(shape)).to(dtype) for dtype in types for shape in shapes}
    save_file(tensors, file := tmp_path / "model.safetensors")
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end])).encode().ljust(8192 + padding)
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    stored = Checkpoint("tiny", tmp_path).all_tensors
    assert stored.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert stored[name].read().dtype == tensor.dtype
        assert torch.equal(stored[name].read().double(), tensor.double())
