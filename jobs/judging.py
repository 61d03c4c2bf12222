"""Scoring raw events: the challenger and the champion meet the holdout through their own encodings."""

from pathlib import Path

import torch

from clickcross.etl.cut import Cut
from clickcross.etl.events import Events, RawRows
from clickcross.features.encoding import Encoding
from clickcross.jobs.training_plan import LATE_SHARE, Planner
from clickcross.train import gate
from clickcross.train.bundle import WEIGHTS_FILE, Manifest, Verdict
from clickcross.train.metrics import Metrics
from clickcross.train.recipe import EVALUATED_FILE
from clickcross.train.registry import Registry
from clickcross.train.scorer import Predictor, Scorer


def logits_on(rows: RawRows, model: Predictor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows' labels, and the model's logits."""
    parts = [(torch.tensor(labels, dtype=torch.float32), model.logits(columns)) for columns, labels in rows]
    return torch.cat([labels for labels, _ in parts]), torch.cat([logits for _, logits in parts])


def judge_challenger(
    events: Events, planner: Planner, cut: Cut, base_rate: float, work: Path, registry: Registry
) -> Verdict:
    """The verdict on the model in `work`."""
    config, days, champion = planner.config, planner.window, planner.champion

    def on_holdout(model: Predictor) -> tuple[torch.Tensor, torch.Tensor]:
        return logits_on(events.rows_from(days, cut.holdout, model.columns), model)

    encoding, model = Encoding.load(work), config.model.model_dump()
    labels, evaluated = on_holdout(Predictor(encoding, model, work / EVALUATED_FILE))
    _, finished = on_holdout(Predictor(encoding, model, work / WEIGHTS_FILE))
    holdout = gate.Holdout(labels, evaluated, finished, base_rate)

    # Rows that the champion has learned would flatter it. Then its own verdict's metrics stand in, if
    # they are of the same rows; failing that, the challenger is judged as a first model.
    rival: torch.Tensor | Metrics | None = None
    if planner.seen and cut.holdout >= planner.seen.end:
        _, rival = on_holdout(Scorer(registry.folder()))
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
