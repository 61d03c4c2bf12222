"""Summaries of the commands that inspect and maintain the warehouse, its days and its models."""

from __future__ import annotations

from typing import TYPE_CHECKING

from clickcross.jobs.cli.summaries.pipeline import feature_work_line, format_ingest, left_out_lines
from clickcross.jobs.formatting import (
    format_count,
    format_days,
    format_metric,
    format_table,
)

if TYPE_CHECKING:
    from clickcross.jobs.operations.backfill import BackfillResult
    from clickcross.jobs.operations.days import ArrivalResult, DayDecision
    from clickcross.jobs.operations.forget import ForgetResult
    from clickcross.jobs.operations.gc import GcResult
    from clickcross.jobs.operations.install import InstallResult
    from clickcross.jobs.operations.model_commands import ChampionResult, ModelsResult
    from clickcross.jobs.operations.status import StatusResult
    from clickcross.jobs.operations.table_plan import TablePlan
    from clickcross.jobs.pipeline.check_days import CheckResult

MAX_LISTED_FILES = 10
MAX_LISTED_VALUES = 5


def format_backfill(result: BackfillResult | TablePlan) -> str:
    """Shows what a backfill built, or the plan of a dry run."""
    from clickcross.jobs.operations.table_plan import TablePlan

    if isinstance(result, TablePlan):
        return format_plan(result)
    seconds = {stage: elapsed for stage, elapsed in result.seconds.items() if stage != "ingest"}
    return "\n".join([format_ingest(result.ingest), feature_work_line(result, seconds)])


def format_plan(plan: TablePlan) -> str:
    """Shows the state of each day in each table, and the files still to ingest."""
    rows = [["day", "rows", "check", "events", "counts", "features", "cross_stats", "why"]]
    for day in plan.days:
        tables = (day.events, day.counts, day.features, day.cross_stats)
        first_reason = [freshness.why for freshness in tables if freshness.why][:1]
        row_count = "?" if day.rows is None else f"{day.rows:,}"
        states = [freshness.state for freshness in tables]
        rows.append([day.day, row_count, day.check, *states, "; ".join([*day.findings, *first_reason])])
    files = [
        f"file      {name} is {freshness.state}: {freshness.why}" for name, freshness in plan.files.items()
    ]
    lines = [format_table(rows) if plan.days else "There are no days yet.", *files[:MAX_LISTED_FILES]]
    if len(files) > MAX_LISTED_FILES:
        lines.append(f"          and {len(files) - MAX_LISTED_FILES:,} more")
    return "\n".join(lines)


def format_status(result: StatusResult) -> str:
    """Shows the plan, the training window, the champion, and any problems."""
    hold = ", held by a rollback" if result.held else ""
    lines = [
        format_plan(result),
        "",
        f"window    {format_count(len(result.window), 'day')}, {format_days(result.window)}",
        f"model     {result.training.state}: {result.training.why}",
        f"champion  {result.champion or 'none'}{hold}",
        *(f"problem   {problem}" for problem in result.problems),
    ]
    return "\n".join(lines)


def format_models(result: ModelsResult) -> str:
    """Lists the models, and names the champion."""
    if not result.models:
        return "There are no models yet."
    rows = [["model", "standing", "mode", "auc", "logloss", "clicks", "gate"]]
    for run in result.models:
        metrics = [format_metric(run["auc"]), format_metric(run["logloss"])]
        clicks = "" if run.get("holdout_clicks") is None else f"{run['holdout_clicks']:,}"
        rows.append([run["model_id"], run["standing"], run["mode"], *metrics, clicks, run["gate"]])
        for label in run.get("labels") or ():
            metrics = [format_metric(label["auc"]), format_metric(label["logloss"])]
            verdict = label["gate"] if label["judged"] else f"not judged: {label['gate']}"
            rows.append([f"  {label['label']}", "", "", *metrics, f"{label['positives']:,}", verdict])
    return f"{format_table(rows)}\n\n{format_champion(result)}"


def format_champion(result: ChampionResult) -> str:
    """Names the champion, and says whether a rollback holds it."""
    if not result.champion:
        return "There is no champion."
    hold = " Runs will not replace it until `clickcross promote` releases the hold." if result.held else ""
    return f"The champion is {result.champion}, at {result.path}.{hold}"


def format_day_arrival(result: ArrivalResult) -> str:
    """Says whether a day's logs have arrived."""
    return f"{result.day} has {'' if result.arrived else 'not '}arrived: {result.why}."


def format_day_checks(result: CheckResult) -> str:
    """Shows the usable days of the window, and the days that were left out."""
    window = f"window    {format_count(len(result.window), 'usable day')}, {format_days(result.window)}"
    return "\n".join([window, *left_out_lines(result)])


def format_day_decision(result: DayDecision) -> str:
    """Confirms that a day was accepted or skipped."""
    return f"{result.day} is {result.state}. The next run acts on that."


def format_gc(result: GcResult) -> str:
    """Shows what was expired, compacted and deleted."""
    lines = [
        f"Expired {format_count(len(days), 'day')} of {table}, up to {days[-1]}."
        for table, days in result.expired_days.items()
    ]
    lines.append(
        f"Compacted {format_count(len(result.compacted_days), 'day')}. "
        f"Deleted {format_count(len(result.models), 'model')} and {format_count(len(result.encodings), 'encoding')}. "
        f"Freed {format_count(result.files, 'file')}, {result.bytes / 1e6:,.1f} MB."
    )
    return "\n".join(lines)


def format_forget(result: ForgetResult) -> str:
    """Shows what was erased, and what remains."""
    lines = [
        f"Forgot {format_count(result.values, 'value')} of {result.column}: "
        f"erased {format_count(result.rows, 'row')} of {format_count(len(result.days), 'day')}, "
        f"{format_count(result.rejects, 'rejected row')}, and weights of {format_count(len(result.models), 'model')}. "
        "Later deliveries leave them out."
    ]
    if unmatched := result.without_rows:
        examples = ", ".join(map(repr, unmatched[:MAX_LISTED_VALUES]))
        if len(unmatched) > MAX_LISTED_VALUES:
            examples += ", ..."
        lines.append(
            f"No row had {format_count(len(unmatched), 'value')}: {examples}. "
            "Check the spelling, unless forgotten before."
        )
    if result.retrain_due:
        lines.append(
            "Only a retrain removes the rows' effect on the models' shared weights. The next run does one, and "
            "`gc` deletes the older models in time."
        )
    lines.append("The log files, and copies outside the warehouse, are as they were.")
    return "\n".join(lines)


def format_install(result: InstallResult) -> str:
    """Lists the installed files."""
    return "\n".join(f"Ready: {path}" for path in result.files)
