import re
import time
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import hybrid
from benchmarks.host import __main__ as host
from benchmarks.host import load
from benchmarks.host.load import Case
from tests.support.models import HYBRID, VOCAB_SIZE


def rows(capsys):
    """The tables' figures, by the first cell of their row."""
    lines = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    return {name: [float(cell) for cell in cells] for name, *cells in lines if cells and re.match(r"\d", cells[0])}


def test_the_hybrid_and_the_dense_shape_have_the_published_size():
    for shape in (hybrid.HYBRID, hybrid.DENSE):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **shape))
        assert model.num_parameters() == pytest.approx(752.4e6, rel=0.002)


def test_every_part_of_the_hybrid_benchmark_reports(tiny, tmp_path, monkeypatch, capsys):
    shape = HYBRID["qwen3.5"][1] | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 2048}
    monkeypatch.setattr(hybrid, "HYBRID", shape)
    monkeypatch.setattr(hybrid, "DENSE", shape | {"layer_types": ["full_attention"] * 3})
    monkeypatch.setattr(hybrid, "TOKENIZER", tiny())
    tests = [(1000, 0, 5), (0, 32, 3), (1000, 0, 7), (0, 32, 2)]
    report = ",".join(f'{{"n_prompt": {prompt}, "n_gen": {gen}, "avg_ts": {rate}}}' for prompt, gen, rate in tests)
    (program := tmp_path / "llama-bench").write_text(f"#!/bin/sh\necho '[{report}]'\n")
    program.chmod(0o755)
    for part in ("make", "steps", "peer", "forced"):
        hybrid.main([part, str(tmp_path / "model"), "--rounds=1", f"--llama-bench={program}", f"--gguf={program}"])
    found = rows(capsys)
    assert found["none"][2:] == [1, 1, 1] and len(found["tree of 7"]) == 5
    assert (found["A prompt of 1000"][1], found["One-token steps"][1]) == (7, 3)
    assert found["edit"][2] > 1.5 and found["nothing to copy"][2] < 1.1


def test_the_simulated_device_gives_answers_that_can_be_drafted(monkeypatch, capsys):
    def rates_by_the_devices_clock(endpoint, case, seconds):
        """The measurement then covers the same number of steps, however slow the machine is."""

        def device_seconds():
            return endpoint.metrics()["lookup_device_busy_seconds_total"]

        monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=device_seconds, sleep=time.sleep))
        started = time.perf_counter()
        busy_before = device_seconds()
        rates = load.rates(endpoint, case, seconds)
        assert device_seconds() - busy_before <= time.perf_counter() - started  # It is never over 100% busy.
        return rates

    monkeypatch.setattr(host, "rates", rates_by_the_devices_clock)
    monkeypatch.setattr(host, "CASES", [case := Case(6, 100, 1.05)])
    host.main(["--seconds=3"])
    busy, _, tokens_per_step = rows(capsys)[case.name]
    assert busy > 0 and tokens_per_step > 1.05
