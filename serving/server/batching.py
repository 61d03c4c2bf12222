"""The queue of requests to score. It merges small ones, slices large ones, and isolates bad rows.

All of it runs on the event loop, one scorer call in each turn. A thread would cost more than a short call does.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from clickcross.common.errors import InputError
from clickcross.features.parsing.values import as_json
from clickcross.serving.scorer import Scorer
from clickcross.serving.server.messages import Query, Refusal, Scores

log = logging.getLogger(__name__)

# The most rows in one scorer call, and in a request that shares its call with others.
CALL_ROWS = 1024
MERGED_ROWS = 64
# Finding a bad row takes about two calls, so this bounds the work of a request.
MAX_BAD_ROWS = 1000
MAX_MESSAGE_LENGTH = 500

Job = Iterator[None]


@dataclass
class _Batch:
    """Small requests that wait for one call. Each has its number of rows and its future."""

    scorer: Scorer
    rows: list[Any] = field(default_factory=list)
    requests: list[tuple[int, asyncio.Future[Scores]]] = field(default_factory=list)


class ScoringQueue:
    """Scores requests in turn. Nothing waits for a timer: a batch is whatever arrived before its turn came."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._open_batch: _Batch | None = None
        self._logged: set[type] = set()

    def submit(self, scorer: Scorer, query: Query) -> asyncio.Future[Scores]:
        """Returns the future of a query's scores. It fails with `Refusal` if the query as a whole is wrong."""
        future = asyncio.get_running_loop().create_future()
        rows, context = query
        if context is None and type(rows) is list and 0 < len(rows) <= MERGED_ROWS:
            batch = self._open_batch
            if batch is None or batch.scorer is not scorer or len(batch.rows) + len(rows) > CALL_ROWS:
                batch = self._open_batch = _Batch(scorer)
                self._add(self._score_together(batch))
            batch.rows += rows
            batch.requests.append((len(rows), future))
        else:
            self._add(self._score_alone(scorer, query, future))
        return future

    def _add(self, job: Job) -> None:
        if not self._jobs:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._jobs.append(job)

    def _take_turn(self) -> None:
        if next(self._jobs[0], StopIteration) is StopIteration:
            self._jobs.popleft()
        else:
            self._jobs.rotate(-1)
        if self._jobs:
            asyncio.get_running_loop().call_soon(self._take_turn)

    def _score_together(self, batch: _Batch) -> Job:
        if self._open_batch is batch:
            self._open_batch = None
        try:
            outputs = _call(batch.scorer, batch.rows, None)
        except Exception:
            outputs = None
        start = 0
        for rows, future in batch.requests:
            stop = start + rows
            if outputs is None:
                # Apart, so that no request waits for the search for another's bad rows.
                self._add(self._score_alone(batch.scorer, Query(batch.rows[start:stop]), future))
            elif not future.cancelled():
                future.set_result(Scores({name: values[start:stop] for name, values in outputs.items()}, {}))
            start = stop
        yield from ()

    def _score_alone(self, scorer: Scorer, query: Query, future: asyncio.Future[Scores]) -> Job:
        try:
            scores = yield from self._score_by_halving(scorer, query)
        except Exception as error:
            if not future.cancelled():
                future.set_exception(error)
        else:
            if not future.cancelled():
                future.set_result(scores)

    def _score_by_halving(self, scorer: Scorer, query: Query) -> Generator[None, None, Scores]:
        """Halves each range of rows that fails, down to the bad rows. It yields between two calls."""
        rows, context = query
        scores = Scores({name: [None] * len(rows) for name in scorer.outputs}, {})
        ranges = [(start, min(start + CALL_ROWS, len(rows))) for start in range(0, len(rows), CALL_ROWS)][
            ::-1
        ]
        has_failed = False
        while ranges:
            start, stop = ranges.pop()
            try:
                scores.write(start, _call(scorer, rows[start:stop], context))
            except Exception as error:
                if not has_failed:
                    self._require_sound(scorer, query)
                    has_failed = True
                if stop - start > 1:
                    middle = (start + stop) // 2
                    ranges += [(middle, stop), (start, middle)]
                else:
                    try:
                        scores.write(start, _call(scorer, [_flattened(rows[start], error)], context))
                    except Exception:
                        scores.errors[start] = self._message_of(error)
            if len(scores.errors) > MAX_BAD_ROWS:
                index, message = next(iter(scores.errors.items()))
                raise Refusal(
                    "unscorable", f"Over {MAX_BAD_ROWS:,} rows are bad. The first is row {index}: {message}"
                )
            if ranges:
                yield
        return scores

    def _require_sound(self, scorer: Scorer, query: Query) -> None:
        """Raises `Refusal` for what fails even with no rows, such as a bad context or a table that lacks a column."""
        try:
            _call(scorer, query.rows[:0], query.context)
        except Exception as error:
            raise Refusal("unscorable", self._message_of(error)) from None

    def _message_of(self, error: Exception) -> str:
        if isinstance(error, InputError):
            # It may quote half an emoji, which no response can hold.
            return str(error)[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.warning("Scoring failed unexpectedly: %.*r", MAX_MESSAGE_LENGTH, error, exc_info=error)
        return f"It cannot be scored: {error!r}"[:MAX_MESSAGE_LENGTH]


def _flattened(row: Any, error: Exception) -> dict[str, Any]:
    """Returns a record with its lists and objects as JSON text. If it has none, raises `error`.

    `score` reads them so, as does a call in which other rows have plain values there. Alone, it must fare the same.
    """
    if not (type(row) is dict and (nested := [key for key in row if isinstance(row[key], list | dict)])):
        raise error
    return row | {key: as_json(row[key]) for key in nested}


def _call(scorer: Scorer, rows: Any, context: dict[str, Any] | None) -> dict[str, list[Any]]:
    arrays = scorer.predict_labels(rows) if context is None else scorer.rank_labels(context, rows)
    outputs = {name: probabilities.tolist() for name, probabilities in arrays.items()}
    if math.isnan(sum(map(sum, outputs.values()))):
        raise InputError("The model gives it no probability.")
    return outputs
