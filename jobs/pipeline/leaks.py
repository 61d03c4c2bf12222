"""Which features leak the label, and which of those leaks are new since the champion."""

from typing import Any

from clickcross.etl.stages.count import CountStage
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.definitions import Definitions
from clickcross.features.encoding.spec import Spec
from clickcross.jobs.pipeline.plan import RunPlan


def definitions_of(config: dict[str, Any]) -> Definitions:
    """Returns the features and crosses of a dumped config."""
    return Definitions.model_validate({key: config[key] for key in ("features", "crosses")})


class LeakEvidence:
    """The signs of label leaks in a run's training window.

    Attributes:
        found: The evidence for each leaking feature of the current config.
    """

    def __init__(self, warehouse: Warehouse, plan: RunPlan) -> None:
        self._warehouse = warehouse
        self._plan = plan
        self.found = CountStage(warehouse, plan.state.events, plan.config.spec).leaks(plan.window)

    def new(self) -> dict[str, str]:
        """Returns the leaks that the champion did not have too. One of format 1 counts as having had any."""
        known: list[str] = []
        if champion := self._plan.state.champion.manifest:
            known = list(champion.config["features"]) if champion.leaks is None else champion.leaks
        return {name: evidence for name, evidence in self.found.items() if name not in known}

    def removed_from(self, other_config: dict[str, Any]) -> dict[str, str]:
        """Returns the leaking features that another config has and the current one lacks."""
        plan = self._plan
        other = Spec.of(definitions_of(other_config), plan.config.source.timezone)
        kept = set(map(plan.config.spec.definition_of, plan.config.spec.features))
        removed = [name for name in other.features if other.definition_of(name) not in kept]
        if not removed:
            return {}
        return CountStage(self._warehouse, plan.state.events, other, removed).leaks(plan.window)
