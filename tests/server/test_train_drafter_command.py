import json
import re

import pytest
from typer.testing import CliRunner

from lookup import LoadError
from lookup.training import run
from lookup.training.texts import Texts
from lookup_server.cli.main import app
from tests.support.models import byte_tokenizer
from tests.support.training import made_up_time


def lookup(*args):
    with made_up_time():
        return CliRunner().invoke(app, ["train-drafter", *map(str, args)], catch_exceptions=False)


def test_it_reads_the_prompts_of_bench_and_ends_with_its_figures(tiny, tmp_path):
    lines = [
        {"prompt": "Plain"},
        {"turns": ["First", "Second"]},
        {"messages": [{"role": "user", "content": "Tool"}], "tools": [{"name": "look", "parameters": {}}]},
    ]
    (prompts := tmp_path / "prompts.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))
    head = tmp_path / "my head"
    output = lookup(tiny(), "--minutes", 0.08, "--prompts", prompts, "--output", head, "--threads", 1).output
    assert re.search(r"first guess is accepted +[\d.]+%", output) and re.search(r"speed-up +[\d.]+x", output)
    assert f"--draft-model '{head}'" in output
    texts = [*Texts(head / "training", "texts"), *Texts(head / "training", "held-out")]
    written = "".join(byte_tokenizer().decode(text.tokens) for text in texts)
    assert "Plain" in written and "Second" in written


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf"])
def test_minutes_must_be_a_time(tiny, minutes):
    with pytest.raises(LoadError, match="--minutes must be a number above 0"):
        lookup(tiny(), "--minutes", minutes)


def test_too_little_time_is_an_error_that_says_so(tiny, tmp_path):
    with pytest.raises(LoadError, match=r"too little time .* more --minutes"):
        lookup(tiny(), "--minutes", 0.0001, "--output", tmp_path)


def test_an_interruption_says_how_to_go_on(tiny, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "train_drafter", interrupted)
    result = lookup(tiny())
    assert result.exit_code == 130 and "The same command goes on" in result.output
