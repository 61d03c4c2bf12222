"""`report`: one HTML page that needs no network and contains no script."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from jinja2 import Environment, StrictUndefined

from clickcross.common.errors import InputError, reading_stored
from clickcross.common.paths import parse_path, write_text
from clickcross.etl.stages.count import CountStage
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.features.stats.label_counts import LabelTotals
from clickcross.jobs.analysis import charts
from clickcross.jobs.analysis.charts import line_chart
from clickcross.jobs.analysis.cross_reader import CrossReader, CrossView
from clickcross.jobs.config.schema import ConfigLike, load_config
from clickcross.jobs.formatting import format_days, lift_colour
from clickcross.jobs.operations.model_commands import models
from clickcross.serving.bundle import Manifest
from clickcross.serving.model_registry import Registry

TEMPLATE = Path(__file__).with_name("report.html.jinja")
NEWEST_DAYS = 60
NEWEST_MODELS = 30


@dataclass(frozen=True)
class ReportResult:
    """The result of `report`.

    Attributes:
        out: The HTML file.
    """

    out: Path


def report(config: ConfigLike = "clickcross.yaml", *, out: str | Path = "report.html") -> ReportResult:
    """Writes one self-contained HTML page on the models, the data and the crosses. It builds no table.

    Args:
        config: The config or its path.
        out: The .html file to write.

    Returns:
        The file that was written.

    Raises:
        InputError: If `out` is not an HTML file, the config is invalid, or nothing has been ingested.
    """
    config = load_config(config)
    out = parse_path(out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html, not {out.name!r}.")
    warehouse = config.open_warehouse()
    events = Events(warehouse, config.source)
    events.require_rows(None)
    day_checks = DayChecks(warehouse, events)
    champion = Registry(warehouse.models).champion_manifest()
    runs = models(config).models[-NEWEST_MODELS:]
    names = sorted({*events.days, *day_checks.days()})[-NEWEST_DAYS:]
    days = [events.day(name) for name in names]
    window = day_checks.window(None, config.train.window_days)
    reader = CrossReader(config, warehouse, events)

    def view(cross: str) -> CrossView | str:
        try:
            return reader.view(cross, window, exact=False) if window else "No day is usable."
        except InputError as error:
            return str(error)

    context = {
        "written": datetime.now(ZoneInfo(config.source.timezone)),
        "source": config.source,
        "champion": champion,
        "runs": runs,
        "days": [(name, day, day_checks.of(name)) for name, day in zip(names, days, strict=True)],
        "crosses": {name: view(name) for name in reader.spec.crosses},
        "comparison": _last_result(warehouse.comparison, "compare"),
        "importance": _last_result(warehouse.importance, "importance"),
        "volume": line_chart({"rows": list(enumerate(day.rows for day in days))}, "{:,.0f}", names),
        "click_rate": line_chart(
            {"click rate": list(enumerate(day.clicks / day.rows if day.rows else None for day in days))},
            "{:.1%}",
            names,
        ),
        "labels": _label_days(config.labels, CountStage(warehouse, events, config.spec), names),
        "history": _auc_by_model(runs),
        **(_champion_charts(champion) if champion else {}),
    }
    write_text(out, _render(context))
    return ReportResult(out)


def _render(context: dict[str, Any]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = lambda value, template="{:.4f}": (
        "" if value is None else template.format(value)
    )
    environment.globals |= {"lift_colour": lift_colour, "format_days": format_days, "frame": charts}
    return environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(context)


def _last_result(path: Path, command: str) -> Any:
    if not path.exists():
        return None
    with reading_stored(path, f"Delete it, or run `clickcross {command}` again."):
        return json.loads(path.read_bytes())


def _label_days(labels: Iterable[str], counts: CountStage, days: list[str]) -> dict[str, dict[str, Any]]:
    """Returns each further label's totals over these days, and the chart of its rate. Uncounted days are left out."""
    counted = list(map(counts.label_totals, days))
    figures = {}
    for name in labels:
        totals = [day.get(name, LabelTotals()) for day in counted]
        rates = [day.positives / day.known if day.known else None for day in totals]
        chart = line_chart({"rate": list(enumerate(rates))}, "{:.2%}", days)
        figures[name] = {"totals": LabelTotals.sum(totals), "chart": chart}
    return figures


def _calibration_chart(curve: list[tuple[float, float]]) -> charts.Chart | None:
    return line_chart({"observed": curve, "perfect": [(x, x) for x, _ in curve]}, "{:.1%}")


def _auc_by_model(runs: list[dict[str, Any]]) -> charts.Chart | None:
    series = {
        name: list(enumerate(run[key] for run in runs))
        for name, key in (("challenger", "auc"), ("baseline", "champion_auc"))
    }
    return line_chart(series, "{:.3f}", [str(run["day"]) for run in runs])


def _champion_charts(champion: Manifest) -> dict[str, Any]:
    losses = [metrics["logloss"] for metrics in champion.outcome.curve]
    return {
        "learning": line_chart(
            {"logloss": list(enumerate(losses))}, "{:.4f}", [str(index + 1) for index in range(len(losses))]
        ),
        "calibration": _calibration_chart(champion.gate.calibration_curve),
        "label_calibration": {
            name: _calibration_chart(label.calibration_curve) for name, label in champion.gate.labels.items()
        },
    }
