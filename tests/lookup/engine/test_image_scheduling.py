"""Prompts with pictures, on a runner that hashes all it reads, and a tower that a test can hold up."""

import dataclasses
import queue
import threading

import numpy as np
import pytest
import torch

from lookup import EngineOptions, Failure, LoadError, RequestError
from lookup.engine import builder, image_encoder
from lookup.multimodal.prompt import ImagePrompt, Picture, PromptImage
from tests.support.answers import MODES, Pending, answer, answers_together, params
from tests.support.batches import random_tokens
from tests.support.ledger import LedgerRunner, expected_answer

PLACEHOLDER = 200
PLAIN = {"slots": 4000}
WINDOWS = {"slots": 4000, "window": 20, "window_slots": 2000}
STATES = {"slots": 4000, "states": 20}


def picture(number, size=40):
    """It has as many placeholders as it is wide."""
    return Picture(data=b"", digest=bytes([number]), width=size, height=1, name=f"picture {number}")


def embeddings(each):
    """What the runner reads in place of the placeholders' ids."""
    return 1000 * each.digest[0] + np.arange(each.width)


def text(length, seed=0):
    return [1 + int(token) % 12 for token in random_tokens(length, seed)]


def prompt_of(*parts):
    """As in Qwen, a picture takes fewer RoPE positions than tokens: two, whatever its size."""
    ids, images, positions, following = [], [], [], 0
    for part in parts:
        if isinstance(part, Picture):
            images.append(PromptImage(part, np.arange(len(ids), len(ids) + part.width, dtype=np.int32)))
            ids += [PLACEHOLDER] * part.width
            positions += [(following, following + place % 2, following + 1) for place in range(part.width)]
            following += 2
        else:
            ids += part
            positions += [(following + place,) * 3 for place in range(len(part))]
            following += len(part)
    return ImagePrompt(ids, tuple(images), np.array(positions, np.int32).T)


def expected(prompt, count=40):
    tokens = np.array(prompt)
    for image in prompt.images:
        tokens[image.places] = embeddings(image.picture)
    return expected_answer(tokens.tolist(), count)


class SeeingRunner(LedgerRunner):
    image_levels = 1

    def __init__(self, whole, **pool):
        super().__init__(**pool)
        self.sees_whole_images = whole
        self.batches = []

    def _logits(self, batch):
        tokens = batch.tokens.copy()
        if batch.images:
            tokens[batch.images.nodes] = batch.images.features[0, :, 0].numpy()
        if batch.segments[0].key >= 0:
            assert PLACEHOLDER not in tokens
            self.batches.append(batch)
        return super()._logits(dataclasses.replace(batch, tokens=tokens))


class Tower:
    def __init__(self):
        self.loads = 0
        self.encoded = []
        self.open = threading.Event()
        self.open.set()
        self.started = queue.SimpleQueue()
        self.stopped = queue.SimpleQueue()
        self.errors = {}

    def load(self):
        self.loads += 1
        return self

    def encode(self, each, cancelled, engine_is_busy):
        self.engine_is_busy = engine_is_busy
        self.threads = torch.get_num_threads()
        self.started.put(each)
        while not self.open.wait(0.001):
            if cancelled():
                self.stopped.put(each)
                raise InterruptedError
        if error := self.errors.get(each.digest[0]):
            raise error
        self.encoded.append(each.digest[0])
        return torch.tensor(embeddings(each), dtype=torch.float32).view(1, -1, 1)


@pytest.fixture
def start(start_engine, long_context, monkeypatch):
    runners = []

    def start_seeing(pool=PLAIN, whole=False, **options):
        runners.append(SeeingRunner(whole, **pool))
        tower, steps = Tower(), []
        with monkeypatch.context() as patch:
            patch.setattr(builder, "load_runner", lambda *_, **__: runners[-1])
            patch.setattr(
                builder, "_image_encoder", lambda *_: image_encoder.ImageEncoder(tower.load, options.get("threads", 1))
            )
            engine = start_engine(long_context, on_step=steps.append, **options)
        engine.tower, engine.steps = tower, steps
        return engine

    yield start_seeing
    assert not any(runner.violations for runner in runners)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "pool",
    [PLAIN, {"slots": 620}, {"slots": 700, "window": 20, "window_slots": 175}, {"slots": 700, "states": 9}],
    ids=str,
)
def test_answers_hold_across_chunks_drafts_and_preemptions(start, pool, whole):
    engine = start(pool, whole)
    prompts = [
        prompt_of(text(5 + 30 * (seed % 3)), picture(seed % 4, 150), text(3), picture(9, 50), text(1 + seed, seed))
        for seed in range(6)
    ]
    requests = [(prompt, params(MODES[i % 3], max_tokens=170)) for i, prompt in enumerate(prompts)]
    assert [each.ids for each in answers_together(engine, requests)] == [expected(each, 170) for each in prompts]
    assert sorted(engine.tower.encoded) == [0, 1, 2, 3, 9]
    assert sum(step.images for step in engine.steps) == 12
    assert sum(len(step.image_seconds) for step in engine.steps) == 5
    assert (sum(step.preemptions for step in engine.steps) > 0) == (pool != PLAIN)

    blocks = [np.unique(each.images.last_nodes, return_counts=True)[1] for each in engine.runner.batches if each.images]
    assert (set(np.concatenate(blocks)) == {50, 150}) == whole
    assert (max(len(each.tokens) for each in engine.runner.batches) > engine.scheduler.token_budget) == whole
    engine.close()
    engine.kv_manager.audit()


