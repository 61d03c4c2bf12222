"""The labels beside the click: the `labels` section of a config, and reading them from raw columns."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field

from clickcross.common.columns import find_column, first_repeat, name_key
from clickcross.common.errors import InputError, suggestion
from clickcross.common.fingerprint import fingerprint
from clickcross.common.labels import CLICK, UNKNOWN
from clickcross.common.settings import StoredSettings
from clickcross.features.parsing.labels import label_of, spellings_of
from clickcross.features.parsing.values import Values, canonical_ids
from clickcross.features.source import Texts

MAX_LABELS = 32


class Label(StoredSettings):
    """A binary label beside the click."""

    # The default is the label's name.
    column: str | None = Field(None, min_length=1)
    # The column's values for a positive, where it is not binary by its spelling.
    positive: Texts = Field(default_factory=list)
    # The label without which this one cannot be positive: its parent.
    after: str | None = None
    # What an empty cell means, where the parent does not decide.
    empty: Literal["unknown", "negative"] = "unknown"


def _as_sections(entry: Any) -> Any:
    """Accepts a list of names, and a name with nothing after its colon."""
    if isinstance(entry, str):
        entry = [entry]
    if isinstance(entry, list | tuple):
        if not all(isinstance(name, str) for name in entry):
            raise ValueError("a list holds only names. Write options as in {purchase: {after: click}}.")
        entry = dict.fromkeys(entry)
    if isinstance(entry, dict):
        return {name: {} if options is None else options for name, options in entry.items()}
    return entry


Labels = Annotated[dict[str, Label], BeforeValidator(_as_sections), Field(max_length=MAX_LABELS)]


def label_columns(labels: Mapping[str, Label]) -> dict[str, str]:
    """Returns the source column of each label."""
    return {name: label.column or name for name, label in labels.items()}


def label_definitions(labels: Mapping[str, Label], null: Sequence[str] = ()) -> dict[str, str]:
    """Returns for each of a spec's labels a digest of all that decides its values, its parents included."""
    definitions: dict[str | None, str] = {None: "", CLICK: CLICK}
    for name, column in label_columns(labels).items():
        options = labels[name].model_dump(exclude={"column", "after"})
        definitions[name] = fingerprint(name_key(column), options, definitions[labels[name].after], *null)
    return {name: definitions[name] for name in labels}


def common_labels(first: Mapping[str, Label], second: Mapping[str, Label]) -> list[str]:
    """Returns the labels that two specs both have, with the same meaning."""
    other = label_definitions(second)
    return [name for name, definition in label_definitions(first).items() if other.get(name) == definition]


def parents_first(labels: Mapping[str, Label], click_column: str = CLICK) -> dict[str, Label]:
    """Returns the labels with each after its parent, and with `after` as `CLICK` or a label's exact name.

    Raises:
        ValueError: A name is not allowed, a parent does not exist, or the parents form a cycle.
    """
    for name in labels:
        if not re.fullmatch(r"[^\W\d_]\w*", name):
            raise ValueError(
                f"a label's name is a letter and then letters, digits and _; not {name!r}. "
                "Its column can have any name, as in {add_to_cart: {column: Add to cart}}."
            )
        if find_column(name, [CLICK, click_column]):
            raise ValueError(f"{name!r} names the click, which is source.label. List only the other labels.")
    if repeated := first_repeat(labels):
        raise ValueError(f"{repeated!r} names more than one label (letter case aside).")
    names = {name_key(name): name for name in labels} | {CLICK: CLICK, name_key(click_column): CLICK}
    ordered: dict[str, Label] = {}

    def add(name: str, children: list[str]) -> None:
        if name in children:
            raise ValueError(
                f"these form a cycle: {' after '.join([*children[children.index(name) :], name])}."
            )
        label = labels[name]
        parent = None if label.after is None else names.get(name_key(label.after))
        if label.after is not None and parent is None:
            hint = suggestion(label.after, [click_column, *labels])
            raise ValueError(f"{name!r} is after {label.after!r}, which is not a label. {hint}")
        if parent and parent != CLICK:
            add(parent, [*children, name])
        ordered.setdefault(name, label.model_copy(update={"after": parent}))

    for name in labels:
        add(name, [])
    return ordered


class LabelValues(NamedTuple):
    """The labels of some rows."""

    # For `CLICK` and then each further label: 1, 0 or `UNKNOWN` in each row, as int8.
    values: dict[str, np.ndarray]
    # For each further label: how many rows the log calls positive although their parent is 0. They count as 0.
    without_parent: dict[str, int]


def read_labels(
    labels: Mapping[str, Label],
    columns: Mapping[str, pa.Array],
    clicks: np.ndarray,
    null: Sequence[str] = (),
    absent: Mapping[str, np.ndarray] | None = None,
) -> LabelValues:
    """Returns each label's value in each row, which depends on no other row.

    A label is 0 where its parent is 0, and unknown where its parent is unknown or its column does not exist.

    Args:
        labels: A spec's labels.
        columns: Raw columns, under the names that `label_columns` gives. A label whose column is left out is unknown.
        clicks: 1 or 0 for each row.
        null: The texts that stand for an empty cell.
        absent: For a label, a mask of the rows whose log file lacks its column.

    Raises:
        InputError: A column is not binary.
    """
    values = {CLICK: clicks.astype(np.int8)}
    without_parent = dict.fromkeys(labels, 0)
    for name, column in label_columns(labels).items():
        label = labels[name]
        if column not in columns:
            values[name] = np.full(len(clicks), UNKNOWN, np.int8)
            continue
        parent = values[label.after] if label.after else np.ones(len(clicks), np.int8)
        logged = _parse(name, label, columns[column], null, parent == 1)
        without_parent[name] = int(np.count_nonzero((logged == 1) & (parent == 0)))
        values[name] = np.where(parent == 1, logged, parent)
        # Even where the parent is 0: a label that is known only where it is 0 would be learned too low.
        if absent and name in absent:
            values[name][absent[name]] = UNKNOWN
    return LabelValues(values, without_parent)


def rows_from(files: pa.Array, names: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
    """Returns `absent` for `read_labels`, from each row's log file and the files that lack each label's column."""
    return {
        label: np.asarray(pc.is_in(files, pa.array(lacking))) for label, lacking in names.items() if lacking
    }


def _parse(name: str, label: Label, column: pa.Array, null: Sequence[str], is_used: np.ndarray) -> np.ndarray:
    """Returns the label as the log gives it. Only the rows in the mask `is_used` must be binary."""
    where = f"The label {name!r} is not binary: its column {label.column or name!r}"
    if pa.types.is_nested(column.type):
        raise InputError(f"{where} holds lists or maps.")
    cells = Values.of(column, null)
    texts = canonical_ids(cells.distinct).tolist()
    positive = spellings_of(label.positive)
    used = dict.fromkeys(filter(None, (texts[code] for code in np.unique(cells.codes[is_used]))))
    if not positive:
        advice = (
            f"Use 0/1, -1/1, true/false or yes/no, or list the positive values in labels.{name}.positive."
        )
        for text in used:
            if label_of(text) == UNKNOWN:
                raise InputError(f"{where} holds {text[:80]!r}. {advice}")
        if "-1" in used and "0" in used:
            raise InputError(f"{where} holds both -1 and 0. {advice}")
    empty = 0 if label.empty == "negative" else UNKNOWN
    parsed = [empty if text is None else label_of(text, positive) for text in texts]
    return np.array(parsed, np.int8)[cells.codes]
