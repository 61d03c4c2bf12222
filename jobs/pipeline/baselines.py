"""The baseline: the model that a challenger must match on the holdout.

If the config is unchanged, the baseline is the champion, unless that has learned the holdout. Otherwise the best config
so far is trained on the challenger's rows, so that small regressions cannot add up.
"""

import logging
from datetime import date
from typing import Any

from clickcross.common.errors import DamagedFile, InputError, NeedsAttention
from clickcross.etl.stages.split import find_split
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.automatic import AutoSettings
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.labels import Label, common_labels
from clickcross.features.encoding.spec import Spec
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.automatic.encoding import encode_anew
from clickcross.jobs.pipeline.holdout_scores import HoldoutRows
from clickcross.jobs.pipeline.leaks import LeakEvidence, definitions_of
from clickcross.jobs.pipeline.plan import ModelPlan, RunPlan
from clickcross.jobs.pipeline.promotion import earlier_challengers
from clickcross.jobs.pipeline.training import train_weights
from clickcross.serving.bundle import BaselineConfig, Manifest
from clickcross.serving.model_registry import Registry
from clickcross.serving.predictor import Predictor
from clickcross.serving.scorer import Scorer
from clickcross.train.engine.outcome import WEIGHTS_FILE
from clickcross.train.evaluation.decision import GateDecision
from clickcross.train.evaluation.gate import Baseline, ChampionMetrics
from clickcross.train.evaluation.labels import LabelScores
from clickcross.train.settings import ModelSettings, TrainSettings

log = logging.getLogger(__name__)

# These say where a model is trained, not which.
INFRASTRUCTURE_KEYS = {"workers", "backend", "device", "checkpoint_every", "timeout"}
# In standard errors. A changed config gets less benefit of the doubt than a new day, and none after a refusal.
CHANGED_CONFIG_SLACK = 1


