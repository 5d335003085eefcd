"""Two ranks give one rank's tokens, except at near-ties. With two, speculation and batching still change no bit."""

import contextlib
import logging
import os
import socket
import subprocess
import threading
from multiprocessing.connection import Connection
from types import SimpleNamespace

import pytest

from lookup.models.download import fetch
from lookup.progress import silent
from lookup.runners import memory
from lookup.runners.base import PoolSize
from lookup.runners.parallel import processes, worker
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.proposers.trained import TrainedProposer
from lookup.spec_decode.trained.profile import DrafterCosts
from tests.support.answers import NARROW, answer, answers_together, exact, params
from tests.support.batches import random_tokens
from tests.support.drafters import save_tiny_pair
from tests.support.models import SMOL, save_tiny_model
from tests.support.oracles import oracle_text

NEAR_TIE = 2e-3
QUANTIZED_NEAR_TIE = 0.1  # A last bit can round an activation to another int8.
CONTEXT = 128
PROMPTS = [random_tokens(20, seed) for seed in range(4)]
MODES = "auto", "classic", "off", "off"  # The last two alone overfill the pool.
SETTINGS = {"logit_bias": NARROW, "logprobs": 1, "max_tokens": 50}


class ThreadAsProcess:
    """Runs a worker in this process, which saves the seconds that a new one takes to import torch."""

    pid = os.getpid()

    def __init__(self, command, pass_fds, **settings):
        self._socket = socket.socket(fileno=os.dup(pass_fds[0]))
        self._killed = threading.Event()
        threading.Thread(target=self._serve, args=[Connection(os.dup(pass_fds[0]))], daemon=True).start()

    def _serve(self, connection):
        with connection, contextlib.suppress(EOFError, ConnectionError):
            worker.serve(connection, SimpleNamespace())

    def kill(self):
        if not self._killed.is_set():
            self._socket.shutdown(socket.SHUT_RDWR)
            self._killed.set()

    def wait(self):
        self._killed.wait()
        self._socket.close()
        return 0


@pytest.fixture(autouse=True)
def workers_in_threads(monkeypatch):
    monkeypatch.setattr(processes, "subprocess", SimpleNamespace(Popen=ThreadAsProcess, DEVNULL=subprocess.DEVNULL))
    for module, name in (worker, "follow_rank_zero"), (worker, "release_startup_memory"), (logging, "basicConfig"):
        monkeypatch.setattr(module, name, lambda *_, **__: None)  # These would change the whole process.


@pytest.fixture
def start(start_engine, monkeypatch):
    def cramped(kv_cache_spec, size, options):
        return PoolSize(kv_cache_spec, CONTEXT, states=8 * bool(kv_cache_spec.state_bytes))

    def start_with_ranks(model, size, **options):
        steps = []
        options |= {"max_model_len": CONTEXT, "max_num_seqs": 4, "threads": size, "bigram_table": False}
        engine = start_engine(model, on_step=steps.append, tensor_parallel_size=size, **options)
        engine.steps = steps
        return engine

    monkeypatch.setattr(memory, "divide_pool", cramped)
    return start_with_ranks


def assert_same_except_at_a_near_tie(found, expected, near_tie):
    """Greedy answers may part only where the two tokens are as likely as each other."""
    for ours, theirs in zip(found.tokens, expected.tokens, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=near_tie)
        if ours.id != theirs.id:
            return


def compare(one, two, prompts, near_tie=NEAR_TIE, modes=MODES, **settings):
    requests = [(prompt, params(mode, **settings)) for prompt, mode in zip(prompts, modes, strict=True)]
    together = answers_together(two, requests)
    assert sum(step.preemptions for step in two.steps) > 0
    assert together[0].summary.accepted_tokens > 0
    expected = answers_together(one, [(prompt, params("off", **settings)) for prompt in prompts])
    for ours, theirs in zip(together, expected, strict=True):
        assert_same_except_at_a_near_tie(ours, theirs, near_tie)
    assert exact(together[0]) == exact(answer(two, prompts[0], "off", cache_salt="alone", **settings))
    return together


@pytest.mark.parametrize("name", ["llama-biased", "qwen3.5-moe", "granite4", "nemotron-h-moe"])
def test_dense_experts_and_hybrid_models(start, name):
    compare(start(name, 1), start(name, 2), PROMPTS, **SETTINGS)


def test_a_quantized_model_whose_blocks_divide_unevenly_and_whose_kv_head_is_repeated(start, tmp_path):
    shape = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 160}
    folder = save_tiny_model(tmp_path, "llama", settings=shape | {"initializer_range": 0.08})
    one, two = (start(folder, size, quantization="q4_0") for size in (1, 2))
    compare(one, two, PROMPTS, QUANTIZED_NEAR_TIE, **SETTINGS)


@pytest.mark.parametrize("kind", ["EAGLE-3", "assistant"])
def test_a_trained_drafter_on_rank_0_and_one_on_every_rank(start, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(memory, "divide_pool", lambda spec, *_: PoolSize(spec, CONTEXT, CONTEXT * bool(spec.window)))
    target, drafter = save_tiny_pair(tmp_path, kind, oracle="hidden")
    two = start(target, 2, draft_model=drafter, use_history=False)
    cheap = StepCosts.from_formula(lambda nodes: 0.02 * (1 + nodes / 250), two.runner.drafter.max_nodes)
    two.speculator.proposer(TrainedProposer).set_costs(DrafterCosts(cheap, cheap, 0.0), learns=False)
    prompts = [oracle_text(first, 20) for first in (0, 40, 80, 120)]
    modes = "drafter", "auto", "off", "off"
    drafted, *_ = compare(start(target, 1), two, prompts, modes=modes, logprobs=1, max_tokens=50)
    assert drafted.summary.accepted_tokens > 20


def test_smollm2_135m_whose_three_kv_heads_divide_unevenly(start):
    one, two = (start(fetch(SMOL, silent), size) for size in (1, 2))
    text = "The harbour froze in 1893, and the ferry stayed in port for nine weeks. "
    prompts = [one.tokenizer.encode_fragment(opening + text * 3)[:56] for opening in ("", "Once more: ", "1. ")]
    compare(one, two, prompts, modes=("auto", "off", "off"), logprobs=1, max_tokens=16)
