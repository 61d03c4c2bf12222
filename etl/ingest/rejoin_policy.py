"""When an ingested file is joined with the side tables again, and when its rows must keep their stored values."""

from datetime import date, timedelta

from clickcross.common.fingerprint import fingerprint
from clickcross.common.row_order import span_of
from clickcross.common.settings import as_timedelta
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, FileGroup, Provenance
from clickcross.etl.ingest.sources.side_tables import SideTables
from clickcross.features.source import Source

# How long after the label delay a side table may still bring a row's click.
SIDE_TABLE_LATENESS = timedelta(days=3)


def settings_fingerprint(source: Source, day: date | str | None) -> str:
    """Returns a fingerprint of all the settings that decide what rows a file of this day gives."""
    settings = source.model_dump(
        exclude={"path", "table", "max_reject_share", "label_delay"}, exclude_defaults=True
    )
    return fingerprint(settings, day)


def has_current_query(delivery: Provenance, source: Source) -> bool:
    """Returns whether the file was read with the current source.sql, weight and unique."""
    if delivery.query:
        return delivery.query == source.query()
    # Format 1 has no fingerprint of the query alone.
    has_query = source.sql or source.weight or source.unique
    return delivery.reading == settings_fingerprint(source, delivery.day) or not has_query


class RejoinPolicy:
    """Decides what a changed side table means for an ingested file.

    A dated table's change corrects the past, so the file is joined again. A newer version of an undated table
    would leak the future into old rows, so it is used only while their clicks may still arrive.
    """

    def __init__(self, record: Deliveries, source: Source, tables: SideTables) -> None:
        self._source = source
        self._tables = tables
        label_delay = span_of(as_timedelta(source.label_delay))
        # Without side tables, no file is joined again.
        recent = _recent_files(record, source, label_delay) if source.tables else []
        self._recent = {delivery.name for delivery in recent}
        newest = 0
        newest_at_commit: dict[int, int] = {}
        for delivery in sorted(recent, key=lambda delivery: delivery.sequence):
            newest = max(newest, delivery.newest_order)
            newest_at_commit[delivery.sequence] = newest
        # The recent files that had rows past the label watermark when they were read.
        self._immature = {
            delivery.name
            for delivery in recent
            if delivery.newest_order + label_delay > newest_at_commit[delivery.sequence]
        }

    def tables_to_rejoin(self, delivery: Delivery) -> list[str]:
        """Returns the changed side tables that call for the file to be read again."""
        tables = self._changed_tables(delivery, dated=True)
        if delivery.name in self._immature:
            tables += self._changed_tables(delivery, dated=False)
        return tables

    def may_rejoin(self, group: FileGroup) -> bool:
        """Returns whether a file of the group may have `tables_to_rejoin`."""
        return bool(self._changed_tables(group, dated=True)) or not self._immature.isdisjoint(group.versions)

    def gives_same_rows(self, delivery: Delivery) -> bool:
        """Returns whether the file's rows, if they were read again, would give the events that they gave."""
        source = self._source
        changed = self._changed_tables(delivery, dated=True) or self._changed_tables(delivery, dated=False)
        return (
            delivery.meaning == source.meaning()
            and has_current_query(delivery, source)
            and not (changed or source.unique)
        )

    def keeps_stored_values(self, delivery: Delivery) -> bool:
        """Returns whether its rows, if they come again in any file, must keep the values they were joined with."""
        is_rejoined = delivery.name in self._recent and self.tables_to_rejoin(delivery)
        return (
            has_current_query(delivery, self._source)
            and not is_rejoined
            and bool(self._changed_tables(delivery, dated=False))
        )

    def leaking_table(self, previous: Delivery, current: Delivery) -> str | None:
        """Returns a changed undated table that a new join would use, where the stored values cannot be kept."""
        if previous.name in self._immature or not (undated := self._changed_tables(previous, dated=False)):
            return None
        has_corrected_table = (
            previous.version == current.version
            and previous.name not in self._recent
            and self._changed_tables(previous, dated=True)
        )
        return undated[0] if has_corrected_table or not has_current_query(previous, self._source) else None

    def _changed_tables(self, delivery: Provenance, dated: bool) -> list[str]:
        """Returns the dated tables, or the undated ones, that have changed since the file was joined."""
        return [
            name
            for name, table in self._tables.on(delivery.path_date).items()
            if table.is_dated == dated
            and table.files
            and delivery.tables.get(name, table.version) != table.version
        ]


def _recent_files(record: Deliveries, source: Source, label_delay: int) -> list[Delivery]:
    """Returns the files with rows whose click a side table may still bring."""
    days_after = max(table.days_after for table in source.tables.values())
    horizon = record.files.newest_order - label_delay - span_of(timedelta(days_after) + SIDE_TABLE_LATENESS)
    candidates = record.files.candidates(lambda summary: summary.newest_order > horizon)
    return [delivery for delivery in candidates.values() if delivery.newest_order > horizon]
