"""How often a head's guesses are right, on greedy answers that it has not learned from."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from lookup.models.spec import Model
from lookup.training.batches import rows_of
from lookup.training.head import Head
from lookup.training.texts import Text


class Acceptance(NamedTuple):
    """Shares of `tokens`."""

    tokens: int
    first_guess: float
    one_of_three: float
    two_in_a_row: float

    @property
    def tokens_per_step(self) -> float:
        """With a chain of two guesses."""
        return 1 + self.first_guess + self.two_in_a_row


@torch.no_grad()
def measure_acceptance(head: Head, target: Model, shortlist: torch.Tensor, texts: Iterable[Text]) -> Acceptance:
    """As on a CPU, it ranks the shortlist and the tokens that the text has had so far."""
    head.eval()
    device = head.down.device
    listed = rows_of(target.head, shortlist).to(device)
    tokens = 0
    right = torch.zeros(3, device=device)
    for text in texts:
        rare_at = (~torch.isin(text.tokens, shortlist)).nonzero()[:, 0]
        rare, numbers = text.tokens[rare_at].unique(return_inverse=True)
        first_at = torch.zeros_like(rare).scatter_reduce(0, numbers, rare_at, "amin", include_self=False)
        is_unseen = (first_at > torch.arange(text.first, len(text.tokens) - 1)[:, None]).to(device)
        rare_rows = rows_of(target.head, rare).to(device) if len(rare) else listed[:0]
        answer = text.tokens[text.first :]
        embedded = head.read_embeddings(rows_of(target.embedding, answer[:-1]).to(device))
        once = head(head.read_taps(text.states[:-2].to(device)), embedded)
        twice = head(once[:-1], embedded[1:])

        outputs = head.outputs(torch.cat([once, twice]))
        rare_logits = (outputs @ rare_rows.T).masked_fill(torch.cat([is_unseen, is_unseen[:-1]]), -torch.inf)
        ranked = torch.cat([outputs @ listed.T, rare_logits], 1).topk(3).indices
        wanted = torch.cat([answer[1:], answer[2:]]).to(device)
        hits, second_hits = (torch.cat([shortlist, rare]).to(device)[ranked] == wanted[:, None]).split(len(once))
        right += torch.stack([hits[:, 0].sum(), hits.sum(), (hits[:-1, 0] & second_hits[:, 0]).sum()])
        tokens += len(once)
    head.train()
    first_guess, one_of_three, two_in_a_row = (right / max(tokens, 1)).tolist()
    return Acceptance(tokens, first_guess, one_of_three, two_in_a_row)
