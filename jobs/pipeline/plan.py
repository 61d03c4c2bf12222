"""Planning a run: pure functions from the warehouse's state to what is due. `status` shows the same plan.

There are two plans, since the model's depends on the encoding, which only exists once the first is applied.
"""

from dataclasses import dataclass
from datetime import date
from typing import Literal

from clickcross.common.fingerprint import fingerprint
from clickcross.etl.freshness import Freshness
from clickcross.etl.stages.fit import FitPlan, FittedEncoding, current_encoding, plan_fit
from clickcross.etl.stages.history import history_fingerprint
from clickcross.features.encoding.spec import Spec
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.retrain_policy import ASKED_FOR, RetrainPolicy, settings_fingerprint
from clickcross.jobs.pipeline.state import WarehouseState


@dataclass(frozen=True)
class RunOptions:
    """What the caller of a run asks for, besides the config."""

    # The last day to use; by default the newest.
    until: date | None = None
    # Whether to retrain in full, and whether to fit the bucket boundaries anew.
    full: bool = False
    refit: bool = False


@dataclass(frozen=True)
class RunPlan:
    """What a run has to do, with what that was worked out from."""

    config: Config
    options: RunOptions
    state: WarehouseState
    policy: RetrainPolicy
    # The days that training may use, oldest first.
    window: list[str]
    # The encoding to use as it is, or the one to fit.
    encoding: FittedEncoding | FitPlan
    # Whether a new model is due, and why.
    training: Freshness


@dataclass(frozen=True)
class ModelPlan:
    """The challenger that a run trains."""

    # It includes a hash of all that decides the model and the gate's decision, so a rerun finds the model trained.
    id: str
    # The same without the number of ranks, so that a rerun on any number finds the checkpoint.
    checkpoint_id: str
    encoding: FittedEncoding
    # That of the encoding: the config's, with what a search has added.
    spec: Spec
    mode: Literal["full", "warm"]
    why: str
    # The days that it reads.
    days: list[str]


def plan_run(config: Config, state: WarehouseState, options: RunOptions) -> RunPlan:
    """Returns the training window, the encoding to use or to fit, and whether a new model is due."""
    window = state.day_checks.window(options.until, config.train.window_days)
    policy = RetrainPolicy(config, state, window)
    if not window:
        training = Freshness("waiting", "no day is usable")
    elif why := policy.why_due(options.full):
        training = Freshness("stale" if state.champion.manifest else "missing", why)
    else:
        training = Freshness("fresh", policy.why_not_due())
    spec = config.spec_in(state.vocabulary)
    # Late rows alone are no reason to fit again.
    kept = None if training.due or options.refit else current_encoding(state.vocabulary, spec)
    encoding = kept or plan_fit(
        state.vocabulary,
        state.day_checks,
        config.spec,
        window,
        config.holdout,
        policy.champion_split,
        options.refit,
        config.choice_in(state.vocabulary),
    )
    return RunPlan(config, options, state, policy, window, encoding, training)


def plan_model(plan: RunPlan, encoding: FittedEncoding) -> ModelPlan | None:
    """Returns the challenger to train under this encoding, or None if none is due."""
    if not _is_model_due(plan, encoding):
        return None
    spec = plan.config.spec_in(plan.state.vocabulary)
    why = ASKED_FOR if plan.options.full else plan.policy.why_full(encoding.boundaries)
    if why:
        return plan_full_retrain(plan, encoding, spec, why)
    why = f"from {plan.state.champion.id}"
    return ModelPlan(
        *_ids(plan, encoding, spec, "warm"), encoding, spec, "warm", why, plan.policy.warm_start_days()
    )


def plan_full_retrain(plan: RunPlan, encoding: FittedEncoding, spec: Spec, why: str) -> ModelPlan:
    """Returns a challenger that learns the whole window from scratch, under an encoding of this spec."""
    return ModelPlan(*_ids(plan, encoding, spec, "full"), encoding, spec, "full", why, plan.window)


def _is_model_due(plan: RunPlan, encoding: FittedEncoding) -> bool:
    champion = plan.state.champion.manifest
    has_new_boundaries = (
        plan.options.refit and champion and champion.lineage.boundaries != encoding.boundaries
    )
    return bool(plan.training.due or (has_new_boundaries and not plan.policy.is_champion_ahead))


def _ids(plan: RunPlan, encoding: FittedEncoding, spec: Spec, mode: str) -> tuple[str, str]:
    """Returns the model's id and its checkpoint's."""
    state = plan.state
    days = {
        day: (
            state.events.days[day].fingerprint,
            history_fingerprint(state.day_checks, spec, day),
            state.events.mature_rows(day),
        )
        for day in plan.window
    }

    def id_under(config: Config) -> str:
        digest = fingerprint((encoding.id, days, settings_fingerprint(config), mode, state.champion.id))
        return f"{plan.window[-1]}-{config.model.short_name}-{digest[:10]}"

    return id_under(plan.config), id_under(
        plan.config.with_values({"train.workers": 1, "train.backend": "auto"})
    )
