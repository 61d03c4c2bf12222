"""The monitors that compare the rows that a model scores with those that it was trained on."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock

from clickcross.features.encoding.encoded import Encoded
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.rows import RawRows
from clickcross.serving.bundle import Manifest
from clickcross.serving.drift.comparison import Comparison
from clickcross.serving.drift.reference import bound_distributions, load_distributions
from clickcross.serving.drift.report import DEFAULT_THRESHOLD, DriftReport
from clickcross.serving.drift.staleness import Staleness, first_time
from clickcross.serving.drift.tally import ONLY_ROW, REQUEST_ROWS, Binner, Block, Tally
from clickcross.serving.history_features import ServedHistory

log = logging.getLogger(__name__)

# A scorer counts its sampled rows in blocks, and keeps a window of them. A break shows first in the last blocks.
BLOCK_ROWS = 200
WINDOW_BLOCKS = 32
LAST_BLOCKS = (5, 1)
# A few requests may well have unusual candidates, so nothing is flagged before this many rows.
MIN_ROWS = 4 * REQUEST_ROWS
# After its first rows, a scorer samples a call's rows at this stride, which is prime so as to match no pattern.
UNSAMPLED_ROWS = 1000
STRIDE = 17
MAX_CALL_SAMPLE = 2000
# A batch of this many rows fills a block, so that it is judged at once.
BATCH_ROWS = 1000

FILE_BLOCK_ROWS = 1000
FILE_PARTS = 64
# A file's last part is this share of it. In a smaller one, the newest users of a sorted file would look broken.
LAST_PART_SHARE = 0.25


class Monitor(ABC):
    """Watches encoded rows.

    Args:
        folder: The folder of a bundle or an export.
        manifest: Its manifest.
        encoding: Its encoding.
        served: The index of its history tables, if it has any.
        threshold: The distance past which a feature is flagged.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        encoding: Encoding,
        served: ServedHistory | None,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> None:
        measured = load_distributions(folder, encoding)
        distributions = measured or bound_distributions(manifest, encoding)
        self._binner = Binner(encoding, distributions)
        self._comparison = Comparison(encoding, distributions, measured is not None, threshold)
        self._staleness = Staleness(manifest, encoding, served)
        self._created = manifest.created
        self._rows = 0
        self._start()

    @abstractmethod
    def observe(self, encoded: Encoded, raw: RawRows | None = None, context: RawRows | None = None) -> None:
        """Counts the rows of one call. Pass the `raw` and `context` that `Encoding.encode` was given."""

    @abstractmethod
    def report(self) -> DriftReport:
        """Returns how the rows compare with training."""

    @abstractmethod
    def _start(self) -> None:
        """Sets up the state of a monitor that has observed nothing."""

    def _tally(self, block: Block) -> tuple[Tally, bool]:
        """Returns a block's tally, and whether any feature is past the threshold in it."""
        self._comparison.set_age((datetime.now(UTC) - self._created).days)
        tally = self._binner.tally(block)
        if suspects := self._comparison.suspects(tally):
            self._binner.refine(tally, block, suspects)
        return tally, bool(suspects)

    def _report(self, tallies: list[Tally], days_behind: int | None, may_flag: bool = True) -> DriftReport:
        """`tallies` are the whole and then its last parts, or none."""
        features = {}
        if tallies:
            whole, *last_parts = tallies
            findings = self._comparison.findings(whole, last_parts) if may_flag else {}
            features = self._comparison.features(whole, findings)
        return DriftReport(self._rows, features, days_behind, self._staleness.is_stale(days_behind))


