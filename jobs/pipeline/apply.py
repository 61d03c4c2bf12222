"""Applying a run's plan: fit, encode, `cross_stats`, train, gate and promote. The caller holds the write lock."""

import logging
from dataclasses import replace

from clickcross.common.errors import NeedsAttention
from clickcross.common.progress import timed
from clickcross.etl.stages.cross_stats import CrossStatsStage
from clickcross.etl.stages.encode import EncodeStage
from clickcross.etl.stages.fit import FittedEncoding, apply_fit
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.spec import Spec
from clickcross.jobs.pipeline.automatic.encoding import current_spec, search_anew
from clickcross.jobs.pipeline.check_days import CheckResult
from clickcross.jobs.pipeline.plan import ModelPlan, RunPlan, plan_full_retrain, plan_model
from clickcross.jobs.pipeline.promotion import is_refused_too_often, promote_challenger
from clickcross.jobs.pipeline.refresh_history import refresh_history
from clickcross.jobs.pipeline.results import FeaturesResult, RunResult
from clickcross.jobs.pipeline.runs_table import record_runs
from clickcross.jobs.pipeline.tracking.pending import log_pending, mark_pending
from clickcross.serving.bundle import Manifest
from clickcross.serving.model_registry import Registry

log = logging.getLogger(__name__)


def build_features(
    warehouse: Warehouse, plan: RunPlan, checked: CheckResult
) -> tuple[FeaturesResult, ModelPlan | None]:
    """Brings the tables up to what training will read. Returns what was done, and the model that is due."""
    seconds = dict(checked.seconds)
    if damage := plan.state.champion.damage:
        log.warning("%s is damaged or missing, so a new model is due.", damage.path)
    # Before anything else can fail: the champion may have to serve another day.
    with timed(seconds, "encode"):
        _refresh_champion(warehouse, plan)
    with timed(seconds, "fit"):
        encoding = apply_fit(warehouse, plan.state.events, plan.encoding)
    model = plan_model(plan, encoding)
    if model and model.mode == "full":
        model = _search(warehouse, plan, encoding, model.why, seconds)
    encoding = model.encoding if model else encoding
    spec = model.spec if model else plan.config.spec_in(plan.state.vocabulary)
    with timed(seconds, "encode"):
        encoded, truncated = _encode(warehouse, plan, spec, encoding, model)
    with timed(seconds, "cross_stats"):
        crossed = _count_crosses(warehouse, plan, spec, encoding, [*plan.window, *checked.left_out])
    features = FeaturesResult(
        encoding=encoding.id,
        days=plan.window,
        left_out=checked.left_out,
        rows_left_out=checked.rows_left_out,
        rows_too_old=checked.rows_too_old,
        counted=checked.counted,
        encoded=encoded,
        crossed=crossed,
        cut_values=truncated,
        seconds=seconds,
        labels=checked.labels,
    )
    return features, model


def train_model(
    warehouse: Warehouse, plan: RunPlan, model: ModelPlan | None, features: FeaturesResult, promote: bool
) -> RunResult:
    """Trains and gates the model that is due, if any, and with `promote` makes it the champion if it passes.

    Then it logs to MLflow, if that is in use.

    Raises:
        NeedsAttention: A person must decide about the challenger. See `promote_challenger`.
    """
    try:
        result = _train_and_promote(warehouse, plan, model, features, promote)
    except NeedsAttention:
        log_pending(Registry(warehouse.models))
        raise
    log_pending(Registry(warehouse.models))
    return result


def _train_and_promote(
    warehouse: Warehouse, plan: RunPlan, model: ModelPlan | None, features: FeaturesResult, promote: bool
) -> RunResult:
    registry = Registry(warehouse.models)
    seconds = {"train": 0.0}
    try:
        if model is None:
            assert plan.state.champion.manifest
            result = _result(plan, registry, plan.state.champion.manifest, False, features, seconds)
            return replace(result, mode="none", why=plan.training.why)
        with timed(seconds, "train"):
            challenger, is_new = _train_or_load(warehouse, plan, model)
        if promote and model.mode == "warm" and is_refused_too_often(plan, registry, challenger):
            why = f"{plan.config.gate.max_refusals} challengers were refused"
            model = _search(warehouse, plan, model.encoding, why, features.seconds)
            with timed(features.seconds, "encode"):
                encoded, truncated = _encode(warehouse, plan, model.spec, model.encoding, model)
            with timed(features.seconds, "cross_stats"):
                days = [*plan.window, *features.left_out]
                crossed = _count_crosses(warehouse, plan, model.spec, model.encoding, days)
            features = replace(
                features,
                encoding=model.encoding.id,
                encoded=features.encoded + encoded,
                crossed=features.crossed + crossed,
                cut_values=truncated,
            )
            with timed(seconds, "train"):
                challenger, is_new = _train_or_load(warehouse, plan, model)
        if promote:
            promote_challenger(warehouse, plan, challenger)
        return _result(plan, registry, challenger, is_new, features, seconds)
    finally:
        # A rollback during the run could not refresh the model that it brought back.
        if registry.champion() != plan.state.champion.id:
            _refresh_champion(warehouse, plan)


