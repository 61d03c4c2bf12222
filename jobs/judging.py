"""Scoring raw events: the challenger and the champion meet the holdout through their own encodings."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch

from clickcross.etl.cut import Cut
from clickcross.etl.events import Events, Labelled
from clickcross.etl.history import Histories
from clickcross.etl.verdicts import Verdicts
from clickcross.etl.warehouse import Warehouse
from clickcross.features.encoding import Encoding
from clickcross.features.errors import InputError
from clickcross.features.track_record import load_records
from clickcross.jobs.training_plan import LATE_SHARE, Planner
from clickcross.train import gate
from clickcross.train.bundle import WEIGHTS_FILE, Manifest, Verdict
from clickcross.train.metrics import Metrics
from clickcross.train.recipe import EVALUATED_FILE
from clickcross.train.registry import Registry
from clickcross.train.scorer import Predictor, Scorer


class Scores(NamedTuple):
    logits: torch.Tensor
    labels: torch.Tensor
    weights: torch.Tensor


def scored_events(rows: Iterable[Labelled], model: Predictor, history: dict[str, dict[str, Path]]) -> Scores:
    """`history` has the track records of each day, so that every row meets those of its own time."""
    parts = []
    for day, of_day in groupby(rows, lambda part: part.day):
        records = load_records(model.encoding, history[day])
        for _, raw, labels, weights in of_day:
            logits = model.logits(raw._replace(history=records))
            parts.append((logits, torch.tensor(labels, dtype=torch.float32), torch.tensor(weights)))
    return Scores(*map(torch.cat, zip(*parts, strict=True)))


def judge_challenger(
    warehouse: Warehouse, events: Events, planner: Planner, cut: Cut, base_rate: float, work: Path
) -> Verdict:
    """The verdict on the model in `work`."""
    config, champion, verdicts = planner.config, planner.champion, Verdicts(warehouse, events)
    days = [day for day in planner.window if events.days[day].total.newest_order >= cut.holdout]

    def on_holdout(folder: Path, model: Predictor) -> Scores:
        spec = model.encoding.spec
        history = Histories(warehouse, events, verdicts, spec).files(folder, days)
        return scored_events(events.rows_in(days, range(cut.holdout, cut.end), spec), model, history)

    encoding, model = Encoding.load(work), config.model.model_dump()
    evaluated, labels, weights = on_holdout(work, Predictor(encoding, model, work / EVALUATED_FILE))
    if not weights.any():
        raise InputError("Every row of the holdout has a weight of 0, so no model can be judged.")
    finished = on_holdout(work, Predictor(encoding, model, work / WEIGHTS_FILE)).logits
    holdout = gate.Holdout(labels, weights, evaluated, finished, base_rate)

    # Rows that the champion has learned would flatter it. Then its own verdict's metrics stand in, if
    # they are of the same rows; failing that, the challenger is judged as a first model.
    rival: torch.Tensor | Metrics | None = None
    if planner.seen and cut.holdout >= planner.seen.end:
        folder = Registry(warehouse.models).folder()
        rival = on_holdout(folder, Scorer(folder)).logits
    elif champion and planner.seen and _judged_on_the_same_rows(champion, events, cut, len(labels)):
        rival = champion.gate.metrics
    return gate.judge(holdout, rival, config.gate)


def _judged_on_the_same_rows(champion: Manifest, events: Events, cut: Cut, rows: int) -> bool:
    """A few late rows aside."""
    if champion.cut["holdout"] != cut.holdout or rows > (1 + LATE_SHARE) * champion.rows["holdout"]:
        return False
    replaced = [day for day, parts in champion.days.items() if not events.still_holds(day, parts)]
    return rows >= champion.rows["holdout"] and not events.groups_from(
        events.days.keys() & replaced, cut.holdout
    )
