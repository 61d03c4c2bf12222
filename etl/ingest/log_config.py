"""What ingest takes from the config."""

from collections.abc import Sequence
from typing import NamedTuple

from clickcross.etl.ingest.sources.arrival import Arrival
from clickcross.etl.ingest.sources.discovery import SourcePath
from clickcross.etl.ingest.sources.side_tables import SideTables
from clickcross.features.source import Source


class LogConfig(NamedTuple):
    """All that the config says about the logs."""

    source: Source
    path: SourcePath
    tables: SideTables
    arrival: Arrival
    # The columns that the features, the further labels and the metrics read.
    feature_columns: Sequence[str]
    # How many days `events` keeps, if not all.
    retention: int | None
    # Those of the further labels, in which a row may change when it is delivered again.
    label_columns: Sequence[str] = ()

    @property
    def expected_columns(self) -> list[str]:
        """The names by which a file's header is recognised."""
        return [*self.source.roles, *self.feature_columns, *self.source.query_words]