def _refresh_champion(warehouse: Warehouse, plan: RunPlan) -> None:
    registry = Registry(warehouse.models)
    if (champion := registry.champion()) and not registry.damage(champion, quick=True):
        refresh_history(
            plan.config, warehouse, plan.state.events, registry.folder(champion), plan.options.until
        )


def _search(
    warehouse: Warehouse, plan: RunPlan, encoding: FittedEncoding, why: str, seconds: dict[str, float]
) -> ModelPlan:
    """Returns the plan of a full retrain, after any search for crosses and counts."""
    config = plan.config
    if config.auto.is_on:
        with timed(seconds, "search"):
            split = plan.policy.champion_split
            encoding = search_anew(config, warehouse, plan.state.events, plan.window, split, encoding)
    return plan_full_retrain(plan, encoding, current_spec(config, warehouse), why)


def _count_crosses(
    warehouse: Warehouse, plan: RunPlan, spec: Spec, encoding: FittedEncoding, days: list[str]
) -> list[str]:
    stage = CrossStatsStage(
        warehouse, plan.state.events, spec, plan.config.cross_stats.max_cells, encoding.id
    )
    return stage.apply(stage.plan(days))


def _encode(
    warehouse: Warehouse, plan: RunPlan, spec: Spec, encoding: FittedEncoding, model: ModelPlan | None
) -> tuple[list[str], dict[str, int]]:
    """Returns the days that were encoded, and each feature's truncated values in the window."""
    training_days = model.days if model and not _is_trained(warehouse, model) else []
    stage = EncodeStage(warehouse, plan.state.events, spec, encoding.id, training_days)
    return stage.apply(stage.plan(plan.window)), stage.truncated_values(plan.window)


def _is_trained(warehouse: Warehouse, model: ModelPlan) -> bool:
    return Registry(warehouse.models).damage(model.id) is None


def _train_or_load(warehouse: Warehouse, plan: RunPlan, model: ModelPlan) -> tuple[Manifest, bool]:
    """Returns the challenger's manifest, and whether it was trained now."""
    is_new = not _is_trained(warehouse, model)
    if is_new:
        # torch takes seconds to import, which a run with nothing to do should not pay.
        from clickcross.jobs.pipeline.challenger import train_challenger

        mark_pending(Registry(warehouse.models), model.id)
        train_challenger(warehouse, plan, model)
    record_runs(warehouse)
    return Manifest.load(Registry(warehouse.models).folder(model.id)), is_new


def _result(
    plan: RunPlan,
    registry: Registry,
    manifest: Manifest,
    is_new: bool,
    features: FeaturesResult,
    seconds: dict[str, float],
) -> RunResult:
    reported = {"epochs", "workers", "transport", "device", "precision", "rows_per_second"}
    return RunResult(
        model_id=manifest.id,
        model=manifest.config["model"]["name"],
        path=registry.folder(manifest.id),
        trained=is_new,
        mode=manifest.lineage.mode,
        why=manifest.lineage.why,
        promoted=registry.champion() == manifest.id,
        passed=manifest.gate.passed,
        gate=manifest.gate.reason,
        champion=registry.champion(),
        rows=manifest.rows,
        holdout="newest" if plan.config.source.time else "random",
        holdout_clicks=manifest.holdout_clicks,
        auc_interval=manifest.auc_interval,
        metrics=manifest.gate.metrics,
        segments=manifest.gate.segments,
        labels={name: label.summary for name, label in manifest.gate.labels.items()},
        automatic=manifest.automatic,
        features=features,
        ingest=None,
        seconds=features.seconds | seconds,
        **manifest.outcome.model_dump(include=reported),
    )