class DriftMonitor(Monitor):
    """Watches a scorer's recent rows, and logs a warning when a problem begins. Threads may share one."""

    def _start(self) -> None:
        self._lock = Lock()
        self._block = Block()
        self._window = deque[Tally](maxlen=WINDOW_BLOCKS)
        self._blocks = 0
        self._calls = 0
        self._min_rows = MIN_ROWS
        # For each problem that was warned of, the last block that had it. None stands for stale history.
        self._episodes: dict[int | None, int] = {}
        self._row_time: datetime | None = None

    def observe(self, encoded: Encoded, raw: RawRows | None = None, context: RawRows | None = None) -> None:
        if not (rows := encoded.rows):
            return
        with self._lock:
            block = self._block
            if rows == 1:
                block.add((encoded, raw, context, ONLY_ROW), 1, 1)
            else:
                stride = self._stride(rows, is_one_request=context is not None)
                sampled = slice(self._calls % min(stride, rows), None, stride)
                block.add((encoded, raw, context, sampled), rows, len(range(rows)[sampled]))
                if context is not None and self._rows < self._min_rows:
                    # It is one request, however long.
                    self._min_rows += max(rows - REQUEST_ROWS, 0)
            self._rows += rows
            self._calls += 1
            if block.sampled >= BLOCK_ROWS:
                self._block = Block()
                self._count(block)
            elif self._calls == 1:
                self._check_history(block)

    def report(self) -> DriftReport:
        """Returns how the recent rows compare with training."""
        with self._lock:
            # The open block stays open, or frequent reports would cut one request into many.
            pending = [self._tally(self._block)[0]] if self._block.calls else []
            tallies = self._horizons([*self._window, *pending])
            return self._report(tallies, self._days_behind(self._block), self._rows >= self._min_rows)

    def _stride(self, rows: int, is_one_request: bool) -> int:
        stride = STRIDE
        if self._rows < UNSAMPLED_ROWS:
            stride = 1
        elif rows >= BATCH_ROWS and not is_one_request:
            stride = min(STRIDE, rows // BLOCK_ROWS)
        return max(stride, rows // MAX_CALL_SAMPLE + 1)

    def _count(self, block: Block) -> None:
        tally, has_suspects = self._tally(block)
        self._window.append(tally)
        self._blocks += 1
        self._check_history(block)
        if has_suspects and self._rows >= self._min_rows:
            whole, *last_parts = self._horizons(list(self._window))
            for feature, finding in self._comparison.findings(whole, last_parts).items():
                if self._begins_episode(feature):
                    log.warning("%s", self._comparison.problem(feature, finding, whole))

    def _horizons(self, tallies: list[Tally]) -> list[Tally]:
        lengths = [len(tallies), *(blocks for blocks in LAST_BLOCKS if blocks < len(tallies))]
        return [Tally.total(tallies[-blocks:]) for blocks in lengths if blocks]

    def _begins_episode(self, problem: int | None) -> bool:
        """An episode lasts until a whole window has passed without the problem."""
        last_block = self._episodes.get(problem)
        self._episodes[problem] = self._blocks
        return last_block is None or self._blocks - last_block > WINDOW_BLOCKS

    def _check_history(self, block: Block) -> None:
        days_behind = self._days_behind(block)
        if self._staleness.is_stale(days_behind) and self._begins_episode(None):
            log.warning("%s", self._staleness.problem(days_behind))

    def _days_behind(self, block: Block) -> int | None:
        """Goes by the rows' times if the model reads them, and else by the clock."""
        if not self._staleness.applies:
            return None
        # The earlier of two calls' times, so that one stray time warns of nothing.
        ends = [
            rows
            for _, raw, context, _ in block.calls[:1] + block.calls[-1:]
            for rows in (raw, context)
            if rows
        ]
        times = [first_time(rows.times) for rows in ends if rows.times is not None]
        self._row_time = min(times, default=self._row_time)
        return (
            self._staleness.days_behind(self._row_time)
            if self._row_time
            else self._staleness.days_behind_now()
        )


class FileMonitor(Monitor):
    """Counts every row of some files, and judges them at the end: as a whole, and by their last part."""

    def _start(self) -> None:
        self._parts: list[Tally] = []
        self._part_rows = FILE_BLOCK_ROWS
        self._newest_time: datetime | None = None

    @property
    def needs_times(self) -> bool:
        """Whether `observe_time` is of use."""
        return self._staleness.applies

    def observe(self, encoded: Encoded, raw: RawRows | None = None, context: RawRows | None = None) -> None:
        for start in range(0, encoded.rows, FILE_BLOCK_ROWS):
            rows = min(FILE_BLOCK_ROWS, encoded.rows - start)
            block = Block()
            block.add((encoded, raw, context, slice(start, start + rows)), rows, rows)
            self._add(self._tally(block)[0])
            self._rows += rows

    def observe_time(self, time: datetime) -> None:
        """Notes a time that is typical of some rows. The clock says nothing about a file."""
        self._newest_time = max(time, self._newest_time or time)

    def report(self) -> DriftReport:
        """Returns how all the rows compare with training."""
        last: list[Tally] = []
        for part in reversed(self._parts):
            if sum(tally.rows for tally in last) < LAST_PART_SHARE * self._rows:
                last.append(part)
        tallies = [Tally.total(parts) for parts in (self._parts, last) if parts]
        return self._report(tallies, self._staleness.days_behind(self._newest_time))

    def warn_of_stale_history(self, report: DriftReport) -> None:
        """Logs a warning if the report says that the history values are stale."""
        if report.history_is_stale:
            log.warning("%s", self._staleness.problem(report.history_days_behind))

    def _add(self, tally: Tally) -> None:
        """Keeps the parts few and about equal, by doubling their size when there are too many."""
        parts = self._parts
        if parts and parts[-1].rows < self._part_rows:
            tally = Tally.total([parts.pop(), tally])
        parts.append(tally)
        if len(parts) > FILE_PARTS:
            self._parts = [Tally.total(parts[start : start + 2]) for start in range(0, len(parts), 2)]
            self._part_rows *= 2
