"""Making a challenger: training it, putting it through the gate, and storing its bundle."""

import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from clickcross.common.errors import InputError
from clickcross.common.paths import children, move_folder, remove
from clickcross.etl.stages.count import CountStage
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.baselines import Baselines
from clickcross.jobs.pipeline.distributions import measure_distributions
from clickcross.jobs.pipeline.holdout_scores import HoldoutRows
from clickcross.jobs.pipeline.leaks import LeakEvidence
from clickcross.jobs.pipeline.plan import ModelPlan, RunPlan
from clickcross.jobs.pipeline.refresh_history import refresh_history
from clickcross.jobs.pipeline.retrain_policy import settings_fingerprint
from clickcross.jobs.pipeline.training import TrainedWeights, train_weights
from clickcross.serving.bundle import MANIFEST_FILE, Lineage, Manifest, checksums_of
from clickcross.serving.drift.reference import save_distributions
from clickcross.serving.model_registry import Registry
from clickcross.serving.predictor import Predictor
from clickcross.train.engine.checkpoint import CHECKPOINT_FILE, SHARDS_FOLDER
from clickcross.train.engine.job import EVALUATED_FILE
from clickcross.train.engine.outcome import WEIGHTS_FILE
from clickcross.train.evaluation import gate
from clickcross.train.evaluation.breakdowns import calibration_curve, metrics_and_segments
from clickcross.train.evaluation.decision import GateDecision
from clickcross.train.evaluation.label_gate import LabelHoldout, judge_labels, with_labels

log = logging.getLogger(__name__)

# The final weights, which have learned the holdout, only get a sanity check on this many rows.
SANITY_ROWS = 50_000


def train_challenger(warehouse: Warehouse, plan: RunPlan, model: ModelPlan) -> None:
    """Trains and gates the model in a working folder, which survives a kill, and then moves the bundle into place."""
    config = plan.config
    events = plan.state.events
    registry = Registry(warehouse.models)
    work = registry.work_path / model.checkpoint_id
    parent = plan.state.champion.manifest if model.mode == "warm" else None
    if not config.source.time:
        log.info("The logs have no time column, so the holdout is a seeded random sample of the newest rows.")
    trained = train_weights(
        config,
        warehouse,
        events,
        plan.window,
        model.days,
        model.encoding.id,
        work,
        plan.policy.champion_split,
        parent,
    )
    trained.encoding.save(work)
    holdout = HoldoutRows(warehouse, events, plan.window, trained.split, config.spec, config.train.device)
    leaks = LeakEvidence(warehouse, plan)
    baselines = Baselines(warehouse, plan, model, holdout, leaks)
    totals = list(map(CountStage(warehouse, events, config.spec).label_totals, plan.window))
    positives = {name: sum(day[name].positives for day in totals) for name in config.labels}
    # Each of the two leaves a core idle for most of its time.
    with ThreadPoolExecutor(1) as thread:
        distributions = thread.submit(measure_distributions, warehouse, events, plan.window, trained.encoding)
        decision = _judge(config, holdout, baselines, trained, work, positives)
    save_distributions(work, distributions.result())
    refresh_history(config, warehouse, events, work, plan.options.until)
    choice = config.choice_in(warehouse.vocabulary.snapshot().record)
    Manifest(
        id=model.id,
        created=datetime.now(UTC),
        config=config.model_dump(mode="json"),
        columns=list(events.deliveries.columns),
        query_schema=events.deliveries.query_schema,
        encoding=model.encoding.id,
        delta_versions={"events": events.version, "features": warehouse.features.snapshot().version},
        days=(parent.days if parent else {}) | {day: events.mature_content_ids(day) for day in model.days},
        split=trained.split._asdict(),
        rows=trained.rows,
        holdout_clicks=trained.holdout_clicks,
        lineage=Lineage(
            mode=model.mode,
            why=model.why,
            champion=plan.state.champion.id,
            full_day=parent.lineage.full_day if parent else plan.window[-1],
            settings=settings_fingerprint(config),
            boundaries=model.encoding.boundaries,
        ),
        outcome=trained.outcome,
        gate=decision,
        baseline_config=baselines.next_baseline_config(decision),
        leaks=sorted(leaks.found),
        automatic=choice.additions if choice else [],
        checksums=checksums_of(work),
    ).save(work)
    # The checkpoint goes first: it is of no use without the evaluated weights.
    for leftover in [
        work / CHECKPOINT_FILE,
        work / SHARDS_FOLDER,
        work / EVALUATED_FILE,
        *children(work, ".*"),
    ]:
        remove(leftover)
    move_folder(work, registry.path / model.id, last=MANIFEST_FILE)


def _judge(
    config: Config,
    holdout: HoldoutRows,
    baselines: Baselines,
    trained: TrainedWeights,
    work: Path,
    window_positives: dict[str, int],
) -> GateDecision:
    """Scores the holdout with the challenger and its baseline, and returns the gate's decision with the metrics."""
    label_scores = holdout.score(
        work, Predictor(trained.encoding, config.model, work / EVALUATED_FILE), config.metrics.columns
    )
    logits, labels, weights, _ = scores = label_scores.clicks
    if not weights.any():
        raise InputError("Every row of the holdout has a weight of 0, so no model can be judged.")
    final = Predictor(trained.encoding, config.model, work / WEIGHTS_FILE)
    final_scores = holdout.score(work, final, max_rows=SANITY_ROWS)
    challenger = gate.HoldoutPredictions(
        labels, weights, logits, final_scores.clicks.logits, trained.base_rate
    )
    metrics, segments = metrics_and_segments(scores, config.metrics)
    details = {"metrics": metrics, "segments": segments, "calibration_curve": calibration_curve(scores)}
    baseline = baselines.baseline()
    champion = baselines.champion_metrics(len(labels), has_baseline=baseline is not None)
    decision = gate.judge(challenger, baseline, config.gate, baselines.suspicion(), champion)
    parents = {name: label.after for name, label in config.labels.items()}
    further = judge_labels(
        LabelHoldout(parents, window_positives, label_scores, final_scores.logits),
        baseline,
        config.gate,
        config.metrics,
        champion,
    )
    return with_labels(decision.model_copy(update=details), further)
