"""Column names: how a user's names are matched, and how they are stored in Delta."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from clickcross.common.errors import InputError, suggestion

DAY = "dt"
LABEL = "_label"
WEIGHT = "_weight"
TIME = "_time"
FILE = "_file"
ROW = "_row"
ORDER = "_order"
ENCODING = "_encoding"

# The columns that every row of `events` and of `features` has.
METADATA_COLUMNS = (LABEL, WEIGHT, TIME, FILE, ROW, ORDER)

# The columns that a table of counts has beside its keys.
COUNTS = ["impressions", "clicks"]

# A pattern for the start of the type that each shape has in `features`.
STORED_AS = {
    "id": "int32",
    "number": "float",
    "bag": r"list<\w+: struct",
    "sequence": r"list<\w+: int32",
    "vector": r"list<\w+: float",
}

_UNSAFE = re.compile(r"\W|^_|^d(?=t$)", re.IGNORECASE)


class LabelCounts(NamedTuple):
    """The columns that count a further label in a cross's cells. `LabelTotals` says what each means."""

    known: str
    positives: str
    # Only a label with a parent has it.
    eligible: str


def label_counts_of(label: str) -> LabelCounts:
    """Returns the names of a further label's count columns."""
    return LabelCounts(*(f"{name_key(label)}_{count}" for count in LabelCounts._fields))


def label_rates_of(label: str, has_parent: bool) -> dict[str, tuple[str, str]]:
    """Returns the names of a further label's rates, each with the two count columns whose ratio it is."""
    counts = label_counts_of(label)
    rates = {f"{name_key(label)}_rate": (counts.positives, counts.known)}
    if has_parent:
        rates[f"{name_key(label)}_rate_given_parent"] = counts.positives, counts.eligible
    return rates


def is_count(column: str) -> bool:
    """Returns whether a column of a table of counts is summed, as opposed to being a key."""
    return column in COUNTS or column.rpartition("_")[2] in LabelCounts._fields


def label_column(label: str) -> str:
    """Returns the name of a further label's column in `features` and in the views."""
    return f"{LABEL}_{name_key(label)}"


def stored_name(name: str) -> str:
    """Returns the name with what Delta forbids or clickcross reserves percent-encoded. `unquote` reverses it."""
    return _UNSAFE.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)


def name_key(name: str) -> str:
    """Returns the form in which names are compared: without letter case, as in Delta, or outer spaces."""
    return name.strip().lower()


def find_column(name: str, available: Iterable[str]) -> str | None:
    """Returns the first available column with the same `name_key`, or None."""
    key = name_key(name)
    return next((column for column in available if name_key(column) == key), None)


@lru_cache(maxsize=16_384)
def loose_key(name: str) -> str:
    """Returns a key that is the same for Ad Id, adId and ad_id, but differs for c1_1 and c11."""
    words = unicodedata.normalize("NFKC", name).strip().lower()
    return re.sub(r"(?<=[^\W\d_])[\s_.-]+(?=\w)|(?<=\d)[\s_.-]+(?=[^\W\d])", "", words)


def match_column(name: str, available: Collection[str]) -> str | None:
    """Returns the column of this name, or else the only one with the same `loose_key`, or None."""
    if found := find_column(name, available):
        return found
    alike = {name_key(column): column for column in available if loose_key(column) == loose_key(name)}
    return alike.popitem()[1] if len(alike) == 1 else None


def feature_columns(schema: pa.Schema, shapes: Mapping[str, str]) -> dict[str, str]:
    """Returns each field's column in `features`.

    A field reuses a column of its name in any letter case, unless that column has the type of another shape.
    """
    present = {name_key(field.name): field for field in schema}
    columns = {}
    for field, shape in shapes.items():
        name = stored_name(field)
        if name_key(name) in present and not re.match(STORED_AS[shape], str(present[name_key(name)].type)):
            name = f"_{name}_{shape}"
        columns[field] = present[name_key(name)].name if name_key(name) in present else name
    return columns


def require_column(name: str, available: list[str], where: str) -> str:
    """Returns the column that `match_column` finds. Raises `InputError`, naming `where`, if there is none."""
    found = match_column(name, available)
    if found is None:
        raise InputError(f"There is no column {name!r} in {where}. {suggestion(name, available)}")
    return found


def first_repeat(names: Iterable[str]) -> str | None:
    """Returns the first name whose `name_key` came before, or None."""
    seen = set()
    for name in names:
        if name_key(name) in seen:
            return name
        seen.add(name_key(name))
    return None


def distinct_names(names: Iterable[str], taken: Iterable[str] = ()) -> Iterator[str]:
    """Yields each name, with underscores added until it differs from those taken or already yielded."""
    used = set(map(name_key, taken))
    for name in names:
        while name_key(name) in used:
            name += "_"
        used.add(name_key(name))
        yield name
