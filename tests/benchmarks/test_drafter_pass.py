import re

import pytest

from benchmarks import drafter_pass, hybrid, mtp_cost
from tests.support.drafters import save_tiny_pair
from tests.support.models import HYBRID, VOCAB_SIZE
from tests.support.oracles import BLOCK_SIZE


@pytest.mark.parametrize("kind", ["draft model", "assistant", "DSpark"])
def test_a_drafters_passes_are_timed(tmp_path, kind, capsys):
    target, drafter = save_tiny_pair(tmp_path, kind)
    drafter_pass.main([f"--model={target}", f"--draft-model={drafter}", "--rounds=1", "--context=120"])
    sizes = re.findall(r"A pass of (\d+) \| [\d.]+ \|", capsys.readouterr().out)
    assert tuple(map(int, sizes)) == ((BLOCK_SIZE,) if kind == "DSpark" else drafter_pass.NODES)


def test_a_model_with_no_drafter_is_refused(tiny):
    with pytest.raises(SystemExit, match="--draft-model"):
        drafter_pass.main([f"--model={tiny()}"])


def test_the_mtp_heads_share_is_given_in_both_formats(monkeypatch, capsys):
    shape = HYBRID["qwen3.5"][1] | {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "tie_word_embeddings": True}
    monkeypatch.setattr(hybrid, "HYBRID", shape)
    mtp_cost.main(["--rounds=1"])
    assert re.findall(r"(.*): a pass is [\d.]+% of a step", capsys.readouterr().out) == ["16 bits", "q4_0"]
