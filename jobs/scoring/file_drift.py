"""Watching the files that `score`, `evaluate` and `drift` read for drift."""

import logging
from contextlib import suppress

import numpy as np
import pyarrow as pa

from clickcross.common.columns import match_column
from clickcross.common.errors import InputError
from clickcross.etl.readers.base import LogFile
from clickcross.features.encoding.rows import RawRows
from clickcross.features.parsing.values import as_text
from clickcross.jobs.scoring.inputs import raw_rows
from clickcross.serving.drift.monitor import FileMonitor
from clickcross.serving.drift.report import DEFAULT_THRESHOLD, DriftReport
from clickcross.serving.drift.staleness import first_time
from clickcross.serving.preparer import Preparer
from clickcross.serving.row_times import RowTimes

logger = logging.getLogger(__name__)

SAMPLED_TIMES = 15


class FileDrift:
    """Gives a model a monitor that judges all the rows that it encodes, and not only the recent ones."""

    def __init__(self, model: Preparer, threshold: float = DEFAULT_THRESHOLD) -> None:
        self._monitor = FileMonitor(
            model.folder, model.manifest, model.encoding, model.served_history, threshold
        )
        model.monitor = self._monitor
        self._model = model
        source = model.manifest.source
        self._time = source.time if self._monitor.needs_times else None
        self._row_times = RowTimes(source, None)

    def raw_rows(self, log: LogFile, batch: pa.RecordBatch) -> RawRows:
        """Returns a batch as the encoding takes it, and notes its median time, by which history values are judged."""
        if self._time and len(batch) and (column := match_column(self._time, batch.schema.names)):
            sample = batch[column].take(np.linspace(0, len(batch) - 1, SAMPLED_TIMES, dtype=int))
            # The model may need no time, so one that cannot be read is no error.
            with suppress(InputError):
                times = self._row_times.read(as_text(sample)).sort()
                self._monitor.observe_time(first_time(times[SAMPLED_TIMES // 2 :]))
        return raw_rows(log, batch, self._model)

    def report(self, warn_of_features: bool = True) -> DriftReport:
        """Returns the report on all the rows. It warns of stale history values, and of each flagged feature."""
        report = self._monitor.report()
        self._monitor.warn_of_stale_history(report)
        for name in report.flagged if warn_of_features else ():
            logger.warning("%s", report.features[name].problem)
        return report
