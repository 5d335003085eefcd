"""A step whose draws show which tokens the penalties' window holds."""

import numpy as np
import torch

from lookup.runners.sampling import SamplingMetadata, new_token_counts


def sliding_window():
    """Logits, rules and the right draws, which are the lowest token outside each row's window of two.

    The window was 0 1, and has moved on to 1 2. The draft has the paths 0 1 2 and 3.
    """
    none = np.empty(0, int)
    sampling = SamplingMetadata.of(5, counts_row=0, presence=50, parent=[-1, 0, 1, 2, 0])
    sampling.row_params["token"] = [0, 0, 1, 2, 3]
    sampling.row_params["leaves_window"] = [-1, 1, 2, 0, 1]
    sampling.initial_counts = {0: new_token_counts(40, none, [0, 1], none, none, [])}
    sampling.count_updates = np.array([2, ~0])
    return -torch.arange(40.0).repeat(5, 1), sampling, [0, 1, 2, 0, 0]
