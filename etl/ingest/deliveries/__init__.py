"""The record of the `events` table: which log files it holds, and what each gave to which day.

`record` is the whole of it. `delivery` is one file's entry, and `stats` the counts and digests in that. The entries
are stored in lists, by period. Each list has a `summary`, so that `ingested_files` parses only the lists that a
command needs, and `days` has each day's totals without them.

The fields of the pydantic models are stored, so their names are part of the warehouse's format.
"""

from clickcross.etl.ingest.deliveries.days import NO_ROWS, EventsDay
from clickcross.etl.ingest.deliveries.delivery import Delivery, Hold, Provenance
from clickcross.etl.ingest.deliveries.ingested_files import IngestedFiles
from clickcross.etl.ingest.deliveries.record import Deliveries, Expiry
from clickcross.etl.ingest.deliveries.stats import FileStats, RowStats
from clickcross.etl.ingest.deliveries.summary import FileGroup, ListSummary

__all__ = [
    "NO_ROWS",
    "Deliveries",
    "Delivery",
    "EventsDay",
    "Expiry",
    "FileGroup",
    "FileStats",
    "Hold",
    "IngestedFiles",
    "ListSummary",
    "Provenance",
    "RowStats",
]
