"""The check stage: which days of the window may be learned."""

import logging
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING

from clickcross.etl.count import Counts
from clickcross.etl.events import Events
from clickcross.etl.history import Histories
from clickcross.etl.verdicts import State, Verdict, Verdicts
from clickcross.etl.warehouse import Warehouse
from clickcross.features.errors import InputError, NeedsAttention
from clickcross.features.fingerprint import fingerprint
from clickcross.features.health import (
    BASELINE_DAYS,
    DayStats,
    Finding,
    baseline_of,
    check_champion,
    check_day,
)
from clickcross.features.progress import timed
from clickcross.jobs.config import Config
from clickcross.train.registry import Registry

if TYPE_CHECKING:
    from clickcross.train.scorer import Scorer

log = logging.getLogger(__name__)

SCORED_ROWS = 200_000


@dataclass(frozen=True)
class Checked:
    # The days that training may use, oldest first.
    window: list[str]
    counted: list[str]
    # Why each other day of the window is left out.
    left_out: dict[str, str]
    seconds: dict[str, float]


class Checker:
    def __init__(self, config: Config, warehouse: Warehouse, events: Events) -> None:
        self._config, self._warehouse, self._events = config, warehouse, events
        self._counts, self._verdicts = Counts(warehouse, events, config.spec), Verdicts(warehouse, events)
        self._registry = Registry(warehouse.models)
        self._champion = self._registry.champion_manifest()
        self._path_dates = {delivery.day for delivery in events.deliveries.files.values() if delivery.day}

    def check(self, until: date | None) -> Checked:
        """Counts and checks the window's days. Stops if the newest day that is over has failed."""
        counted, seconds, judged = list[str](), dict[str, float](), set[str]()
        candidates = self._candidates(until)
        # A day that fails moves the window back, onto days that may not be checked yet.
        while True:
            window = self._verdicts.window(until, self._config.train.window_days)
            due = [day for day in candidates if day >= min(window, default="") and day not in judged]
            if not due:
                break
            with timed(seconds, "count"):
                counted += self._counts.update(due)
            with timed(seconds, "check"):
                for day in due:
                    self._judge(day)
                self._verdicts.save()
            judged.update(due)
        verdicts = {day: self._verdicts.of(day) for day in sorted(judged)}
        if not verdicts:
            raise InputError(
                "Every row's clicks may still arrive: the logs are shorter than source.label_delay."
            )
        self._stop_if_failed(verdicts, window)
        left_out = {day: str(verdict) for day, verdict in verdicts.items() if day not in window}
        left_out |= dict.fromkeys(self._unripe(until), "its clicks may still arrive")
        return Checked(window, sorted(counted), left_out, seconds)

    def _candidates(self, until: date | None) -> list[str]:
        """The days with rows, and those that should have had some: the one asked for, and any with empty files."""
        files = self._events.deliveries.files.values()
        days = {
            *self._events.days,
            *(delivery.day for delivery in files if delivery.day and not delivery.rows),
        }
        if until and (self._config.source.time or self._path_dates):
            days.add(str(until))
        return sorted(day for day in days - {*self._unripe(until)} if day <= str(until or date.max))

    def _unripe(self, until: date | None) -> list[str]:
        return [
            day
            for day in self._events.days
            if day <= str(until or date.max) and not self._events.ripe_rows(day)
        ]

    def _stop_if_failed(self, verdicts: dict[str, Verdict], window: list[str]) -> None:
        over = [(day, verdict) for day, verdict in verdicts.items() if verdict.state != "open"]
        for day, verdict in over[-1:]:
            incomplete = all(finding.incomplete for finding in verdict.findings if finding.fails)
            # An export usually ends in the middle of a day, which is no reason to go without a first model.
            excused = incomplete and not verdict.had_champion and window
            if verdict.state == "quarantined" and not excused:
                accept = f"`clickcross days accept {day}` or " if self._events.day(day).rows else ""
                raise NeedsAttention(
                    f"{day} is quarantined, so no new model goes out: {verdict.why}. "
                    f"Deliver it again, or settle it with {accept}`clickcross days skip {day}`."
                )
        if not window:
            raise NeedsAttention("Every day is skipped or quarantined, so there is nothing to learn from.")

    def _judge(self, day: str) -> None:
        old = self._verdicts.of(day)
        if old.state in ("ok", "accepted", "skipped"):
            return
        history = [past for past in self._events.days if past < day and self._verdicts.usable(past)]
        # A person has said that such a day is fine. That vouches for the next only while the change lasts.
        accepted = [past for past in history[-1:] if self._verdicts.of(past).vouches]
        is_open = self._is_open(day)
        context = fingerprint(
            self._config.checks.model_dump(), self._config.spec.fingerprint, accepted, is_open
        )
        if old.context == context:
            return
        findings, waived = self._against_history(day, history[-BASELINE_DAYS:], accepted)
        if not any(finding.fails for finding in findings):
            findings += self._against_champion(day)
        failures = [finding for finding in findings if finding.fails]
        state: State = "ok"
        if failures:
            state = "open" if is_open and any(finding.incomplete for finding in failures) else "quarantined"
        had_champion = old.had_champion if old.state == "quarantined" else self._champion is not None
        verdict = Verdict(
            state=state,
            findings=findings,
            parts=old.parts,
            context=context,
            had_champion=had_champion,
            waived=waived,
        )
        self._verdicts.set(day, verdict)
        if state == "open":
            log.info("%s is not complete yet, and is left out for now: %s.", day, verdict.why)
        for finding in findings if state != "open" else ():
            log.warning(
                "%s %s: %s.", day, "is quarantined" if finding.fails else "has drifted", finding.message
            )

    def _is_open(self, day: str) -> bool:
        """It is not over yet, or its only rows spilled over from the files of the day before."""
        spilled = bool(self._path_dates) and day > max(self._path_dates) and day in self._events.days
        return day >= self._config.today() or spilled

    def _against_history(
        self, day: str, history: list[str], accepted: list[str]
    ) -> tuple[list[Finding], bool]:
        """The findings, and whether any failure was waived."""
        stats, settings = {}, self._config.checks
        for name, columns in self._counts.summaries([*history, day]).items():
            one = self._events.day(name)
            stats[name] = DayStats(
                one.rows, one.clicks, one.total.hours, one.rejected / max(one.rows + one.rejected, 1), columns
            )
        findings = check_day(
            stats[day], baseline_of(stats[day], [stats[past] for past in history], settings), settings
        )
        if not accepted:
            return findings, False
        also = {(one.check, one.column) for one in check_day(stats[day], [stats[accepted[0]]], settings)}
        kept = [one for one in findings if one.check == "hours" or (one.check, one.column) in also]
        return kept, any(one.fails and one not in kept for one in findings)

    def _against_champion(self, day: str) -> list[Finding]:
        champion = self._champion
        if champion is None or day < min(champion.days) or champion.gate.metrics["auc"] is None:
            return []
        if champion.source.meaning() != self._config.source.meaning():
            return []
        from clickcross.jobs.judging import scored_events
        from clickcross.train.metrics import auc_error, metrics_of

        spec = self._scorer.encoding.spec
        history = Histories(self._warehouse, self._events, self._verdicts, spec).files(
            self._registry.folder(), [day]
        )
        logits, labels, weights, _ = scored_events(
            self._events.sample(day, SCORED_ROWS, spec.columns), self._scorer, history
        )
        auc = metrics_of(logits, labels, weights)["auc"]
        expected = champion.gate.metrics["auc"] - 2 * auc_error(
            champion.rows["holdout"], champion.holdout_clicks
        )
        error = auc_error(len(labels), labels.sum().item())
        return [] if auc is None else check_champion(auc, error, expected, self._config.checks)

    @cached_property
    def _scorer(self) -> "Scorer":
        from clickcross.train.scorer import Scorer

        return Scorer(self._registry.folder())
