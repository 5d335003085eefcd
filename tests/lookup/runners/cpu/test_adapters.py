import dataclasses

import pytest
import torch

from lookup import EngineOptions, LoadError
from lookup.engine.builder import open_model
from lookup.models.spec import LowRank
from lookup.progress import silent
from lookup.runners import memory
from lookup.runners.base import NO_ADAPTER
from lookup.runners.select import load_runner
from tests.support.adapters import adapted_reference, save_tiny_adapter
from tests.support.batches import Driver, open_runner, random_tokens
from tests.support.models import reference_logits, save_tiny_model
from tests.support.operations import rounded_to_bytes
from tests.support.plain_model import PlainModel

CLOSE = {"atol": 3e-4, "rtol": 1e-4}
UNEVEN = {"use_rslora": True, "rank_pattern": {"v_proj": 7, r"layers\.1\..*": 19}, "alpha_pattern": {"o_proj": 3}}


class WithAdapters:
    """Stands in for a runner, and gives each batch's segments these adapters."""

    def __init__(self, runner, *adapters):
        self.pool_size, self._runner, self._adapters = runner.pool_size, runner, adapters

    def logits(self, batch):
        segments = tuple(s._replace(adapter=a) for s, a in zip(batch.segments, self._adapters, strict=True))
        return self._runner.logits(dataclasses.replace(batch, segments=segments))


def open_adapted(folder, adapters, runner="cpu", **options):
    opened = open_model(str(folder), EngineOptions(device="cpu", max_num_seqs=8, **options), silent)
    return load_runner(runner, *opened, silent, adapters={path.name: path for path in adapters})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama-biased", UNEVEN),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "dtype": torch.float16}),
        ("phi3", {"lora_alpha": 5, "dtype": torch.bfloat16}),
        ("gemma3", UNEVEN),
        ("gemma4", {}),
        ("qwen3.5", {"dtype": torch.bfloat16}),
        ("qwen3.5-moe", {}),
        ("lfm2", {}),
        ("nemotron-h-moe", {}),
    ],
)
def test_logits_match_peft(tiny, tmp_path, name, settings):
    adapter = save_tiny_adapter(tiny(name), tmp_path / "tuned", **settings)
    runner = open_adapted(tiny(name), [adapter])
    assert runner.adapters == ("tuned",)
    tokens = random_tokens(30)
    expected = reference_logits(adapted_reference(tiny(name), adapter), tokens)
    for chunk in (1, 23):
        torch.testing.assert_close(Driver(WithAdapters(runner, 0)).feed(tokens, chunk)[0], expected, **CLOSE)
    assert not torch.allclose(Driver(runner).feed(tokens, 30)[0], expected, atol=0.01)


@pytest.mark.parametrize("quantization", [None, "q4_0"])
def test_logits_are_bit_identical_whichever_adapters_share_the_batch(tmp_path, quantization):
    base = save_tiny_model(tmp_path / "base", "llama", settings={"hidden_size": 96, "intermediate_size": 160})
    adapters = [
        save_tiny_adapter(base, tmp_path / "a", dtype=torch.bfloat16, r=16),
        save_tiny_adapter(base, tmp_path / "b", **UNEVEN),
        save_tiny_adapter(base, tmp_path / "c", dtype=torch.float16, target_modules=["k_proj", "up_proj"], r=1),
    ]
    options = {"quantization": quantization, "threads": 3}
    shared = open_adapted(base, adapters, **options)
    alone = [open_adapted(base, [each], **options) for each in adapters]
    tokens = random_tokens(11)
    expected = {number: Driver(WithAdapters(runner, 0)).feed(tokens, 1)[0] for number, runner in enumerate(alone)}
    expected[NO_ADAPTER] = Driver(open_runner(base, "cpu", **options)).feed(tokens, 1)[0]

    for chosen, lengths in [((1, NO_ADAPTER, 0, 2, 1, 0), (11, 5, 1, 7, 2, 10)), ((2, NO_ADAPTER), (1, 1))]:
        results = Driver(WithAdapters(shared, *chosen)).step(*(([], tokens[:length]) for length in lengths))
        for adapter, (logits, _) in zip(chosen, results, strict=True):
            assert torch.equal(logits, expected[adapter][: len(logits)])
    [(drafted, _)] = Driver(WithAdapters(shared, 1)).step(([], [*tokens[:2], 9, *tokens[2:4]], [-1, 0, 1, 1, 3]))
    assert torch.equal(drafted[[0, 1, 3, 4]], expected[1][:4])

    if quantization:  # An activation that lies between two levels may round either way.
        for term in shared.forward.model.find(LowRank):  # On such a base, the runner narrows an fp32 adapter.
            for half in (term.down, term.up):
                half.copy_(half.bfloat16())
        plain = PlainModel(shared.forward.model, rounded_to_bytes, lambda x: x.half().float()).logits(tokens, adapter=1)
        errors = (expected[1] - plain).norm(dim=1) / plain.norm(dim=1)
        assert errors.min() < 1e-5 and errors.max() < 0.05


def test_the_transformers_runner_refuses_an_adapter_by_name(tiny, tmp_path):
    for name, runner in [("llama", "transformers"), ("gpt2", "auto")]:
        with pytest.raises(LoadError, match="The adapter sql needs the cpu or the cuda runner"):
            open_adapted(tiny(name), [tmp_path / "sql"], runner)


def test_adapters_count_towards_the_memory_that_is_needed(tiny, tmp_path, monkeypatch):
    adapter = save_tiny_adapter(tiny(), tmp_path / "large", r=256)
    size = (adapter / "adapter_model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "free_memory", lambda device: size)
    with pytest.raises(LoadError, match="The adapters don't fit"):
        open_adapted(tiny(), [adapter])