def test_the_answer_and_its_drafts_go_on_from_the_prompts_highest_rope_position(start):
    engine = start()
    prompt = prompt_of(text(100), picture(1, 60), text(20))
    assert answer(engine, prompt, "auto").summary.draft_tokens
    answered = np.arange(122, 222).reshape(1, -1).repeat(3, axis=0)
    table = np.concatenate([prompt.rope_positions, answered], axis=1)
    for batch in engine.runner.batches:
        np.testing.assert_array_equal(batch.rope_positions, table[:, batch.positions])
    answer(engine, text(10))
    assert engine.runner.batches[-1].rope_positions is None


@pytest.mark.parametrize("mode", ["classic", "auto"])
def test_a_placeholder_is_never_drafted(start, mode):
    """Each token that the answer can have is followed by a picture in the prompt. The runner checks the drafts."""
    prompt = prompt_of(*(part for token in range(1, 14) for part in ([token], picture(token, 4))), [1])
    assert answer(start(), prompt, mode).ids == expected(prompt)


@pytest.mark.parametrize("pool", [PLAIN, WINDOWS, STATES], ids=str)
def test_pictures_of_one_size_share_nothing_and_a_follow_up_encodes_nothing(start, monkeypatch, pool):
    monkeypatch.setattr(image_encoder, "CACHE_BYTES", 0)
    engine = start(pool)
    for number in (1, 2):
        prompt = prompt_of(text(10), picture(number), text(70))
        first = answer(engine, prompt)
        assert first.ids == expected(prompt) and first.summary.cached_tokens <= 10
    follow_up = prompt_of(text(10), picture(2), text(70), first.ids, text(5), picture(3), text(5))
    second = answer(engine, follow_up)
    assert second.ids == expected(follow_up) and second.summary.cached_tokens >= 150
    assert engine.tower.encoded == [1, 2, 3]


def test_features_are_cached_for_their_tenant_within_a_bound(start, monkeypatch):
    monkeypatch.setattr(image_encoder, "CACHE_BYTES", 2 * 40 * 4)
    engine = start(prefix_cache=False)

    def encodes(number, **fields):
        before = len(engine.tower.encoded)
        prompt = prompt_of(text(3), picture(number), text(3))
        assert answer(engine, prompt, max_tokens=2, **fields).ids == expected(prompt, 2)
        return len(engine.tower.encoded) > before

    assert [encodes(1, cache_prompt=False), encodes(1), encodes(1), encodes(1, cache_prompt=False)] == [1, 1, 0, 1]
    assert [encodes(1, cache_salt="other"), encodes(1), encodes(2), encodes(1)] == [1, 0, 1, 0]
    assert encodes(1, cache_salt="other")
    assert engine.tower.loads == 1


def test_a_whole_picture_is_not_resumed_in_its_middle(start):
    engine = start(whole=True)
    prompt = prompt_of(text(10), picture(1))
    assert [answer(engine, prompt).summary.cached_tokens for _ in range(2)] == [0, 10]


@pytest.mark.parametrize("pool", [PLAIN, WINDOWS, STATES], ids=str)
def test_choices_prompt_logprobs_and_a_grammar(start, pool):
    engine = start(pool, whole=True)
    prompt = prompt_of(text(10), picture(1, 300), text(9))
    choices = Pending(engine, prompt, params("auto", n=3, prompt_logprobs=True, cache_prompt=False)).choices()
    assert [each.ids for each in choices] == [expected(prompt)] * 3
    assert [token.id for token in choices[0].outputs[0].prompt_logprobs] == prompt[1:]
    assert engine.tower.encoded == [1]
    assert answer(engine, prompt, "auto", grammar='start: "seen"', ignore_eos=False).text == "seen"


