"""The fused sampler against the torch reference, and how much it reads."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from lookup.runners.cuda.kernels import sampling as kernels
from lookup.runners.sampler import TokenCounts, sample, token_salts
from lookup.runners.sampling import NOT_A_NUMBER, SamplingMetadata
from lookup.runners.validation.batches import varied_sampling
from tests.support.penalties import sliding_window


def fused(logits, sampling, device):
    def on_device(array):
        return torch.from_numpy(np.ascontiguousarray(array)).to(device)

    rows, size = logits.shape
    token_counts = TokenCounts(size, torch.device(device), 2)
    out = torch.zeros(rows, kernels.OUT_WIDTH, dtype=torch.int32).to(device)
    token_counts.open(sampling.initial_counts)
    inputs = SimpleNamespace(
        row_params=on_device(sampling.row_params.view(np.int32)),
        count_updates=on_device(np.append(sampling.count_updates, 0)),
        sample_counts=on_device(np.int32([rows, len(sampling.count_updates), sampling.top])),
    )
    masks = on_device(np.zeros(1, np.int32) if sampling.masks is None else sampling.masks)
    kernels.count_tokens(token_counts.table, inputs)
    kernels.sample_tokens(
        logits.to(device), 0, inputs, token_counts.table, masks, token_salts(size, torch.device(device)), out
    )
    return out.cpu().numpy()


def noise(*shape):
    return 2 * torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [272, 3001])
def test_every_combination_of_sampling_parameters_matches_the_reference(device, size):
    logits = noise(48, size)
    sampling = varied_sampling(48, size)
    logits[0, [3, 9, size - 1]] = 11  # Ties are reported in order.
    out = fused(logits, sampling, device)
    expected = sample(logits.clone(), sampling, TokenCounts(size, torch.device("cpu")))
    assert out[:, 0].tolist() == expected.tokens.tolist()
    assert out[1:, 2:5].tolist() == expected.top_tokens[1:].tolist() and out[0, 2:5].tolist() == [3, 9, size - 1]
    np.testing.assert_allclose(out.view(np.float32)[:, 1], expected.logprobs, atol=1e-4)
    np.testing.assert_allclose(
        out.view(np.float32)[:, kernels.OUT_TOP_LOGPROBS :][:, :3], expected.top_logprobs, atol=1e-4
    )


@pytest.mark.parametrize("top_k", [129, 1024, 2099])
def test_a_large_top_k_cuts_at_exactly_that_rank_and_keeps_ties(device, top_k):
    """The temperature is so high that a token just outside would win as often as one just inside."""
    size = 2100
    sampling = SamplingMetadata.of(3, temperature=1e6, top_k=top_k)
    unfiltered = SamplingMetadata.of(1, temperature=1e6)
    [lucky] = sample(torch.zeros(1, size), unfiltered, TokenCounts(size, torch.device("cpu"))).tokens
    values = torch.linspace(3, -3, size)
    others = [token for token in torch.randperm(size, generator=torch.Generator().manual_seed(0)) if token != lucky]
    logits = torch.empty(3, size)
    for row, rank in enumerate([top_k - 1, top_k, top_k]):
        logits[row, [*others[:rank], lucky, *others[rank:]]] = values
    logits[2, lucky] = values[top_k - 1]
    assert (fused(logits, sampling, device)[:, 0] == lucky).tolist() == [True, False, True]


def test_a_token_that_has_left_the_window_is_not_penalized(device):
    logits, sampling, expected = sliding_window()
    assert fused(logits, sampling, device)[:, 0].tolist() == expected


def test_nan_and_infinity_sample_no_token(device):
    logits = noise(4, 2100)
    logits[0, 2099] = torch.nan
    logits[1, 5] = torch.inf
    logits[2] = torch.nan
    sampled = fused(logits, SamplingMetadata.of(4, 2, temperature=[0, 1, 1, 0], top_p=0.5), device)[:, 0]
    assert sampled.tolist() == [NOT_A_NUMBER] * 3 + [logits[3].argmax()]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("top", "row_params", "most"),
    [
        (0, {}, 1.01),
        (0, {"temperature": 0.7}, 1.01),
        (8, {}, 1.26),  # eight blocks of 32
        (0, {"temperature": 0.7, "top_p": 0.9}, 2.5),
        (0, {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05}, 3),
        (0, {"temperature": 0.7, "top_k": 1000}, 2.01),
    ],
    ids=str,
)
def test_a_row_is_read_only_a_few_times(interpreted, monkeypatch, top, row_params, most):
    rows = 1 if row_params.get("top_k", 0) > kernels.SHORTLIST.value else 4  # The interpreter sorts slowly.
    size = 32 * kernels.BLOCK
    read = []
    logits = noise(rows, size)
    scores = torch.empty(rows, size)
    load = interpreter._interpreter.load

    def count_updates(pointers, mask, *others):
        for tensor in (logits, scores):
            read.append((mask & (tensor.data_ptr() <= pointers) & (pointers < tensor.data_ptr() + tensor.nbytes)).sum())
        return load(pointers, mask, *others)

    monkeypatch.setattr(interpreter._interpreter, "load", count_updates)
    monkeypatch.setattr(torch, "empty_like", lambda tensor: scores)
    fused(logits, SamplingMetadata.of(rows, top, key_low=np.arange(rows), **row_params), "cpu")
    assert 1 <= sum(read) / (rows * size) <= most
