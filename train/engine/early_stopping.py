"""Early stopping, by the validation logloss of each epoch so far."""

from collections.abc import Sequence

# With `epochs: auto`, more epochs are tried only while they stay within this many rows in all.
ROW_BUDGET = 5_000_000
MAX_EPOCHS = 30
PATIENCE = 2
# Embeddings that start near 0 take some epochs to show any gain.
SLOW_START_PATIENCE = 6
# A cooldown that raises the validation logloss by no more than this share does no harm.
HARMLESS_RISE = 0.001
# Further labels choose among the epochs whose click logloss is within this share of the best.
CLICK_TOLERANCE = 0.0005


def epoch_limit(rows: int, kept_share: float) -> int:
    """Returns the most epochs to try on this many training rows, of which down-sampling keeps this share."""
    return min(MAX_EPOCHS, max(1, int(ROW_BUDGET / rows / kept_share)))


def has_improved(losses: Sequence[float], best_epoch: int, entropies: Sequence[float] = ()) -> bool:
    """Whether the last epoch is the best so far.

    Args:
        losses: The click's logloss in each epoch.
        entropies: With further labels, the sum of all labels' normalized entropies, in which a rare label counts
            as much as a common one.
    """
    if len(losses) == 1:
        return True
    if not entropies:
        return losses[-1] < losses[best_epoch]
    limit = min(losses) * (1 + CLICK_TOLERANCE)
    return losses[-1] <= limit and (losses[best_epoch] > limit or entropies[-1] < entropies[best_epoch])


def is_out_of_patience(losses: Sequence[float], best_epoch: int, patience: int) -> bool:
    """Whether this many epochs have brought no improvement."""
    return len(losses) - 1 - best_epoch >= patience
