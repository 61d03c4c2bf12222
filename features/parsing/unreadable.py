"""Values that a feature cannot read. A few count as missing, and many mean that the column is of another kind."""

from typing import NamedTuple

from clickcross.common.errors import InputError

MAX_UNREADABLE_SHARE = 0.01


class Expected(NamedTuple):
    """What a kind of feature needs its values to be, for messages about those that are not."""

    # Completes "3 values are not ...".
    values: str
    advice: str
    # Whether a list is unreadable as a whole, not item by item.
    is_whole_cell: bool = False

    def require_few_unreadable(self, unreadable: int, values: int, example: str, where: str) -> None:
        """Raises `InputError` if more than `MAX_UNREADABLE_SHARE` of the values were unreadable."""
        if unreadable > MAX_UNREADABLE_SHARE * values:
            raise InputError(
                f"In {where}, {unreadable:,} of {values:,} values are not {self.values}, such as {example!r}. "
                f"{self.advice}"
            )


NUMBERS = Expected(
    "numbers", "Buckets, numbers and weights need numbers like 1234.5; for categories, use type id."
)
