"""What a head learns: the model's whole distribution, after a token and after the head's own state for one."""

import torch

from lookup.models.spec import Model
from lookup.training.batches import Batch
from lookup.training.head import Head

_TEMPERATURE = 0.7  # of both distributions. It gives the likeliest tokens more weight.
_LOGIT_ERROR = 0.02  # the weight of the logits' squared error, which also teaches where the probabilities are tiny
_DEEPER_SHARES = (0.25, 0.06)  # of a batch, that the head also guesses from its own states, once and twice removed


def model_outputs(target: Model, residuals: torch.Tensor) -> torch.Tensor:
    """What the model's output head reads, with the logits' scale."""
    scale = torch.rsqrt(residuals.square().mean(-1, keepdim=True) + target.norm.epsilon)
    return residuals * scale * (target.norm.weight.to(residuals.device) * target.logit_scale)


def learn(head: Head, target: Model, batch: Batch, dtype: torch.dtype) -> None:
    """Add the batch's gradients to the head's."""
    rows = batch.rows
    count = len(rows.tokens)
    candidates = (batch.candidates - batch.candidates.mean(0)).to(dtype)  # A shift of all logits means nothing.
    with torch.autocast(rows.tokens.device.type, dtype, enabled=dtype != torch.float32):
        embedded = head.read_embeddings(batch.embeddings)
        states = [head(head.read_taps(rows.before), embedded)]
        places = [torch.arange(count, device=rows.tokens.device)]
        for share in _DEEPER_SHARES:
            parents = places[-1][: int(share * count)]
            has_child = rows.follows.roll(-1)[parents]
            places.append(parents[has_child] + 1)
            states.append(head(states[-1][: len(parents)][has_child], embedded[places[-1]]))
        guessed = head.outputs(torch.cat(states)).to(dtype) @ candidates.T

    with torch.no_grad():
        outputs = model_outputs(target, rows.after)
        wanted = (outputs.to(dtype) @ candidates.T).float()
        if cap := target.logit_cap:
            wanted = torch.tanh((wanted + (outputs @ batch.candidates.mean(0))[:, None]) / cap) * cap
            wanted -= wanted.mean(1, keepdim=True)
        # The gradient of the KL divergence and of the squared error together. Autograd would take twice as long.
        order = torch.cat(places)
        error_weight = 2 * _LOGIT_ERROR / len(candidates)
        gradient = _terms(guessed.float(), batch.log_weights, error_weight)
        gradient -= _terms(wanted, batch.log_weights, error_weight)[order]
    guessed.backward(gradient.to(dtype))


def _terms(logits: torch.Tensor, log_weights: torch.Tensor, error_weight: float) -> torch.Tensor:
    return torch.add(log_weights, logits, alpha=1 / _TEMPERATURE).softmax(1).add_(logits, alpha=error_weight)
