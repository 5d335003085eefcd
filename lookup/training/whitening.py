"""A fixed change of basis for a head's inputs. A few directions hold most of the variance, which slows training."""

import torch

_POWER = 0.3  # of the second moments' inverse. Full whitening, at 0.5, learns more of the noise.
_FLOOR = 1e-3  # under the eigenvalues, whose mean is 1
EPSILON = 1e-6  # of every norm in a head


def rms_norm(x: torch.Tensor) -> torch.Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)


class Whitening:
    """An RMS norm over a row's parts together, a scale for each channel, and then a matrix for each part.

    The scales become the weights of that norm in the stored head, and the matrices go into the one that follows it.
    """

    def __init__(self, sample: torch.Tensor) -> None:
        """`sample` is [row, part, channel]."""
        self._shape = sample.shape[1:]
        x = rms_norm(sample.flatten(1))
        squares = x.square().mean(0)
        self.scales = (squares + _FLOOR**2 * squares.mean()).rsqrt()
        x = (x * self.scales).unflatten(1, self._shape).transpose(0, 1)
        values, self._vectors = torch.linalg.eigh(x.mT @ x / len(sample))
        self._values = values.clamp(min=0) + _FLOOR
        self._matrices = self.matrices()

    def matrices(self, power: float = _POWER) -> torch.Tensor:
        """[part, channel, channel], symmetric. The results have a mean square of 1."""
        return self._with_gains(self._gains(power))

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return self._times(rms_norm(rows.flatten(1)).mul_(self.scales), self._matrices)

    def fold(self, weight: torch.Tensor) -> torch.Tensor:
        """From a matrix that reads whitened rows to one that reads them straight after `scales`."""
        return self._times(weight, self._matrices)

    def unfold(self, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The reverse, for a matrix that was stored with other scales."""
        return self._times(weight * (scales / self.scales), self._with_gains(1 / self._gains(_POWER)))

    def _gains(self, power: float) -> torch.Tensor:
        gains: torch.Tensor = self._values**-power
        return gains.div_((gains.square() * self._values).mean(1, keepdim=True).sqrt())

    def _with_gains(self, gains: torch.Tensor) -> torch.Tensor:
        matrices: torch.Tensor = (self._vectors * gains[:, None]) @ self._vectors.mT
        return matrices

    def _times(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        parts: torch.Tensor = x.unflatten(1, self._shape).transpose(0, 1)
        return (parts @ matrices).transpose(0, 1).flatten(1)
