"""The check stage: which days of the window may be learned."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any

from clickcross.common.errors import InputError, NeedsAttention
from clickcross.common.fingerprint import fingerprint
from clickcross.common.progress import timed
from clickcross.etl.ingest.held_files import explain_hold
from clickcross.etl.stages.count import CountStage
from clickcross.etl.stages.day_checks import DayCheck, DayChecks, DayState
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.history import HistoryTables
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.stats.day_health import (
    REFERENCE_DAYS,
    DayStats,
    Finding,
    auc_error,
    check_champion,
    check_day,
    reference_days,
)
from clickcross.features.stats.label_counts import LabelTotals
from clickcross.jobs.config.schema import Config
from clickcross.jobs.formatting import format_count
from clickcross.serving.bundle import Manifest
from clickcross.serving.model_registry import Registry

if TYPE_CHECKING:
    from clickcross.serving.scorer import Scorer
    from clickcross.train.evaluation.breakdowns import Scores

log = logging.getLogger(__name__)

SCORED_ROWS = 200_000


@dataclass(frozen=True)
class CheckResult:
    """What the day checks decided.

    Attributes:
        window: The days that training may use, oldest first.
        counted: The days that had to be counted.
        left_out: Why each other day within the window's span is not used.
        rows_left_out: The rows of those days.
        rows_too_old: The rows of the days before the window.
        seconds: The time of counting and of checking.
        labels: The totals of each further label in the window's mature rows.
    """

    window: list[str]
    counted: list[str]
    left_out: dict[str, str]
    rows_left_out: int
    rows_too_old: int
    seconds: dict[str, float]
    labels: dict[str, LabelTotals] = field(default_factory=dict)


class DayChecker:
    """Compares each new day with the days before it and with the champion, and quarantines one that fails."""

    def __init__(self, config: Config, warehouse: Warehouse, events: Events) -> None:
        self._config = config
        self._warehouse = warehouse
        self._events = events
        self._counts = CountStage(warehouse, events, config.spec)
        self._checks = DayChecks(warehouse, events)
        self._registry = Registry(warehouse.models)
        self._champion = self._registry.champion_manifest()
        self._rolled_back = self._registry.promotion_history().rolled_back
        # The newest day that is over.
        self._newest = ""
        self._file_groups = events.deliveries.files.groups()
        self._last_path_date = max((group.day for group in self._file_groups if group.day), default=None)

    def check(self, until: date | None) -> CheckResult:
        """Counts and checks the days of the window that ends at `until`, and saves the results.

        Raises:
            InputError: No row is past `source.label_delay`, or a further label is not binary.
            NeedsAttention: The newest day that is over has failed, or too few days are usable.
        """
        counted: list[str] = []
        seconds: dict[str, float] = {}
        checked: set[str] = set()
        candidates = self._candidates(until)
        self._newest = next((day for day in reversed(candidates) if not self._is_open(day)), "")
        # A day that fails moves the window back, onto days that may not be checked yet.
        while True:
            window = self._checks.window(until, self._config.train.window_days)
            due = [day for day in candidates if day >= min(window, default="") and day not in checked]
            if not due:
                break
            with timed(seconds, "count"):
                counted += self._counts.update(due)
            with timed(seconds, "check"):
                for day in due:
                    self._require_binary_labels(day)
                    self._check_day(day)
                self._checks.save()
            checked.update(due)
        checks = {day: self._checks.of(day) for day in sorted(checked)}
        if not checks:
            raise InputError(
                "Every row's clicks may still arrive: the logs are shorter than source.label_delay."
            )
        self._stop_if_failed(checks, window)
        left_out = {day: str(check) for day, check in checks.items() if day not in window}
        left_out |= dict.fromkeys(self._immature_days(until), "its clicks may still arrive")
        too_old = self._rows(day for day in self._events.days if day < window[0] and day not in left_out)
        labels = self._label_totals(window)
        for name, totals in labels.items():
            if totals.without_parent:
                log.warning(
                    "The window has %s of %s without %s. They count as 0.",
                    format_count(totals.without_parent, "positive"),
                    name,
                    self._config.labels[name].after,
                )
        return CheckResult(window, sorted(counted), left_out, self._rows(left_out), too_old, seconds, labels)

    def _require_binary_labels(self, day: str) -> None:
        if (error := self._counts.label_error(day)) and self._checks.of(day).state != "skipped":
            raise InputError(f"{error} `clickcross days skip {day}` leaves that day out.")

    def _label_totals(self, window: list[str]) -> dict[str, LabelTotals]:
        """Returns each further label's totals. Raises `InputError` if its empty cells must be its negatives."""
        days = list(map(self._counts.label_totals, window))
        for name in self._config.labels:
            logged = LabelTotals.sum(day[name] for day in days if day[name].known)
            if logged.unknown and 0 < logged.positives == logged.eligible:
                raise InputError(
                    f"The label {name!r} is either positive or empty, and an empty cell counts as unknown. "
                    f"If it means no, set labels.{name}.empty to negative."
                )
        return {name: LabelTotals.sum(day[name] for day in days) for name in self._config.labels}

    def _rows(self, days: Iterable[str]) -> int:
        return sum(self._events.day(day).rows for day in days)

    def _candidates(self, until: date | None) -> list[str]:
        """Returns the days that have rows or should have: the one asked for, and any with empty or held files."""
        days = {
            *self._events.days,
            *self._checks.held,
            *(group.day for group in self._file_groups if group.day and not group.has_rows),
        }
        if until and (self._config.source.time or self._last_path_date):
            days.add(str(until))
        return sorted(day for day in days - {*self._immature_days(until)} if day <= str(until or date.max))

    def _immature_days(self, until: date | None) -> list[str]:
        return [
            day
            for day in self._events.days
            if day <= str(until or date.max) and not self._events.mature_rows(day)
        ]

    def _stop_if_failed(self, checks: dict[str, DayCheck], window: list[str]) -> None:
        # Ingest raises the alarm for a held day, once the other days' work is done.
        over = [
            (day, check)
            for day, check in checks.items()
            if check.state != "open" and day not in self._checks.held
        ]
        if over:
            day, check = over[-1]
            incomplete = all(finding.incomplete for finding in check.findings if finding.fails)
            # An export usually ends in the middle of a day, which is no reason to go without a first model.
            excused = incomplete and not check.had_champion and window
            if check.state == "quarantined" and not excused:
                accept = f"`clickcross days accept {day}` or " if self._events.day(day).rows else ""
                by_champion = any(finding.check == "champion" for finding in check.findings)
                doubt = (
                    " If the days that the champion learned are at fault, accept this one, or `clickcross rollback`."
                    if by_champion
                    else ""
                )
                raise NeedsAttention(
                    f"{day} is quarantined, so no new model goes out: {check.why}. "
                    f"Deliver it again, or resolve it with {accept}`clickcross days skip {day}`.{doubt}"
                )
        if not window:
            hold = next(iter(self._events.deliveries.open_holds().items()), None)
            held = f" {explain_hold(*hold)}" if hold else ""
            raise NeedsAttention(
                f"Every day is skipped or quarantined, so there is nothing to learn from.{held}"
            )
        failed = [day for day, check in over if check.state == "quarantined"]
        if self._champion is None and self._rows(failed) > self._rows(window):
            raise NeedsAttention(
                f"{len(failed)} days with most of the rows are quarantined, so no first model goes out. "
                "`clickcross status` says why, and `clickcross days accept` or `days skip` resolves each."
            )

    def _check_day(self, day: str) -> None:
        old = self._checks.of(day)
        if old.state in ("ok", "accepted", "skipped") or day in self._checks.held:
            return
        history = self._checks.last_usable(REFERENCE_DAYS, (past for past in self._events.days if past < day))
        # A person has said that such a day is fine. That excuses the next day only while the change lasts.
        accepted = [past for past in history[-1:] if self._checks.of(past).sets_precedent]
        is_open = self._is_open(day)
        # A failure stands only while the days and the champion that it was measured against do.
        references = (
            [self._events.day(past).total.content_id(24) for past in history],
            self._trusted_champion is None,
            self._rolled_back,
        )
        context = fingerprint(
            self._config.checks.model_dump(), self._config.spec.fingerprint, accepted, is_open, references
        )
        if old.context == context:
            return
        had_champion = old.had_champion if old.state == "quarantined" else self._champion is not None
        findings, waived = self._against_history(day, history, accepted)
        if is_backlog := self._is_backlog(day, had_champion):
            findings = self._in_hindsight(day, findings)
        if not is_backlog and not any(finding.fails for finding in findings):
            # With a short lag, a sequence needs the day's own items, which an earlier failure would leave out.
            self._checks.set(day, DayCheck(state="unchecked", parts=old.parts))
            findings += self._against_champion(day)
        failures = [finding for finding in findings if finding.fails]
        state: DayState = "ok"
        if failures:
            state = "open" if is_open and any(finding.incomplete for finding in failures) else "quarantined"
        check = DayCheck(
            state=state,
            findings=findings,
            parts=old.parts,
            context=context,
            had_champion=had_champion,
            waived=waived,
        )
        self._checks.set(day, check)
        if state == "open":
            log.info("%s is not complete yet, and is left out for now: %s.", day, check.why)
            return
        # The drift of old days is left to `status`.
        for finding in failures if is_backlog else findings:
            log.warning(
                "%s %s: %s.", day, "is quarantined" if finding.fails else "has drifted", finding.message
            )

    def _is_backlog(self, day: str, had_champion: bool) -> bool:
        """Whether the day came with a first load, or with a backfill of days before the champion's."""
        if not (had_champion and self._champion):
            return day < self._newest
        last = self._checks.stored(day)
        return day < min(self._champion.days) and not (last and last.had_champion and last.why)

    def _is_open(self, day: str) -> bool:
        """Whether the day is not over yet, or its only rows spilled over from the files of the day before."""
        spilled = self._last_path_date is not None and day > self._last_path_date and day in self._events.days
        return day >= self._config.today() or spilled

    def _against_history(
        self, day: str, history: list[str], accepted: list[str]
    ) -> tuple[list[Finding], bool]:
        """Returns the findings against earlier days, and whether any was waived because an accepted day shares it."""
        stats = self._stats([*history, day])
        settings = self._config.checks
        findings = check_day(
            stats[day], reference_days(stats[day], [stats[past] for past in history], settings), settings
        )
        if not accepted:
            return findings, False
        shared = {
            (finding.check, finding.column)
            for finding in check_day(stats[day], [stats[accepted[0]]], settings)
        }
        kept = [
            finding
            for finding in findings
            if finding.check == "hours" or (finding.check, finding.column) in shared
        ]
        return kept, any(finding.fails and finding not in kept for finding in findings)

    def _in_hindsight(self, day: str, findings: list[Finding]) -> list[Finding]:
        """Drops findings that do not count for a backlog: uneven volume, and changes that later days share."""
        findings = [finding for finding in findings if finding.check not in ("hours", "volume")]
        if not any(finding.fails for finding in findings):
            return findings
        later = [other for other in self._events.days if day < other <= self._newest][:REFERENCE_DAYS]
        stats = self._stats([day, *later])
        settings = self._config.checks
        if reference := reference_days(stats[day], [stats[other] for other in later], settings):
            shared = {
                (finding.check, finding.column) for finding in check_day(stats[day], reference, settings)
            }
            return [finding for finding in findings if (finding.check, finding.column) in shared]
        return findings

    def _stats(self, days: list[str]) -> dict[str, DayStats]:
        stats = {}
        for name, columns in self._counts.summaries(days).items():
            day = self._events.day(name)
            stats[name] = DayStats(
                day.rows,
                day.clicks,
                day.total.hours,
                day.rejected / max(day.rows + day.rejected, 1),
                columns,
                self._counts.label_totals(name),
            )
        return stats

    @cached_property
    def _trusted_champion(self) -> Manifest | None:
        """The champion, unless most of the days that it learned were discarded, so that it may itself be at fault."""
        champion = self._champion
        checks = self._checks
        if champion is None or self._registry.damage(champion.id, quick=True):
            return None
        discarded = {
            day for day in champion.days if checks.of(day).state == "skipped" or day not in self._events.days
        }
        for day in (day for day in checks.days() if not self._has_learned(champion, day)):
            check = checks.of(day)
            if check.state == "accepted" and any(finding.check == "champion" for finding in check.findings):
                return None
        # A replaced day may be wrong now or have been wrong then. It counts against the champion only if that
        # learned few days, or if its labels look inverted: mostly clicks then, and mostly none now.
        now = [self._events.day(day) for day in champion.days]
        was_inverted = (
            2 * champion.holdout_clicks > champion.rows["holdout"]
            and sum(2 * day.clicks - day.rows for day in now) < 0
        )
        if was_inverted or len(champion.days) <= self._config.checks.min_history:
            discarded |= {
                day
                for day, content_ids in champion.days.items()
                if not self._events.still_has_rows(day, content_ids)
            }
        return champion if len(discarded) <= len(champion.days) / 2 else None

    def _has_learned(self, model: Manifest, day: str) -> bool:
        """Whether the model learned the day as it is now. Days before all that it learned count too."""
        return day < min(model.days) or (
            day in model.days and self._events.still_has_rows(day, model.days[day])
        )

    def _against_champion(self, day: str) -> list[Finding]:
        champion = self._trusted_champion
        if champion is None or champion.gate.metrics["auc"] is None:
            return []
        if champion.source.meaning() != self._config.source.meaning():
            return []
        from clickcross.jobs.pipeline.holdout_scores import score_labels

        spec = self._scorer.encoding.spec
        history = HistoryTables(self._warehouse, self._events, self._checks, spec).files(
            self._scorer.folder, [day]
        )
        rows = self._events.sample(day, SCORED_ROWS, spec.columns, labels_of=self._config.spec)
        scores = score_labels(rows, self._scorer.predictor, history, labels=self._config.labels)
        totals = {"rows": champion.rows["holdout"], "positives": champion.holdout_clicks}
        findings = self._against_holdout(scores.clicks, champion.gate.metrics | totals)
        for name, label_scores in scores.by_label().items():
            if (decision := champion.gate.labels[name]).judged and not findings:
                findings = self._against_holdout(label_scores, decision.metrics, name)
        return findings

    def _against_holdout(
        self, scores: "Scores", holdout: Mapping[str, Any], label: str | None = None
    ) -> list[Finding]:
        """Compares the champion's AUC on a day with that on its holdout, which has `rows` and `positives` too."""
        from clickcross.train.evaluation.metrics import metrics_of

        auc = metrics_of(scores.logits, scores.labels, scores.weights)["auc"]
        expected = holdout["auc"] - 2 * auc_error(holdout["rows"], holdout["positives"])
        error = auc_error(len(scores.labels), scores.labels.sum().item())
        return [] if auc is None else check_champion(auc, error, expected, self._config.checks, label)

    @cached_property
    def _scorer(self) -> "Scorer":
        from clickcross.serving.scorer import Scorer

        assert self._champion
        return Scorer(self._registry.folder(self._champion.id))