def test_encoding_pauses_no_stream_and_stops_when_its_last_client_leaves(start):
    engine = start()
    assert answer(engine, text(5)).ids and engine.tower.loads == 0
    engine.tower.open.clear()
    first, second = (Pending(engine, prompt_of(text(3, seed), picture(1, 300), text(3)), params()) for seed in (1, 2))
    assert engine.tower.started.get(timeout=60) == picture(1, 300)
    assert answer(engine, text(400)).ids == expected_answer(text(400), 40)
    busy = queue.SimpleQueue()
    engine.submit(text(5), params(max_tokens=1), lambda event: busy.put(engine.tower.engine_is_busy()))
    assert busy.get(timeout=60)

    engine.cancel(first.id)
    assert first.choices()[0].finish_reason == "abort"
    assert answer(engine, text(5)).ids and engine.tower.stopped.empty()
    engine.cancel(second.id)
    assert engine.tower.stopped.get(timeout=60) == picture(1, 300)

    engine.tower.open.set()
    prompt = prompt_of(text(3), picture(1, 300), text(3))
    assert answer(engine, prompt).ids == expected(prompt)


def test_requests_take_turns_at_the_encoder(start):
    engine = start()
    engine.tower.open.clear()
    many = Pending(engine, prompt_of(*(part for n in range(1, 6) for part in (picture(n), [1]))), params())
    one = Pending(engine, prompt_of(picture(9), [1]), params())
    assert answer(engine, text(5)).ids  # By now both have been admitted.
    engine.tower.open.set()
    assert many.choices()[0].ids and one.choices()[0].ids
    assert engine.tower.encoded.index(9) <= 2


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (RequestError("picture 1 is damaged."), Failure(message="picture 1 is damaged.", param="picture 1")),
        (MemoryError("No room"), Failure(message="picture 1 could not be encoded: No room.")),
    ],
)
def test_an_error_fails_only_its_request_and_is_not_cached(start, error, failure):
    engine = start()
    engine.tower.errors[1] = error
    bad, good = (prompt_of(text(50), picture(number), text(3)) for number in (1, 2))
    pending = [Pending(engine, each, params(n=2)) for each in (bad, good)]
    assert pending[0].choices() == failure
    assert pending[1].choices()[1].ids == expected(good)
    engine.tower.errors.clear()
    assert answer(engine, bad).ids == expected(bad)


def test_the_encoder_and_the_engine_keep_their_own_torch_threads(start, monkeypatch):
    monkeypatch.setattr(SeeingRunner, "bind_thread", lambda runner: torch.set_num_threads(1))
    before, counts = torch.get_num_threads(), queue.SimpleQueue()
    engine = start(threads=2)
    engine.submit(prompt_of(picture(1), [1]), params(max_tokens=1), lambda event: counts.put(torch.get_num_threads()))
    assert (counts.get(timeout=60), engine.tower.threads) == (1, 2)
    torch.set_num_threads(before)


def test_closing_stops_the_encoder(start):
    engine = start()
    engine.tower.open.clear()
    pending = Pending(engine, prompt_of(picture(1), [1]), params())
    engine.tower.started.get(timeout=60)
    engine.close()
    assert pending.choices() == Failure(message="The engine is closed.")
    assert not engine.tower.stopped.empty()


def test_prompts_that_cannot_run_are_refused(start, start_ledger):
    engine = start({"slots": 700, "window": 20, "window_slots": 100}, whole=True, max_images=1)
    changed = prompt_of(text(3), picture(1))
    changed.pop()
    for prompt, message in [
        (prompt_of(picture(1), [1], picture(2), [1]), "has 2 images. The limit is 1"),
        (changed, "don't match its images"),
        (prompt_of(text(30), picture(1, 90), [1]), "no room for an image of 90 tokens"),
    ]:
        with pytest.raises(RequestError, match=message):
            answer(engine, prompt)
    miscounted = prompt_of(picture(1), [1])
    miscounted.images = (PromptImage(picture(1, 30), miscounted.images[0].places),)
    assert (
        "40 placeholder tokens, but the vision tower gave 30" in Pending(engine, miscounted, params()).choices().message
    )

    blind = start_ledger(PLAIN)
    assert engine.status().sees_images and not blind.status().sees_images
    with pytest.raises(RequestError, match="takes no images"):
        answer(blind, prompt_of(picture(1), [1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_images": -1}, "max_images must be an integer"),
        ({"mm_processor_kwargs": "{}"}, "mm_processor_kwargs must map"),
        ({"mmproj": "mmproj.gguf", "language_model_only": True}, "contradict"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(LoadError, match=message):
        EngineOptions(**options)
