"""The record of each table: JSON that says what the table was built from.

These are typed dictionaries rather than pydantic models, since importing pydantic would slow every `sql` query.
Their keys are part of the stored format.
"""

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

if TYPE_CHECKING:
    from clickcross.features.parsing.column_types import ColumnType


class EventsRecord(TypedDict):
    """What readers of `events` need. It also holds the other fields of `Deliveries`."""

    # Each day's fingerprint.
    days: dict[str, str]
    # Each source column as first spelled, with its Arrow type.
    columns: dict[str, str]
    # The type that fits all texts of each column. Format 1 lacks it.
    types: NotRequired[dict[str, ColumnType]]
    timezone: str
    # The names of the delivery lists. Formats 1 and 2 hold the deliveries themselves, by log file.
    files: list[str] | dict[str, Any]
    # The name of the summary of each list of ingested files. Formats up to 5 lack it.
    summaries: NotRequired[dict[str, str]]


class BuiltDay(TypedDict):
    """One day of a table that is derived from `events`."""

    # The day's fingerprint in `events` when it was built.
    events: str


class DailyRecord[Day: BuiltDay](TypedDict):
    """The record of a table that is derived from `events`."""

    days: dict[str, Day]


class CountedLabels(TypedDict):
    """The totals of the further labels in one day's mature rows."""

    # A fingerprint of the labels' definitions, and of which rows were mature.
    inputs: str
    # Each label's dumped `LabelTotals`.
    totals: dict[str, dict[str, int]]
    # Why there are none, if a label is not binary.
    error: str | None


class CountedDay(BuiltDay):
    """One day of `counts`."""

    # The keys of the features that are counted.
    counted: list[str]
    labels: NotRequired[CountedLabels]


class EncodedDay(BuiltDay):
    """One day of `features`."""

    # Fingerprints of the days that its history features read, and of the feature spec.
    history: str
    spec: str
    encoding: str
    # How many values each feature's `max_length` truncated.
    cut: dict[str, int]


class CrossLabel(TypedDict):
    """A further label that is counted in the cells of crosses."""

    # A fingerprint of all that decides its values.
    definition: str
    has_parent: bool


class CrossFile(TypedDict):
    """The cells of one cross on one day."""

    file: str
    # Fingerprints of the cross's definition, and of its members' bucket boundaries.
    inputs: str
    ranges: str
    # Whether rare cells were pooled to keep within `max_cells`.
    capped: bool
    # Each member's type; None for one that is always missing. Format 1 lacks it.
    types: NotRequired[list[ColumnType | None]]
    labels: NotRequired[dict[str, CrossLabel]]


class CrossStatsDay(BuiltDay):
    """One day of `cross_stats`."""

    crosses: dict[str, CrossFile]


class CrossLayout(TypedDict):
    """What a cross's view needs of the encoding, which takes too long to load for a query."""

    # A fingerprint of the members' bucket boundaries.
    ranges: str
    # All values, in order, of each member that has an order.
    ordered: dict[str, list[str]]
    # The members whose boundaries are fitted.
    fitted: list[str]


class CrossStatsRecord(DailyRecord[CrossStatsDay]):
    """The record of `cross_stats`."""

    # Each cross's members, for readers that have no config.
    crosses: dict[str, list[str]]
    # Empty in format 1.
    layouts: dict[str, CrossLayout]
    # The further labels as they were counted last.
    labels: NotRequired[dict[str, CrossLabel]]


class BoundaryBasis(TypedDict):
    """The rows on which the bucket boundaries were fitted."""

    rows: int
    # The content ids of each day's rows.
    days: dict[str, list[str]]


class VocabularyRecord(TypedDict):
    """Describes the encoding that was fitted last. The texts are empty until there is one."""

    # The encoding's id.
    current: str
    # Fingerprints of its bucket boundaries, its feature spec, and everything that it was fitted on.
    boundaries: str
    spec: str
    inputs: str
    basis: BoundaryBasis | None
    # The automatic crosses and counts in its spec, as a dumped `Choice`.
    automatic: NotRequired[dict[str, Any]]


class ChecksRecord(TypedDict):
    """The record of `checks`."""

    # Each day's check, as a dumped `DayCheck`.
    days: dict[str, dict[str, Any]]
    # Why each day with a held file is in doubt.
    held: dict[str, str]


class RunsRecord(TypedDict):
    """The record of `runs`."""

    # The ids of the models that the table lists.
    models: list[str]
