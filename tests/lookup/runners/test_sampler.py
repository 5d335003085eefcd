import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lookup.runners import sampler
from lookup.runners.cpu import sampling as cpu_sampling
from lookup.runners.sampler import TokenCounts, token_salts, with_reports
from lookup.runners.sampling import NOT_A_NUMBER, SamplingMetadata, new_token_counts
from lookup.runners.validation.batches import varied_sampling
from tests.support.penalties import sliding_window
from tests.support.statistics import SIGNIFICANCE, p_value

CPU = torch.device("cpu")


def in_torch(logits, sampling):
    return sampler.sample(logits, sampling, TokenCounts(logits.shape[1], CPU))


def compiled(logits, sampling):
    size, tokens, logprobs = logits.shape[1], np.empty(len(logits), np.int32), logits.log_softmax(-1)
    token_counts, masks = (
        TokenCounts(size, CPU),
        np.empty((0, 0), np.int32) if sampling.masks is None else sampling.masks,
    )
    token_counts.open(sampling.opened)
    others = masks, token_salts(size, CPU).numpy(), cpu_sampling.new_scratch(size), tokens
    cpu_sampling.draw(logits.numpy(), sampling.row_params, token_counts.table.numpy(), sampling.counted, *others)
    return with_reports(tokens, logprobs, sampling)


@pytest.fixture(params=[in_torch, compiled])
def sample(request):
    return request.param


def sampling(rows, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0):
    low, high = np.random.default_rng(0).integers(-(2**31), 2**31, (2, rows))
    return SamplingMetadata.of(
        rows, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p, key_low=low, key_high=high
    )


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.5},
        {"top_p": 0.99, "temperature": 2.0},
        {"min_p": 0.1},
        {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_defines(sample, settings):
    logits = scores = 1.5 * noise(1, 300)
    warpers = [TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper]
    for name, warper in zip(["temperature", "top_k", "top_p", "min_p"], warpers, strict=True):
        scores = warper(settings[name])(None, scores) if name in settings else scores
    draws = sample(logits.repeat(20_000, 1), sampling(20_000, **settings)).tokens
    assert p_value(np.bincount(draws, minlength=300), scores.softmax(-1)[0].numpy()) > SIGNIFICANCE


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-6}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_extreme_settings_are_greedy(sample, settings):
    logits = noise(50, 300)
    assert sample(logits.clone(), sampling(50, **settings)).tokens.tolist() == logits.argmax(-1).tolist()


def test_a_row_is_drawn_the_same_alone_and_in_any_batch(sample):
    logits = 3 * noise(60, 1001)
    mixed = sampling(60, [0, 0.7, 2] * 20, [1, 0.3, 0.999, 0.9] * 15, [0, 0, 5, 0, 900] * 12, [0, 0.01] * 30)
    together = sample(logits.clone(), mixed).tokens
    for row in range(60):
        alone = SamplingMetadata(mixed.row_params[row : row + 1])
        assert sample(logits[row : row + 1].clone(), alone).tokens[0] == together[row]


def test_adjustments_steer_the_draw_and_leave_the_logprobs_raw(sample):
    logits = torch.tensor([[3.0, 2, 1, *[-9] * 37]]).repeat(4, 1)

    none = np.empty(0, int)
    adjusted = SamplingMetadata.of(
        4, 2, counts_row=[0, 1, -1, -1], repetition=2, mask=[-1, -1, 0, -1], scored=[-1, -1, -1, 2]
    )
    adjusted.opened = {
        0: new_token_counts(40, [0], none, none, none, []),
        1: new_token_counts(40, none, none, none, [2], [5]),
    }
    adjusted.scores, adjusted.masks = True, np.array([[0, 1 << 3]], np.int32)
    draws, raw = sample(logits.clone(), adjusted), logits[0].log_softmax(-1)
    assert draws.tokens.tolist() == [1, 2, 35, 0]
    np.testing.assert_allclose(draws.logprobs, raw[[1, 2, 35, 2]])
    assert draws.top_tokens.tolist() == [[0, 1]] * 4
    np.testing.assert_allclose(draws.top_logprobs[2], raw[:2])


def test_a_token_that_has_left_the_window_is_not_penalized(sample):
    logits, row_params, expected = sliding_window()
    assert sample(logits, row_params).tokens.tolist() == expected


@pytest.mark.parametrize("size", [5, 272, 9001])
def test_the_compiled_sampler_draws_as_plain_torch_does_in_every_mixture_of_rules(size):
    logits, row_params = 2 * noise(840, size), varied_sampling(840, size)
    assert compiled(logits.clone(), row_params).tokens.tolist() == in_torch(logits, row_params).tokens.tolist()


def test_nan_and_infinity_draw_no_token(sample):
    logits = noise(4, 300)
    logits[0, 299], logits[1, 5], logits[2] = torch.nan, torch.inf, torch.nan
    best = int(logits[3].argmax())
    assert sample(logits, sampling(4, [0, 1, 1, 0], 0.5)).tokens.tolist() == [NOT_A_NUMBER] * 3 + [best]


@pytest.mark.parametrize("vocab_size", [5, 49152, 50257])
def test_the_likeliest_tokens_are_reported_in_order(vocab_size):
    logits = noise(3, vocab_size)
    logits[0, :4] += 9  # several in one block
    draws = in_torch(logits.clone(), SamplingMetadata.of(3, top=8))
    assert draws.top_tokens.tolist() == logits.argsort(descending=True)[:, :8].tolist()
