"""The rules that say whether a new model is due, and whether it starts warm from the champion."""

from datetime import date

from clickcross.common.fingerprint import fingerprint
from clickcross.common.settings import as_timedelta
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.split import MIN_UNSEEN_ROWS, Split
from clickcross.features.encoding.labels import label_definitions
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.state import WarehouseState
from clickcross.serving.bundle import Manifest
from clickcross.train.engine.outcome import OPTIMIZER_FILE

# Late rows that are fewer than this share of their day wait for the next full retrain.
LATE_SHARE = 0.1

ASKED_FOR = "it was asked for"


def settings_fingerprint(config: Config) -> str:
    """Returns a fingerprint of the settings that decide a model and the gate's decision on it."""
    # Bundles store these two, but the fingerprints of format 1 lack them.
    unset = {"min_clicks", "max_gain"} - config.gate.model_dump(exclude_defaults=True).keys()
    sections = config.model_dump(
        include={"model", "train", "holdout", "gate"},
        exclude={"train": {"checkpoint_every", "timeout"}, "gate": unset},
    )
    spec = config.search_fingerprint if config.auto.is_on else config.spec.fingerprint
    labels = label_definitions(config.labels).items()
    return fingerprint(spec, sections, config.source.label_delay, *labels)


def invalid_days(model: Manifest, day_checks: DayChecks) -> list[str]:
    """Returns the days that the model learned whose rows have since been replaced, skipped or quarantined."""
    return [day for day, content_ids in model.days.items() if not day_checks.are_rows_valid(day, content_ids)]


class RetrainPolicy:
    """Compares the champion with the config and the training window. It reads and writes nothing."""

    def __init__(self, config: Config, state: WarehouseState, window: list[str]) -> None:
        self._config = config
        self._events = state.events
        self._window = window
        self._vocabulary = state.vocabulary
        self._stored = state.champion
        self._champion = champion = state.champion.manifest
        self._invalid_days = invalid_days(champion, state.day_checks) if champion else []
        self._new_days = [day for day in window if not champion or day not in champion.days]

    @property
    def champion_split(self) -> Split | None:
        """The champion's split, if it predicts the same label. It has learned the rows before the split's end."""
        if self._champion and self._champion.source.meaning() == self._config.source.meaning():
            return Split(**self._champion.split)
        return None

    @property
    def has_replaced_days(self) -> bool:
        """Whether rows that the champion learned, of days still in the window, have changed since."""
        return not set(self._invalid_days).isdisjoint(self._window)

    @property
    def is_champion_ahead(self) -> bool:
        """Whether the champion has learned valid days after the window, as in a run for a past day."""
        learned = self._champion.days if self._champion else {}
        return any(day > self._window[-1] and day not in self._invalid_days for day in learned)

    def why_due(self, full: bool = False) -> str | None:
        """Returns the reason to train, or None. `full` says that a full retrain was asked for."""
        champion = self._champion
        if damage := self._stored.damage:
            return f"the champion's {damage.path.name} is damaged"
        if champion is None:
            return "there is no champion yet"
        if self.is_champion_ahead:
            return None
        if self._invalid_days:
            return f"the champion learned {self._invalid_days[-1]}, whose rows have since changed or been set aside"
        if champion.has_forgotten:
            return "the champion learned rows that have since been forgotten"
        if self._new_days:
            return f"the champion has not learned {self._new_days[-1]}"
        if champion.lineage.settings != settings_fingerprint(self._config):
            return "the config changed"
        if self._unlearned_rows(champion.day) >= LATE_SHARE * self._events.day(champion.day).rows:
            return f"{champion.day} has gained rows"
        if full and (self._days_with_unlearned_rows() or champion.lineage.mode != "full"):
            return ASKED_FOR
        return None

    def why_not_due(self) -> str:
        """Returns the reason that `why_due` gives None."""
        if self.is_champion_ahead:
            return f"the champion has learned days after {self._window[-1]}"
        if self._days_with_unlearned_rows():
            return "late rows wait for the next full retrain"
        return "the champion has learned every day"

    def why_full(self, boundaries: str) -> str | None:
        """Returns the reason to retrain in full, or None for a warm start.

        Args:
            boundaries: The fingerprint of the bucket boundaries to train under.
        """
        champion = self._champion
        if champion is None or self._invalid_days or self._stored.damage or champion.has_forgotten:
            return self.why_due() or self._why_full_is_scheduled()
        return (
            self._why_warm_start_fails(champion, boundaries)
            or self._why_full_is_scheduled()
            or self._why_choice_differs()
        )

    def warm_start_days(self) -> list[str]:
        """Returns the days that a warm start reads: the new ones, and the champion's last if it has grown."""
        return [
            day for day in self._days_with_unlearned_rows() if self._champion and day >= self._champion.day
        ]

    def _days_with_unlearned_rows(self) -> list[str]:
        return [day for day in self._window if self._unlearned_rows(day)]

    def _unlearned_rows(self, day: str) -> int:
        content_ids = self._champion.days.get(day) if self._champion else None
        learned = self._events.day(day).rows_of(content_ids) if content_ids else 0
        return max(self._events.mature_rows(day) - (learned or 0), 0)

    def _why_warm_start_fails(self, champion: Manifest, boundaries: str) -> str | None:
        config = self._config
        if champion.config.get("labels") != config.model_dump().get("labels"):
            return "the labels changed"
        if self._stored.spec_fingerprint != config.spec.fingerprint:
            return "the features or crosses changed"
        if config.auto.is_on and not config.choice_in(self._vocabulary):
            return "the settings of the automatic crosses and counts changed"
        if not self._stored.has_optimizer_state:
            return f"the champion's {OPTIMIZER_FILE} is damaged or missing"
        if type(config.model).model_validate(champion.config["model"]) != config.model:
            return "the model changed"
        if champion.lineage.boundaries != boundaries:
            return "the bucket boundaries were fitted anew"
        if not self.champion_split:
            return "the label, time or time zone changed"
        if self._new_days and self._new_days[0] < champion.day:
            return f"{self._new_days[0]} came in after later days"
        if sum(map(self._events.mature_rows, self._new_days)) < MIN_UNSEEN_ROWS:
            return "there are too few rows of newer days to start warm on"
        return None

    def _why_choice_differs(self) -> str | None:
        spec = self._config.spec_in(self._vocabulary)
        if self._stored.automatic_fingerprint != (spec.fingerprint if spec.automatic else None):
            return "the champion has other automatic crosses and counts"
        return None

    def _why_full_is_scheduled(self) -> str | None:
        retrain = self._config.retrain
        if retrain.mode == "full":
            return "retrain.mode is full"
        rows = sum(self._events.days[day].rows for day in self._window)
        if retrain.mode == "auto" and rows <= retrain.cheap_rows:
            return "the window is small enough (retrain.cheap_rows)"
        last = self._champion.lineage.full_day if self._champion else self._window[-1]
        if date.fromisoformat(self._window[-1]) - date.fromisoformat(last) >= as_timedelta(
            retrain.full_every
        ):
            return f"the last full retrain was for {last}"
        return None
