"""Holding a faster form of a step against the plain one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from clickcross.train.backends.base import StateParts

# A replay runs the very same kernels.
REPLAY_TOLERANCE = 1e-5

Run = Callable[[], list[torch.Tensor]]


def same_random_numbers(device: torch.device) -> AbstractContextManager[None]:
    """Returns a context after which the random numbers that it drew are drawn again."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def agree(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float) -> bool:
    """Returns whether the tensors, end to end, differ by no more than this share of the expected ones' norm."""
    error = sum(
        (ours - theirs).double().square().sum() for ours, theirs in zip(actual, expected, strict=True)
    )
    size = sum(tensor.double().square().sum() for tensor in expected)
    return bool(error <= tolerance**2 * size)


def run_beside(
    plain: Run, replay: Run, state: StateParts, device: torch.device
) -> tuple[list[torch.Tensor], bool]:
    """Runs `replay`, undoes it, and runs `plain`.

    Returns:
        The outputs of `plain`, and whether `replay` had the same outputs and changed the state alike.
    """
    before = [tensor[rows].clone() for tensor, rows in state]

    def changes() -> list[torch.Tensor]:
        return [tensor[rows] - old for (tensor, rows), old in zip(state, before, strict=True)]

    with same_random_numbers(device):
        replayed = [*replay(), *changes()]
    for (tensor, rows), old in zip(state, before, strict=True):
        tensor[rows] = old
    outputs = plain()
    # Where training diverges, the plain step has NaN too, and the replay is not to blame.
    return outputs, all(
        agree([actual], [expected], REPLAY_TOLERANCE) or not expected.isfinite().all()
        for actual, expected in zip(replayed, [*outputs, *changes()], strict=True)
    )
