import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lookup.runners import sampler
from lookup.runners.cpu import sampling as cpu_sampling
from lookup.runners.sampler import TokenCounts, token_salts, with_logprobs
from lookup.runners.sampling import NOT_A_NUMBER, SamplingMetadata, new_token_counts
from lookup.runners.validation.batches import varied_sampling
from tests.support.penalties import sliding_window
from tests.support.statistics import SIGNIFICANCE, p_value

CPU = torch.device("cpu")


def in_torch(logits, sampling):
    return sampler.sample(logits, sampling, TokenCounts(logits.shape[1], CPU))


def compiled(logits, sampling):
    size = logits.shape[1]
    tokens = np.empty(len(logits), np.int32)
    logprobs = logits.log_softmax(-1)
    token_counts = TokenCounts(size, CPU)
    masks = np.empty((0, 0), np.int32) if sampling.masks is None else sampling.masks
    token_counts.open(sampling.initial_counts)
    salts = token_salts(size, CPU).numpy()
    scratch = cpu_sampling.new_scratch(size)
    table = token_counts.table.numpy()
    cpu_sampling.sample_tokens(
        logits.numpy(), sampling.row_params, table, sampling.count_updates, masks, salts, scratch, tokens
    )
    return with_logprobs(tokens, logprobs, sampling)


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
def test_samples_follow_the_distribution_that_transformers_defines(sample, settings):
    logits = scores = 1.5 * noise(1, 300)
    warpers = [TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper]
    for name, warper in zip(["temperature", "top_k", "top_p", "min_p"], warpers, strict=True):
        scores = warper(settings[name])(None, scores) if name in settings else scores
    tokens = sample(logits.repeat(20_000, 1), sampling(20_000, **settings)).tokens
    assert p_value(np.bincount(tokens, minlength=300), scores.softmax(-1)[0].numpy()) > SIGNIFICANCE


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-6}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_extreme_settings_are_greedy(sample, settings):
    logits = noise(50, 300)
    assert sample(logits.clone(), sampling(50, **settings)).tokens.tolist() == logits.argmax(-1).tolist()


def test_a_row_is_sampled_the_same_alone_and_in_any_batch(sample):
    logits = 3 * noise(60, 1001)
    mixed = sampling(60, [0, 0.7, 2] * 20, [1, 0.3, 0.999, 0.9] * 15, [0, 0, 5, 0, 900] * 12, [0, 0.01] * 30)
    together = sample(logits.clone(), mixed).tokens
    for row in range(60):
        alone = SamplingMetadata(mixed.row_params[row : row + 1])
        assert sample(logits[row : row + 1].clone(), alone).tokens[0] == together[row]


def test_adjustments_steer_the_sample_and_leave_the_logprobs_raw(sample):
    logits = torch.tensor([[3.0, 2, 1, *[-9] * 37]]).repeat(4, 1)

    none = np.empty(0, int)
    adjusted = SamplingMetadata.of(
        4, 2, counts_row=[0, 1, -1, -1], repetition=2, mask=[-1, -1, 0, -1], scored=[-1, -1, -1, 2]
    )
    adjusted.initial_counts = {
        0: new_token_counts(40, [0], none, none, none, []),
        1: new_token_counts(40, none, none, none, [2], [5]),
    }
    adjusted.wants_logprobs = True
    adjusted.masks = np.array([[0, 1 << 3]], np.int32)
    output = sample(logits.clone(), adjusted)
    raw = logits[0].log_softmax(-1)
    assert output.tokens.tolist() == [1, 2, 35, 0]
    np.testing.assert_allclose(output.logprobs, raw[[1, 2, 35, 2]])
    assert output.top_tokens.tolist() == [[0, 1]] * 4
    np.testing.assert_allclose(output.top_logprobs[2], raw[:2])


def test_a_token_that_has_left_the_window_is_not_penalized(sample):
    logits, metadata, expected = sliding_window()
    assert sample(logits, metadata).tokens.tolist() == expected


@pytest.mark.parametrize("size", [5, 272, 9001])
def test_the_compiled_sampler_matches_the_reference_in_every_mixture_of_parameters(size):
    logits = 2 * noise(840, size)
    metadata = varied_sampling(840, size)
    assert compiled(logits.clone(), metadata).tokens.tolist() == in_torch(logits, metadata).tokens.tolist()


def test_nan_and_infinity_sample_no_token(sample):
    logits = noise(4, 300)
    logits[0, 299] = torch.nan
    logits[1, 5] = torch.inf
    logits[2] = torch.nan
    best = int(logits[3].argmax())
    assert sample(logits, sampling(4, [0, 1, 1, 0], 0.5)).tokens.tolist() == [NOT_A_NUMBER] * 3 + [best]


@pytest.mark.parametrize("vocab_size", [5, 49152, 50257])
def test_the_likeliest_tokens_are_reported_in_order(vocab_size):
    logits = noise(3, vocab_size)
    logits[0, :4] += 9  # several in one block
    output = in_torch(logits.clone(), SamplingMetadata.of(3, top=8))
    assert output.top_tokens.tolist() == logits.argsort(descending=True)[:, :8].tolist()
