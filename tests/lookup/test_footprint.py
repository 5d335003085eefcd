"""What a native model's process imports, and what it gives back. Each program has a fresh interpreter."""

import sys
from pathlib import Path

import pytest

from lookup import footprint
from tests.support.programs import run

GGUF_FILES = sorted((Path(__file__).parents[1] / "data/gguf").glob("*.gguf"))

NATIVE_START = """
import sys
from pathlib import Path

from lookup import Engine, EngineOptions, SamplingParams
from lookup.footprint import release_startup_memory
from lookup.models.checkpoint import Checkpoint
from lookup.models.tokenizer import load_tokenizer

HEAVY = {
    "sympy", "triton", "torch._dynamo", "torch.distributed.tensor",
    "transformers.activations", "transformers.core_model_loading", "transformers.modeling_utils",
}
for path in map(Path, sys.argv[1:]):
    Checkpoint(path.name, path).describe()
    load_tokenizer(path.name, path)
    assert not HEAVY & set(sys.modules), (path, HEAVY & set(sys.modules))

with Engine(sys.argv[1], EngineOptions(device="cpu", bigram_table=False)) as engine:
    prompt = engine.render([{"role": "user", "content": "Hello"}])

    def answer():
        outputs = engine.generate(prompt, SamplingParams(max_tokens=8, temperature=0))
        return [token.id for output in outputs for token in output.tokens]

    before = answer()
    release_startup_memory()
    assert before and answer() == before
assert not HEAVY & set(sys.modules), HEAVY & set(sys.modules)

# What was put off is still there for whoever asks.
from transformers.utils import type_validators

assert "silu" in type_validators.ACT2FN and "none" not in type_validators.ACT2FN
from transformers.activations import ACT2FN, SiLUActivation

assert list(type_validators.ACT2FN) == list(ACT2FN) and len(type_validators.ACT2FN) == len(ACT2FN)
assert isinstance(type_validators.ACT2FN["silu"], SiLUActivation)
"""


def test_a_native_model_needs_no_modelling_code_and_answers_the_same_after_the_release(tiny):
    assert GGUF_FILES
    run(sys.executable, "-c", NATIVE_START, tiny(), tiny("gemma4"), tiny("qwen3.5"), *GGUF_FILES)


def mapping(addresses, permissions, file, anonymous=0, swap=0):
    fields = f"Rss:    64 kB\nAnonymous:    {anonymous} kB\nSwap:    {swap} kB\nVmFlags: rd mr mw me\n"
    return f"{addresses} {permissions} 00000000 fe:00 12    {file}\n{fields}"


def test_only_library_pages_that_the_file_can_restore_are_released(tmp_path, monkeypatch):
    mappings = [
        mapping("1000-2000", "r-xp", "/lib/code.so"),
        mapping("2000-3000", "r--p", "/my libraries/constants.so.1.0"),
        mapping("3000-4000", "r--p", "/lib/relocated.so", anonymous=40),
        mapping("4000-5000", "r--p", "/lib/relocated_and_swapped.so", swap=40),
        mapping("5000-6000", "rw-p", "/lib/variables.so"),
        mapping("6000-7000", "r-xp", ""),  # compiled kernels
        mapping("7000-8000", "r--p", "/models/weights.gguf"),
    ]
    monkeypatch.setattr(footprint, "MAPPINGS", tmp_path / "smaps")
    assert not list(footprint._clean_library_ranges())
    footprint.MAPPINGS.write_text("".join(mappings))
    assert list(footprint._clean_library_ranges()) == [(0x1000, 0x2000), (0x2000, 0x3000)]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_this_system_lists_its_libraries_in_the_form_that_is_read():
    assert list(footprint._clean_library_ranges())
