"""The `retention` section of the config, and expiring the days that are past it."""

from collections.abc import Sequence
from typing import Any

from pydantic import model_validator

from clickcross.common.settings import Days, Duration, Settings, as_timedelta
from clickcross.etl.ingest.commit import finish_commit
from clickcross.etl.ingest.deliveries import Expiry
from clickcross.etl.storage.table import Table, drop_days
from clickcross.etl.storage.warehouse import Warehouse

DERIVED = ("counts", "features", "cross_stats")


class RetentionSettings(Settings):
    """How long `gc` keeps things. A plain duration stands for `replaced`."""

    # For replaced files, old models and checkpoints.
    replaced: Duration = "14d"
    # How many days each table keeps; all, by default.
    events: Days | None = None
    counts: Days | None = None
    features: Days | None = None
    cross_stats: Days | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_duration(cls, data: Any) -> Any:
        return {"replaced": data} if isinstance(data, str | int) else data

    @property
    def days(self) -> dict[str, int]:
        """The number of days that each expiring table keeps."""
        return {
            table: as_timedelta(kept).days for table in ("events", *DERIVED) if (kept := getattr(self, table))
        }

    def require_enough(self, window: int, history_days: int) -> None:
        """Raises `ValueError` if a table would lose days that the window or its history features need."""
        for table, days in self.days.items():
            least = window + history_days if table in ("events", "counts") else window
            if days < least:
                history = " and its history features" if least > window else ""
                raise ValueError(f"retention.{table} must be at least {least}d, for train.window{history}.")
            if days > self.days.get("events", days):
                raise ValueError(
                    f"retention.{table} is longer than retention.events, which it is built from."
                )


def expire(
    warehouse: Warehouse, retention: RetentionSettings, days: Sequence[str], history_days: int
) -> dict[str, list[str]]:
    """Drops each table's days that are past its retention, counted back along `days`. Returns them by table."""
    kept = retention.days
    if "events" in kept:
        # A day of `features` could not be built again without the days of its history.
        limits = dict.fromkeys(DERIVED, kept["events"]) | {"features": kept["events"] - history_days}
        kept |= {table: min(kept.get(table, limit), limit) for table, limit in limits.items()}
    first = {table: days[-count:][0] for table, count in kept.items()}
    expired = {
        table: _expire_derived(getattr(warehouse, table), first[table]) for table in DERIVED if table in kept
    }
    if "events" in kept:
        expired["events"] = _expire_events(warehouse, Expiry(first=first["events"], days=kept["events"]))
    return {table: days for table, days in expired.items() if days}


def _expire_derived(table: Table, first: str) -> list[str]:
    return drop_days(table, lambda day: day < first)


def _expire_events(warehouse: Warehouse, expiry: Expiry) -> list[str]:
    """Drops the old days. Their log files stay in the record, so that they are not ingested again."""
    record = finish_commit(warehouse)
    snapshot = warehouse.events.snapshot()
    after = record.draft()
    after.expiry = expiry
    for name, delivery in record.files.items():
        has_old_days = any(day < expiry.first for day in delivery.days)
        if has_old_days or (delivery.is_expired and (delivery.keys or delivery.rejects)):
            after.editable(name).expire(expiry.first)
    days = [day for day in record.days() if day < expiry.first]
    files = snapshot.files()
    if after != record:
        dropped = [path for day in days for path in files[day]]
        after.commit(snapshot, snapshot.schema, [], dropped)
        finish_commit(warehouse)
    return days
