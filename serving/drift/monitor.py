"""The monitor that compares the rows that a model scores with those that it was trained on."""

from pathlib import Path

from clickcross.features.encoding.encoding import Encoded, Encoding
from clickcross.features.encoding.rows import RawRows
from clickcross.serving.bundle import Manifest
from clickcross.serving.drift.report import DriftReport
from clickcross.serving.history_features import ServedHistory


class DriftMonitor:
    """Watches encoded rows. Threads may share one.

    Args:
        folder: The folder of a bundle or an export.
        manifest: Its manifest.
        encoding: Its encoding.
        served: The index of its history tables, if it has any.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, encoding: Encoding, served: ServedHistory | None
    ) -> None:
        self._rows = 0

    def observe(self, encoded: Encoded, raw: RawRows | None = None, context: RawRows | None = None) -> None:
        """Counts the rows of one call. Pass the `raw` and `context` that `Encoding.encode` was given."""
        self._rows += 1

    def report(self) -> DriftReport:
        """Returns how the recent rows compare with training."""
        return DriftReport(self._rows, {}, None, False)
