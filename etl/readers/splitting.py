"""Splitting a large plain text file into parts that tasks read on their own, with the result of reading it whole.

A part needs the number of its first row, and the state in which the reader reaches it: the dialect so far, and the
start of a row that spans the cut. So tasks first scan all parts, each from a guessed state. A scan counts only if its
guess equals the state in which the part before it ended, and the others are repeated with better guesses.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from clickcross.common.columns import first_repeat
from clickcross.common.errors import InputError
from clickcross.etl.readers import open_unscanned
from clickcross.etl.readers.base import FilePart, explain_read_errors
from clickcross.etl.readers.text import Scan, TextFile, line_spans
from clickcross.features.source import Source

# The scan adds a third to the work, so smaller files stay whole. No size depends on the cluster, so no row group does.
MIN_FILE_BYTES = 256 << 20
MIN_PART_BYTES = 64 << 20
MAX_PART_BYTES = 256 << 20
TARGET_PARTS = 16
# Most files need two rounds, and those with line breaks in values three.
MAX_ROUNDS = 8

ScanTask = tuple[TextFile, FilePart]
# Calls a function on each item, in tasks.
RunTasks = Callable[[Callable[[ScanTask], Scan], Sequence[ScanTask]], list[Scan]]


class TextSplit:
    """A text file on its way to being split: its cuts, and the latest scan of each part."""

    def __init__(self, log: TextFile, spans: list[range]) -> None:
        self._log = log
        self._spans = spans
        # By the part's position: the state that was guessed for its start, and what came of that.
        self._scans: dict[int, tuple[Any, Scan]] = {}

    @classmethod
    def of(cls, path: Path, size: int, source: Source, expected: Sequence[str]) -> Self | None:
        """Returns None unless the file is large, and plain text that can be cut. Errors are those of `open_log`."""
        if size < MIN_FILE_BYTES:
            return None
        log = open_unscanned(path, source, expected)
        if not (isinstance(log, TextFile) and log.is_splittable):
            return None
        part_bytes = min(max(size // TARGET_PARTS, MIN_PART_BYTES), MAX_PART_BYTES)
        with explain_read_errors(path):
            spans = line_spans(path, source.encoding, part_bytes)
        return cls(log, spans) if len(spans) > 1 else None

    def due_scans(self) -> dict[int, FilePart]:
        """Returns the parts to scan next, by position."""
        states = self._certain_states()
        done = len(states) - 1
        if done == len(self._spans) or self._is_scanned(done, states[-1]):
            return {}
        guesses = {done: states[-1]}
        # The first part shows the dialect, without which most guesses would be wrong.
        for index in range(done + 1, len(self._spans) if done else 0):
            _, previous = self._scans.get(index - 1, (None, Scan(0)))
            guesses[index] = self._log.guess_state(states[-1], previous.state)
        return {
            index: FilePart(self._spans[index], state=state)
            for index, state in guesses.items()
            if not self._is_scanned(index, state)
        }

    def result(self) -> tuple[TextFile, list[FilePart]] | None:
        """Returns the reader and its parts. If the scans failed it is None, and reading the file whole says why."""
        *states, _ = self._certain_states()
        if len(states) < len(self._spans):
            return None
        scans = [self._scans[index][1] for index in range(len(states))]
        *first_rows, rows = accumulate((scan.rows for scan in scans), initial=0)
        parts = [
            FilePart(span, first_row, scan.rows / max(rows, 1), rows, state)
            for span, first_row, scan, state in zip(self._spans, first_rows, scans, states, strict=True)
        ]
        with suppress(InputError):
            log = self._log.with_scans(scans)
            return (log, parts) if rows and not first_repeat(log.columns) else None
        return None

    def _certain_states(self) -> list[Any]:
        """Returns the state at the start of the file, and after each part that a whole read would reach."""
        states: list[Any] = [None]
        while self._is_scanned(index := len(states) - 1, states[-1]) and not self._scans[index][1].has_failed:
            states.append(self._scans[index][1].state)
        return states

    def _is_scanned(self, index: int, state: Any) -> bool:
        return index in self._scans and self._scans[index][0] == state

    @staticmethod
    def scan_all(splits: Sequence[TextSplit], run_tasks: RunTasks) -> None:
        """Scans the parts of these files, with one job for each round."""
        for _ in range(MAX_ROUNDS):
            due = [(split, index, part) for split in splits for index, part in split.due_scans().items()]
            scans = run_tasks(_scan, [(split._log, part) for split, _, part in due])
            for (split, index, part), scan in zip(due, scans, strict=True):
                split._scans[index] = part.state, scan


def _scan(task: ScanTask) -> Scan:
    log, part = task
    try:
        with explain_read_errors(log.path):
            return log.scan(part)
    except InputError:
        return Scan(0, has_failed=True)
