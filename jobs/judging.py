"""Scoring raw events: the challenger and the champion meet the holdout through their own encodings."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import torch

from clickcross.etl.cut import Cut
from clickcross.etl.events import Events, Labelled
from clickcross.etl.history import Histories
from clickcross.etl.verdicts import Verdicts
from clickcross.etl.warehouse import Warehouse
from clickcross.features.encoding import Encoding
from clickcross.features.errors import InputError
from clickcross.features.track_record import load_records
from clickcross.features.values import as_text, canonical_ids
from clickcross.jobs.training_plan import LATE_SHARE, Planner
from clickcross.train import gate
from clickcross.train.bundle import WEIGHTS_FILE, Manifest, Verdict
from clickcross.train.evaluation import Scores, calibration_curve, describe
from clickcross.train.metrics import Metrics
from clickcross.train.recipe import EVALUATED_FILE
from clickcross.train.registry import Registry
from clickcross.train.scorer import Predictor, Scorer

# The finished weights only have to prove sane.
SANITY_ROWS = 50_000


def scored_events(
    rows: Iterable[Labelled],
    model: Predictor,
    history: dict[str, dict[str, Path]],
    columns: Sequence[str] = (),
) -> Scores:
    """`history` has the track records of each day, so that every row meets those of its own time."""
    parts = []
    for day, of_day in groupby(rows, lambda part: part.day):
        records = load_records(model.encoding, history[day])
        for _, raw, labels, weights, _ in of_day:
            logits = model.logits(raw._replace(history=records))
            ids = {name: as_ids(name, raw.columns[name]) for name in columns}
            parts.append(
                Scores(logits, torch.tensor(labels, dtype=torch.float32), torch.tensor(weights), ids)
            )
    return Scores.joined(parts)


def as_ids(name: str, column: pa.Array) -> pa.Array:
    if pa.types.is_nested(column.type):
        raise InputError(f"The metrics cannot be grouped by {name!r}, which holds lists or maps.")
    return canonical_ids(as_text(column))


def judge_challenger(
    warehouse: Warehouse, events: Events, planner: Planner, cut: Cut, base_rate: float, work: Path
) -> Verdict:
    """The verdict on the model in `work`."""
    config, champion, verdicts = planner.config, planner.champion, Verdicts(warehouse, events)
    days, orders = events.days_from(planner.window, cut.holdout), range(cut.holdout, cut.end)

    def on_holdout(
        folder: Path, model: Predictor, columns: Sequence[str] = (), most: int | None = None
    ) -> Scores:
        spec = model.encoding.spec
        history = Histories(warehouse, events, verdicts, spec).files(folder, days)
        with closing(events.rows_in(days, orders, [*spec.columns, *columns])) as rows:
            return scored_events(_first(rows, most) if most else rows, model, history, columns)

    encoding, model = Encoding.load(work), config.model.model_dump()
    scores = on_holdout(work, Predictor(encoding, model, work / EVALUATED_FILE), config.metrics.columns)
    evaluated, labels, weights, _ = scores
    if not weights.any():
        raise InputError("Every row of the holdout has a weight of 0, so no model can be judged.")
    finished = on_holdout(work, Predictor(encoding, model, work / WEIGHTS_FILE), most=SANITY_ROWS).logits
    holdout = gate.Holdout(labels, weights, evaluated, finished, base_rate)

    # Rows that the champion has learned would flatter it. Then its own verdict's metrics stand in, if
    # they are of the same rows; failing that, the challenger is judged as a first model.
    rival: torch.Tensor | Metrics | None = None
    if planner.seen and cut.holdout >= planner.seen.end:
        folder = Registry(warehouse.models).folder()
        rival = on_holdout(folder, Scorer(folder)).logits
    elif champion and planner.seen and _judged_on_the_same_rows(champion, events, cut, len(labels)):
        rival = champion.gate.metrics
    metrics, segments = describe(scores, config.metrics)
    details = {"metrics": metrics, "segments": segments, "calibration_curve": calibration_curve(scores)}
    return gate.judge(holdout, rival, config.gate).model_copy(update=details)


def _first(rows: Iterable[Labelled], count: int) -> Iterator[Labelled]:
    for part in rows:
        yield part.taken(slice(count))
        if (count := count - len(part.labels)) <= 0:
            return


def _judged_on_the_same_rows(champion: Manifest, events: Events, cut: Cut, rows: int) -> bool:
    """A few late rows aside."""
    if champion.cut["holdout"] != cut.holdout or rows > (1 + LATE_SHARE) * champion.rows["holdout"]:
        return False
    replaced = [day for day, parts in champion.days.items() if not events.still_holds(day, parts)]
    return rows >= champion.rows["holdout"] and not events.groups_from(
        events.days.keys() & replaced, cut.holdout
    )
