"""Brings vectors to one scale, so that the same learning rates and priors suit any of them."""

import torch

# As for numbers: an outlier must not spoil the weights.
MAX_Z_SCORE = 10
# A vector that is this many times as large as a usual one is left out of the moments.
OUTLIER_RATIO = 100
MOMENT_NUMBERS = 1 << 23
# Beside its mean, a smaller spread is rounding error in float32.
MIN_RELATIVE_STD = 1e-6
MIN_STD = 1e-30


def moments_of(vectors: torch.Tensor, is_present: torch.Tensor | None = None) -> torch.Tensor:
    """Returns [2, dim]: each dimension's mean, and the factor that gives the vectors a norm of about 1.

    Missing vectors do not count: by default, those that are NaN. A dimension that does not vary gets a factor of 0.
    """
    dim = vectors.shape[1]
    present = (~vectors[:, 0].isnan() if is_present is None else is_present).nonzero()[:, 0]
    sample = vectors[present[:: len(present) * dim // MOMENT_NUMBERS + 1]].double()
    sizes = sample.abs().amax(1)
    if not sizes.any():
        return vectors.new_zeros(2, dim)
    stds, means = torch.std_mean(sample[sizes <= OUTLIER_RATIO * sizes[sizes > 0].median()], 0, correction=0)
    varies = stds > (MIN_RELATIVE_STD * means.abs()).clamp(min=MIN_STD)
    return torch.stack([means, torch.where(varies, 1 / (stds * dim**0.5), 0)]).float()


def standardized(vectors: torch.Tensor, moments: torch.Tensor) -> torch.Tensor:
    """Returns vectors [rows, dim] centred, scaled and clipped. A missing one becomes zeros."""
    limit = MAX_Z_SCORE / vectors.shape[1] ** 0.5
    return (vectors - moments[0]).mul_(moments[1]).nan_to_num_(0).clamp_(-limit, limit)
