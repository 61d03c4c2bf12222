"""Reading numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5 or $5."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import InputError
from clickcross.common.parquet import single_array
from clickcross.features.parsing.values import NO_TEXT, SPACES, bytes_of, flags_of, narrowed

NO_NUMBER = ["", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]
FLOAT = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
GROUP_MARKS = SPACES + "'\u2019"

Mark = Literal[".", ","]
MARKS: tuple[Mark, ...] = (".", ",")
# A number under each decimal mark. Indian grouping has pairs of digits after the first three.
# One with an exponent is never grouped.
SPELLED = {
    ".": r"^[-+]?(\d*(\.\d+)?([eE][-+]?\d+)?|[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?)$",
    ",": r"^[-+]?(\d*(,\d+)?([eE][-+]?\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d+)?)$",
}


class Spellings:
    """Which decimal marks each of some texts can be read with."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = _undecorated(narrowed(texts))
        marked = _matches(self.texts, "[.,]")
        self.reads_with = {mark: _matches(self.texts, SPELLED[mark]) & marked for mark in MARKS}
        self.either = self.reads_with["."] & self.reads_with[","]

    def first(self, chosen: np.ndarray) -> str | None:
        """Returns the first of the chosen texts, or None."""
        return self.texts[chosen.argmax()].as_py() if chosen.any() else None

    def only_with(self, mark: Mark) -> str | None:
        """Returns a text that is a number under this decimal mark only, or None."""
        return self.first(self.reads_with[mark] & ~self.either)


def says_missing(texts: pa.Array) -> np.ndarray:
    """Returns whether each text is null, or a word for missing such as NA."""
    return flags_of(pc.is_in(pc.ascii_lower(texts), pa.array([*NO_NUMBER, None], pa.string())))


def floats_of(texts: pa.Array) -> pa.Array:
    """Returns the texts as float64, with null for each that is not a number as programs write it."""
    return pc.if_else(pc.match_substring_regex(texts, FLOAT), texts, NO_TEXT).cast(pa.float64())


def plain_numbers(texts: pa.Array) -> np.ndarray | None:
    """Returns the texts as float64 if each is null or a number as programs write it, and otherwise None."""
    try:
        return pc.utf8_trim_whitespace(texts).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def require_one_mark(texts: pa.Array, decimal: Mark | None) -> None:
    """Raises `InputError` if a text such as 1.234 occurs beside one that shows the other decimal mark."""
    if decimal != "," and b"," not in bytes_of(texts):
        return
    found = Spellings(texts.unique())
    if found.either.any() and (contrary := found.only_with("." if decimal == "," else ",")):
        raise _ambiguous(f"{found.first(found.either)!r}, beside {contrary!r},")


def _ambiguous(number: str) -> InputError:
    return InputError(
        f"the number {number} is ambiguous: its mark may be decimal or group thousands. "
        "Set the feature's `decimal` (init: --decimal) to '.' or ',', or write plain numbers."
    )


def parse_numbers(texts: pa.Array, decimal: Mark | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers, with NaN for none, and which texts are neither a number nor a word for missing.

    Each text is read independently of the others. Without `decimal`, 1.234 is a plain number.

    Raises:
        InputError: A text such as 1,234 is ambiguous, and `decimal` is not given.
    """
    if decimal != "," and (read := plain_numbers(texts)) is not None:
        return read, np.zeros(len(read), bool)
    # The patterns are slow, so each distinct text is parsed once.
    coded = pc.dictionary_encode(
        single_array(texts) if isinstance(texts, pa.ChunkedArray) else texts, "encode"
    )
    codes = coded.indices.to_numpy()
    found = Spellings(coded.dictionary)
    if (
        decimal is None
        and found.either.any()
        and (doubtful := found.first(found.either & _matches(found.texts, ",")))
    ):
        raise _ambiguous(repr(doubtful))
    plain = found.texts
    if (comma := found.reads_with[","] & (~found.either | (decimal == ","))).any():
        plain = pc.if_else(comma, pc.replace_substring(pc.replace_substring(plain, ".", ""), ",", "."), plain)
    if b"," in bytes_of(plain):
        plain = pc.if_else(found.reads_with["."], pc.replace_substring(plain, ",", ""), plain)
    numbers = floats_of(plain)
    unreadable = flags_of(numbers.is_null()) & ~says_missing(found.texts)
    return numbers.to_numpy(zero_copy_only=False)[codes], unreadable[codes]


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return flags_of(pc.match_substring_regex(texts, pattern))


def _undecorated(texts: pa.Array) -> pa.Array:
    """Removes currency signs and the spaces or apostrophes that group thousands. Any minus becomes a hyphen."""
    raw = bytes_of(texts)
    is_ascii = raw.isascii()
    if b"$" in raw or not is_ascii:
        texts = pc.replace_substring_regex(texts, rf"[{SPACES}]*\p{{Sc}}[{SPACES}]*", "", max_replacements=1)
    texts = pc.utf8_trim(texts, SPACES)
    if not is_ascii:
        texts = pc.replace_substring(texts, "\u2212", "-", max_replacements=1)
    if b"(" in raw:
        texts = pc.replace_substring_regex(texts, rf"^\(([\d.,{SPACES}]+)\)$", r"-\1")
    if not is_ascii or any(mark.encode() in raw for mark in GROUP_MARKS if mark.isascii()):
        grouped = pc.match_substring_regex(texts, rf"^[-+]?\d{{1,3}}([{GROUP_MARKS}]\d{{3}})+([.,]\d+)?$")
        joined = pc.replace_substring_regex(texts.filter(grouped), f"[{GROUP_MARKS}]", "")
        texts = pc.replace_with_mask(texts, grouped.fill_null(False), joined)
    return texts
