import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import granite
from tests.support.converted import converted


def test_the_shape_has_the_published_size():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("granitemoehybrid", **granite.SHAPE))
    assert model.num_parameters() == pytest.approx(340e6, rel=0.002)


def test_the_race_is_against_the_faster_of_llama_cpps_settings(tmp_path, monkeypatch, capsys):
    shutil.copy(converted("granite4"), tmp_path / "F16.gguf")
    report = json.dumps([{"flash_attn": 0, "avg_ts": 20}, {"flash_attn": 1, "avg_ts": 40}])
    program = tmp_path / "llama-bench"
    program.write_text(f"#!/bin/sh\necho '{report}'\n")
    program.chmod(0o755)
    step_seconds = granite.step_seconds

    def by_the_drafts_size(runner, draft):
        return [0.01 + 0.001 * len(draft) for _ in step_seconds(runner, draft)]

    monkeypatch.setattr(granite, "step_seconds", by_the_drafts_size)
    granite.main(["race", str(tmp_path), "--formats=F16", "--rounds=1", f"--llama-bench={program}"])
    assert "| F16 | 10.0 | 25.0 | 2.50 | 1.70 | 1.70 |" in capsys.readouterr().out


@pytest.mark.parametrize(("part", "message"), [("make", "needs --llama-cpp"), ("race", "Run `make` first")])
def test_a_missing_input_is_named(tmp_path, capsys, part, message):
    with pytest.raises(SystemExit):
        granite.main([part, str(tmp_path)])
    assert message in capsys.readouterr().err
