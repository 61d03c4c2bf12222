"""The `runs` table, which lists every model that was ever trained."""

from collections.abc import Mapping
from datetime import date
from typing import Any

import pyarrow as pa

from clickcross.etl.storage.warehouse import Warehouse
from clickcross.serving.bundle import Manifest
from clickcross.serving.model_registry import Registry

METRICS = ("auc", "logloss", "normalized_entropy", "calibration")
METRIC_FIELDS = [
    ("gauc", pa.float64()),
    *((prefix + name, pa.float64()) for prefix in ("", "champion_") for name in METRICS),
]
RUNS_SCHEMA = pa.schema(
    [
        ("model_id", pa.string()),
        ("created", pa.timestamp("us", "UTC")),
        ("day", pa.date32()),
        *((name, pa.string()) for name in ("model", "mode", "why", "challenged", "encoding", "gate")),
        ("passed", pa.bool_()),
        *(
            (name, pa.int64())
            for name in (
                "events_version",
                "features_version",
                "rows_learned",
                "holdout_rows",
                "holdout_clicks",
            )
        ),
        *METRIC_FIELDS,
    ]
)
# The table gets this column with the first model that has further labels.
LABELS_FIELD = pa.field(
    "labels",
    pa.list_(
        pa.struct(
            [
                *((name, pa.string()) for name in ("label", "gate")),
                *((name, pa.bool_()) for name in ("judged", "passed")),
                *((name, pa.int64()) for name in ("rows", "positives")),
                *METRIC_FIELDS,
            ]
        )
    ),
)


def record_runs(warehouse: Warehouse) -> None:
    """Adds a row for each bundle that `runs` lacks. Rows stay after `gc` deletes their bundles."""
    registry = Registry(warehouse.models)
    runs = warehouse.runs.snapshot()
    listed = runs.record["models"]
    unlisted = set(registry.ids()).difference(listed)
    new = [manifest for manifest in registry.manifests() if manifest.id in unlisted] if unlisted else []
    if new:
        rows = sorted([*runs.rows(), *map(_row, new)], key=lambda row: row["created"])
        listed += [manifest.id for manifest in new]
        schema = RUNS_SCHEMA.append(LABELS_FIELD) if any(row.get("labels") for row in rows) else RUNS_SCHEMA
        warehouse.runs.replace(pa.Table.from_pylist(rows, schema), {"models": listed})


def _row(manifest: Manifest) -> dict[str, Any]:
    return {
        "model_id": manifest.id,
        "created": manifest.created,
        "day": date.fromisoformat(manifest.day),
        "model": manifest.config["model"]["name"],
        "mode": manifest.lineage.mode,
        "why": manifest.lineage.why,
        "challenged": manifest.lineage.champion,
        "encoding": manifest.encoding,
        "gate": manifest.gate.reason,
        "passed": manifest.gate.passed,
        **{f"{table}_version": version for table, version in manifest.delta_versions.items()},
        "rows_learned": sum(manifest.rows.values()),
        "holdout_rows": manifest.rows["holdout"],
        "holdout_clicks": manifest.holdout_clicks,
        **manifest.gate.metrics,
        **_as_champion(manifest.gate.baseline_metrics),
        "labels": [
            {"label": name, **label.summary, **_as_champion(label.baseline_metrics)}
            for name, label in manifest.gate.labels.items()
        ]
        or None,
    }


def _as_champion(metrics: Mapping[str, float | None] | None) -> dict[str, float | None]:
    return {f"champion_{name}": value for name, value in (metrics or {}).items()}
