import copy
import re

import pytest
from typer.testing import CliRunner

from lookup import LoadError
from lookup.runners.cpu.runner import CpuRunner
from lookup_server.cli.main import app
from tests.support.drafters import save_tiny_pair
from tests.support.servers import run_lookup


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments), "--device", "cpu", "--threads", "1"])


@pytest.fixture(autouse=True)
def _logging_left_alone(monkeypatch):
    monkeypatch.setattr("lookup_server.cli.main.configure_logging", lambda: None)


@pytest.mark.parametrize(
    ("model", "flags", "runner"),
    [
        ("qwen3", [], "cpu"),
        ("llama", ["--runner", "Transformers", "--dtype", "bfloat16"], "transformers"),
        ("llama", ["--kv-cache-dtype", "int8"], "cpu"),
        ("gpt2", [], "transformers"),
        ("mamba", [], "transformers"),
    ],
)
def test_it_compares_the_chosen_runner_and_times_steps_of_1_to_128_tokens(tiny, model, flags, runner):
    result = check(tiny(model), *flags)
    assert result.exit_code == 0, result.output
    assert f"the {runner} runner on cpu" in result.stdout and result.stdout.endswith("OK\n")
    sizes = re.findall(r"^ +(\d+) +[\d.]+ +[\d.]+$", result.stdout, re.MULTILINE)
    assert sizes == ["1", "2", "4", "8", "16", "32", "64", "128"]


@pytest.mark.parametrize("flags", [[], ["--quantization", "Q8_0"]])
def test_a_runner_that_lets_a_draft_see_its_siblings_fails(tiny, monkeypatch, flags):
    logits = CpuRunner.logits

    def as_chains(self, batch):
        for segment in batch.segments:
            batch.parents[segment.start : segment.stop] = range(-1, segment.size - 1)
        return logits(self, batch)

    monkeypatch.setattr(CpuRunner, "logits", lambda self, batch: as_chains(self, copy.deepcopy(batch)))
    result = check(tiny(), *flags)
    assert result.exit_code == 1 and "OK" not in result.stdout
    assert "does not match transformers" in result.output and "--runner transformers" in result.output


def test_the_transformers_runner_refuses_an_int8_kv_cache(tiny):
    error = check(tiny(), "--runner", "transformers", "--kv-cache-dtype", "int8").exception
    assert isinstance(error, LoadError) and "not in int8. Leave out --kv-cache-dtype" in str(error)


def test_it_names_the_drafter_and_times_a_pass(tiny):
    result = check(tiny(), "--draft-model", tiny())
    assert result.exit_code == 0, result.output
    assert re.search(rf"{tiny().name} \(draft model\): a pass takes [\d.]+ ms, [\d.]+ x one token", result.stdout)


def test_a_drafter_that_is_not_there_is_refused(tiny, tmp_path):
    error = check(tiny(), "--draft-model", tmp_path / "missing.gguf").exception
    assert isinstance(error, LoadError) and "missing.gguf" in str(error)


def test_a_head_in_the_checkpoint_is_checked_unless_drafters_are_off(tmp_path):
    target, _ = save_tiny_pair(tmp_path, "MTP")
    assert "(MTP): a pass takes" in check(target).stdout
    without = check(target, "--no-drafter").stdout
    assert "a pass takes" not in without and without.endswith("OK\n")


def test_a_runner_that_does_not_suit_the_device_is_refused(tiny):
    result = run_lookup("check", tiny(), "--runner", "cuda", "--device", "cpu")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("lookup: The cuda runner can't run on the device cpu")