def hyperparameters(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the parts of a dumped config that decide a model, as overrides for `Config.with_values`."""
    train = TrainSettings.model_validate(config["train"])
    return {
        **definitions_of(config).model_dump(),
        "labels": config.get("labels", {}),
        "auto": AutoSettings.model_validate(config.get("auto", {})).model_dump(),
        "model": ModelSettings.model_validate(config["model"]).model_dump(),
        **{f"train.{key}": value for key, value in train if key not in INFRASTRUCTURE_KEYS},
    }


def _has_same_fields(config: Config, other: Config) -> bool:
    if config.auto.is_on:
        return config.search_fingerprint == other.search_fingerprint and config.labels == other.labels
    return config.spec == other.spec and not other.auto.is_on


def _without_files(spec: Spec) -> dict[str, Any]:
    return spec.model_dump(exclude={"features": {name: {"pretrained_file"} for name in spec.pretrained}})


class Baselines:
    """Finds, and if need be trains, what the gate compares one challenger with."""

    def __init__(
        self, warehouse: Warehouse, plan: RunPlan, model: ModelPlan, holdout: HoldoutRows, leaks: LeakEvidence
    ) -> None:
        self._warehouse = warehouse
        self._registry = Registry(warehouse.models)
        self._plan = plan
        self._config = plan.config
        self._model = model
        self._holdout = holdout
        self._leaks = leaks
        self._champion = champion = plan.state.champion.manifest
        current = hyperparameters(plan.config.model_dump())
        self._is_config_changed = bool(champion and current != hyperparameters(champion.config))
        self._baseline_config = inherited = champion.baseline_config if champion else None
        if (
            champion
            and self._is_config_changed
            and (not inherited or hyperparameters(inherited.config) == current)
        ):
            self._baseline_config = BaselineConfig(id=champion.id, config=champion.config)
        is_test_due = bool(inherited and inherited.untested and model.mode == "full")
        self._trains_baseline = self._is_config_changed or is_test_due

    def baseline(self) -> Baseline | None:
        """Returns the baseline's scores on the holdout, or None if there is no fair one."""
        if not self._champion:
            return None
        if self._trains_baseline and self._baseline_config:
            return self._retrained(self._champion, self._baseline_config)
        # Rows that the champion has learned would flatter it.
        learned = self._plan.policy.champion_split
        return (
            self._scored(self._champion) if learned and self._holdout.split.holdout >= learned.end else None
        )

    def champion_metrics(self, holdout_rows: int, has_baseline: bool) -> ChampionMetrics | None:
        """Returns how the champion did on its own holdout.

        The challenger must match that where there is no baseline, or where replaced rows may have harmed both.
        """
        champion = self._champion
        if not (champion and self._plan.policy.champion_split):
            return None
        sizes = holdout_rows, champion.rows["holdout"]
        is_same_split = self._config.source.time and champion.split["holdout"] == self._holdout.split.holdout
        # Metrics that came from a leak or from a few clicks need not be matched.
        has_enough_clicks = champion.holdout_clicks >= self._config.gate.min_clicks
        lost_leaks = set(champion.leaks or ()) - self._leaks.found.keys() or self._leaks.removed_from(
            champion.config
        )
        must_match = (
            has_enough_clicks and not lost_leaks and (self._plan.policy.has_replaced_days or not has_baseline)
        )
        champion_labels = {
            name: Label.of_dump(dump) for name, dump in champion.config.get("labels", {}).items()
        }
        judged = {name: label.metrics for name, label in champion.gate.labels.items() if label.judged}
        labels = {
            name: judged[name]
            for name in common_labels(champion_labels, self._config.labels)
            if name in judged
        }
        return ChampionMetrics(
            champion.gate.metrics, min(sizes) / max(sizes) if is_same_split else 0, must_match, labels
        )

    def next_baseline_config(self, decision: GateDecision) -> BaselineConfig | None:
        """Returns the baseline config to store with the challenger; None if that is the challenger's own.

        Its own takes over when it wins in a full retrain, and when a person overrules a refusal. It does so too when
        it passes with other labels, or later configs would have no baseline for those.
        """
        if not (self._trains_baseline and self._baseline_config):
            return self._baseline_config
        if not (decision.passed and decision.baseline_metrics):
            return None
        if hyperparameters(self._baseline_config.config)["labels"] != self._config.model_dump().get(
            "labels", {}
        ):
            return None
        is_warm = self._model.mode == "warm"
        has_won = (decision.metrics["logloss"] or 0) <= (decision.baseline_metrics["logloss"] or 0)
        if has_won and not is_warm:
            return None
        return self._baseline_config.model_copy(update={"untested": is_warm})

    def suspicion(self) -> str | None:
        """Returns a reason to have a person look, whatever the holdout says."""
        for name, evidence in self._leaks.new().items():
            return f"{name} gives the label away: {evidence}"
        if self._plan.state.champion.id and not self._champion and self._was_refused():
            return "these settings were refused before, and the champion's manifest is too damaged to compare with"
        return None

    def _scored(self, champion: Manifest) -> Baseline | None:
        """Returns the champion itself as the baseline, if it can be one."""
        if self._plan.state.champion.damage or not self._plan.policy.champion_split:
            return None
        folder = self._registry.folder(champion.id)
        # With the same config but another spec, its histories count clicks that serving cannot have.
        # Or a file of pretrained vectors changed, which the champion does not need.
        if not self._is_config_changed and _without_files(
            Encoding.stored_spec(folder).declared
        ) != _without_files(self._config.spec):
            return None
        scores = self._holdout.score(folder, Scorer(folder).predictor)
        return Baseline(scores.clicks.logits, label_logits=scores.logits)

    def _retrained(self, champion: Manifest, baseline: BaselineConfig) -> Baseline | None:
        """Returns the baseline config, trained on the challenger's rows."""
        is_warm = self._model.mode == "warm"
        overrides = hyperparameters(baseline.config)
        if is_warm:
            overrides = {key: value for key, value in overrides.items() if key.startswith("train.")}
        try:
            config = self._config.with_values(overrides)
            if leaks := self._leaks.removed_from(baseline.config):
                log.info(
                    "The config of %s cannot be the baseline, since %s leaks the label.",
                    baseline.id,
                    next(iter(leaks)),
                )
                return None
            log.info(
                "The config changed. Training the config of %s on the same rows, as the baseline.",
                baseline.id,
            )
            scores = self._train_and_score(config, champion if is_warm else None)
        except DamagedFile:
            raise
        except (InputError, NeedsAttention) as error:
            log.warning(
                "The config of %s cannot be trained again, so the champion is the baseline. %s",
                baseline.id,
                error,
            )
            return self._scored(champion)
        name = "the champion" if baseline.id == champion.id else baseline.id
        slack = 0 if self._was_refused() else CHANGED_CONFIG_SLACK
        return Baseline(scores.clicks.logits, name, " (its config, on the same rows)", slack, scores.logits)

    def _train_and_score(self, config: Config, parent: Manifest | None) -> LabelScores:
        """Trains this config in a sandbox, and returns its scores of the holdout."""
        plan = self._plan
        events = plan.state.events
        split = self._holdout.split
        window = plan.state.day_checks.window(date.fromisoformat(plan.window[-1]), config.train.window_days)
        # Both must have the same holdout, which a shorter window may be unable to give.
        if parent or find_split(events, window, config.holdout, split) != split:
            window = plan.window
        with self._warehouse.sandbox() as sandbox:
            if parent or (_has_same_fields(config, self._config) and window == plan.window):
                tables = self._warehouse
                encoding = self._model.encoding.id
                days = self._model.days
            else:
                tables = sandbox
                encoding = encode_anew(config, sandbox, events, window, split)
                days = window
            work = sandbox.models / "baseline"
            trained = train_weights(
                config, tables, events, window, days, encoding, work, split, parent, learn_holdout=False
            )
            model = Predictor(trained.encoding, config.model, work / WEIGHTS_FILE)
            return self._holdout.score(tables.encoding_folder(encoding), model)

    def _was_refused(self) -> bool:
        """Whether the gate refused these settings before. A worse config must not pass on its lucky day."""
        earlier = earlier_challengers(self._plan, self._registry)
        return any(not (model.gate.passed or model.gate.undecided) for model in earlier)
