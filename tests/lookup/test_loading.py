import shutil

import pytest
import torch

from lookup import EngineOptions, LoadError, host
from lookup.runners import memory, select


@pytest.fixture
def model_copy(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "can't read the config.json"),
        ("model.safetensors", b"truncated", "damaged"),
        ("model.safetensors", None, "can't load"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_missing_or_damaged_file_is_named(start_engine, model_copy, file, content, message):
    (model_copy / file).unlink()
    if content:
        (model_copy / file).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        start_engine(model_copy)


@pytest.mark.parametrize("runner", ["cpu", "transformers"])
def test_a_model_that_does_not_fit_is_refused_before_it_loads(start_engine, monkeypatch, runner):
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    with pytest.raises(LoadError, match=r"doesn't fit.*smaller model"):
        start_engine(runner=runner)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_gib": 1e6}, "Lower --kv-cache-gib"),
        ({"kv_cache_gib": 0}, "Raise --kv-cache-gib"),
        ({"max_model_len": 513}, "context of 512 tokens"),
        ({"max_model_len": 500, "kv_cache_gib": 2**-14}, "fewer than --max-model-len 500"),
        ({"chat_template": "{% if %}"}, "not valid Jinja, at line 1"),
        ({"runner": "cuda"}, "can't run on the device cpu"),
    ],
)
def test_an_impossible_option_names_its_remedy(start_engine, options, message):
    with pytest.raises(LoadError, match=message):
        start_engine(**options)


def test_options_check_themselves():
    with pytest.raises(LoadError, match="speculation must be one of auto, lookup, drafter, classic, off"):
        EngineOptions(speculation="fast")


def test_a_small_pool_shortens_the_default_context(start_engine, caplog):
    status = start_engine(kv_cache_gib=2**-14).status()
    assert status.max_model_len == status.kv_slots < 512
    assert "raise --kv-cache-gib" in caplog.text


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "110000 100000", "memory.high": "1"}),
        ("0::/", {"cpu.max": "1 1", "memory.max": str(2**40), "memory.current": str(2**40), "memory.stat": "anon 1"}),
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000", "pod/app/memory.max": "1"}),
        (
            "4:memory:/\n1:cpu,cpuacct:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1",
            },
        ),
    ],
)
def test_cgroup_limits_bind(monkeypatch, tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert (host.usable_cores(), host.available_memory()) == (1, 0)


@pytest.mark.parametrize("file", ["tokenizer.model", "tekken.json"])
def test_a_tokenizer_in_another_form_gets_advice_that_helps(start_engine, model_copy, file):
    (model_copy / "tokenizer.json").rename(model_copy / file)
    with pytest.raises(LoadError, match=r"Put (a|its) tokenizer\.json"):
        start_engine(model_copy)


def test_a_driver_that_is_too_old_is_named(monkeypatch, tmp_path, caplog):
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024")
    monkeypatch.setattr(select, "DRIVER_VERSION", tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert select.resolve_device("auto", "auto").type == "cpu" and "550.54, and this torch needs 580" in caplog.text
    with pytest.raises(LoadError, match="Update the driver"):
        select.resolve_device("cuda:99", "auto")


def test_apple_silicon_gets_the_cpu_runner(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert select.resolve_device("auto", "auto").type == "cpu"
