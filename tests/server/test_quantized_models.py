"""The commands on a GGUF file, and the flags of quantization."""

import json
import re

import pytest
from typer.testing import CliRunner

from lookup.progress import silent
from lookup_server.bench.entrant import load_counter
from lookup_server.cli.main import app
from tests.support import gguf_files
from tests.support.answers import MODES, REPETITIVE, answer
from tests.support.asking import create, in_every_mode
from tests.support.converted import converted
from tests.support.models import EOS, save_tiny_model
from tests.support.packing import WIDE
from tests.support.servers import serving

POEM = "Gulls wheel above the quay at dawn, and nets lie drying in the sun."


@pytest.fixture(autouse=True)
def _logging_left_alone(monkeypatch):
    monkeypatch.setattr("lookup_server.cli.main.configure_logging", lambda: None)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return gguf_files.quantized(converted("granite-moe"), tmp_path_factory.mktemp("gguf") / "m-Q4_0.gguf", "Q4_0")


def lookup(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result.output


def test_a_gguf_file_is_served_with_its_own_template_and_stop_token(file):
    with serving(file, "--threads", 1) as server:
        in_every_mode(lambda mode: create(server, mode=mode, extra={"ignore_eos": True}).choices[0].message.content)
        stopped = create(server, "Hi", logit_bias={EOS: 100})
    assert stopped.choices[0].finish_reason == "stop"
    assert stopped.usage.prompt_tokens == len("#user\nHi#\n#assistant\n")


def test_check_compares_with_the_same_weights_as_floats(file):
    output = lookup("check", file, "--device", "cpu", "--threads", 1)
    assert "the cpu runner on cpu, in Q4_0" in output and output.endswith("OK\n")


def test_a_corpus_built_with_a_gguf_file_fits_the_original_too(file, tiny, tmp_path):
    (text := tmp_path / "poem.txt").write_text(POEM)
    lookup("corpus", "build", text, "-o", tmp_path / "corpus", "--model", file)
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": "Write.", "answer": POEM}))
    replay = "replay", chats, "--drafter", "auto", "--corpus", tmp_path / "corpus", "--model"
    ours, original = (re.search(r" auto +\S +([\d.]+)", lookup(*replay, model))[1] for model in (file, tiny()))
    assert float(ours) == float(original) > 2


def test_bench_counts_tokens_with_a_gguf_file(file):
    assert load_counter(str(file), silent)(POEM + "<|im_end|>") == len(POEM) + 1


def test_quantized_weights_halve_the_kv_cache_unless_its_type_is_given(start_engine, tmp_path):
    folder = save_tiny_model(tmp_path, "llama", settings=WIDE)
    settings = [{}, {"quantization": "q4_0"}, {"quantization": "q4_0", "kv_cache_dtype": "float32"}]
    plain, quantized, wide = (start_engine(folder, kv_cache_gib=2**-8, threads=1, **each) for each in settings)
    assert quantized.status().kv_slots == 2 * plain.status().kv_slots == 2 * wide.status().kv_slots
    assert (plain.status().dtype, quantized.status().dtype) == ("bfloat16", "Q4_0")
    answers = [answer(quantized, REPETITIVE, mode).ids for mode in MODES]
    assert answers == [answers[0]] * 3
