"""Reading numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5 or $5."""

from typing import Literal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.errors import InputError

NO_NUMBER = ["", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]

Mark = Literal[".", ","]
MARKS: tuple[Mark, ...] = (".", ",")
# A number under each decimal mark. Indian grouping has pairs of digits after the first three.
# One with an exponent is never grouped.
SPELLED = {
    ".": r"^[-+]?(\d*(\.\d+)?([eE][-+]?\d+)?|[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?)$",
    ",": r"^[-+]?(\d*(,\d+)?([eE][-+]?\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d+)?)$",
}


class Spellings:
    """What a column's texts say about its decimal mark."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = _undecorated(pl.Series(texts))
        marked = self.texts.str.contains("[.,]")
        self.reads_with = {mark: self.texts.str.contains(SPELLED[mark]) & marked for mark in MARKS}
        self.either = self.reads_with["."] & self.reads_with[","]

    @property
    def says_missing(self) -> pl.Series:
        return self.texts.str.to_lowercase().is_in(NO_NUMBER).fill_null(True)

    def only_with(self, mark: Mark) -> str | None:
        """A text that is a number under this mark alone."""
        return next(iter(self.texts.filter(self.reads_with[mark] & ~self.either)), None)

    def mark(self, stated: Mark | None) -> Mark:
        """The mark for texts such as 1,234, which read both ways. It is never guessed."""
        shown = [mark for mark in MARKS if self.only_with(mark)]
        doubtful = self.texts.filter(self.either)
        if stated is None and "," not in shown and not doubtful.str.contains(",").any():
            return "."
        # Rows with no such evidence would read 1.234 plainly, so these rows must not read it otherwise.
        if stated is None and (shown == ["."] or (shown == [","] and not doubtful.str.contains(r"\.").any())):
            return shown[0]
        contrary = [self.only_with(mark) for mark in shown if mark != stated]
        if len(doubtful) and (stated is None or contrary):
            beside = f", beside {contrary[-1]!r}," if contrary else ""
            raise InputError(
                f"the number {doubtful[0]!r}{beside} is ambiguous: its mark may be decimal or group thousands. "
                "Set the feature's `decimal` (init: --decimal) to '.' or ',', or write plain numbers."
            )
        return stated or "."


def plain_numbers(texts: pa.Array) -> np.ndarray | None:
    """None unless every text is a number as programs write it."""
    try:
        return pc.utf8_trim_whitespace(texts).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def parse_numbers(texts: pa.Array, decimal: Mark | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, NaN where there is none; and which texts are neither a number nor a word for missing."""
    if decimal != "," and (read := plain_numbers(texts)) is not None:
        return read, np.zeros(len(read), bool)
    found = Spellings(texts)
    comma = found.reads_with[","] & (~found.either | (found.mark(decimal) == ","))
    plain = (
        pl.when(comma)
        .then(found.texts.str.replace_all(".", "", literal=True).str.replace(",", "."))
        .when(found.reads_with["."])
        .then(found.texts.str.replace_all(",", ""))
        .otherwise(found.texts)
    )
    numbers = pl.select(plain.cast(pl.Float64, strict=False)).to_series()
    unreadable = numbers.is_null() & ~found.says_missing
    return numbers.fill_null(np.nan).to_numpy(), unreadable.to_numpy()


def _undecorated(texts: pl.Series) -> pl.Series:
    """Less currency signs and the spaces or apostrophes that group thousands; any minus becomes a hyphen."""
    bare = texts.str.replace(r"\s*\p{Sc}\s*", "").str.strip_chars().str.replace("\u2212", "-")
    bare = bare.str.replace(r"^\(([\d.,\s]+)\)$", "-$1")
    spaced = bare.str.contains(r"^[-+]?\d{1,3}([\s'\u2019]\d{3})+([.,]\d+)?$")
    return bare.str.replace_all(r"[\s'\u2019]", "").zip_with(spaced.fill_null(False), bare)
