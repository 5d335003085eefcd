"""What a native model's process imports, and what it gives back. Each program has a fresh interpreter."""

import sys
from pathlib import Path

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
