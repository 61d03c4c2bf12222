"""The process that logs one model as an MLflow run. Every step can be repeated, so a rerun completes the same run."""

import json
import os
import sys
import threading
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag
from mlflow.models import Model

from clickcross.common.paths import parse_path
from clickcross.serving.bundle import Manifest
from clickcross.serving.mlflow_model import redacted_manifest, save_model
from clickcross.serving.model_registry import Registry

DEFAULT_EXPERIMENT = "clickcross"
MODEL_NAME = "model"
ID_TAG = "clickcross.model_id"


def log_run(bundle: Path, scratch: Path) -> None:
    """Logs a bundle's parameters, metrics and files, unless it has a finished run already.

    Args:
        bundle: A bundle in a warehouse.
        scratch: A local folder, which the caller deletes.
    """
    manifest = redacted_manifest(bundle)
    client = MlflowClient()
    run = _find_or_create_run(client, manifest)
    if run.info.status == "FINISHED":
        return
    run_id = run.info.run_id
    experiment_id = run.info.experiment_id
    params = _params(manifest)
    tags = _tags(manifest, Registry(bundle.parent))
    begun = client.search_logged_models([experiment_id], f"source_run_id = '{run_id}'")
    model = begun[0] if begun else client.create_logged_model(experiment_id, MODEL_NAME, run_id, tags, params)
    client.log_batch(
        run_id,
        _metrics(manifest, run.info.start_time, model.model_id),
        [Param(key, value) for key, value in params.items()],
        [RunTag(key, value) for key, value in tags.items()],
        synchronous=True,
    )
    save_model(bundle, scratch / MODEL_NAME, Model(run_id=run_id, model_id=model.model_id))
    client.log_model_artifacts(model.model_id, str(scratch / MODEL_NAME))
    client.finalize_logged_model(model.model_id, "READY")
    outputs = client.get_run(run_id).outputs
    if not (outputs and outputs.model_outputs):
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
    client.set_terminated(run_id)


def _find_or_create_run(client: MlflowClient, manifest: Manifest) -> Run:
    """The time is part of the key, since two warehouses can train models with the same id."""
    experiment_id = _experiment_id(client)
    created = int(manifest.created.timestamp() * 1000)
    key = f"tags.`{ID_TAG}` = '{manifest.id}' and attributes.start_time = {created}"
    if runs := client.search_runs([experiment_id], key):
        return runs[0]
    return client.create_run(experiment_id, created, {ID_TAG: manifest.id}, run_name=manifest.id)


def _experiment_id(client: MlflowClient) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        return chosen
    name = name or DEFAULT_EXPERIMENT
    experiment = client.get_experiment_by_name(name)
    return experiment.experiment_id if experiment else client.create_experiment(name)


def _params(manifest: Manifest) -> dict[str, str]:
    """The names of features and crosses are values here, since MLflow allows few characters in a key."""
    params = {}
    for section, settings in manifest.config.items():
        if section in ("features", "crosses"):
            params[section] = list(settings)
        elif isinstance(settings, dict):
            params |= {f"{section}.{key}": value for key, value in settings.items()}
    params["automatic"] = [addition.name for addition in manifest.automatic]
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in params.items()
    }


def _tags(manifest: Manifest, registry: Registry) -> dict[str, str]:
    promotions = registry.promotion_history()
    tags = {
        "model_id": manifest.id,
        "day": manifest.day,
        "mode": manifest.lineage.mode,
        "why": manifest.lineage.why,
        "challenged": manifest.lineage.champion,
        "encoding": manifest.encoding,
        "gate": manifest.gate.reason,
        "passed": json.dumps(manifest.gate.passed),
        "promoted": json.dumps(manifest.id in promotions.champions + promotions.rolled_back),
    }
    return {f"clickcross.{key}": value for key, value in tags.items() if value}


def _metrics(manifest: Manifest, timestamp: int, model_id: str) -> list[Metric]:
    """The holdout's metrics are at step 0, and the learning curve has a step for each epoch, from 1."""
    summary: dict[str, float | None] = {
        **manifest.gate.metrics,
        **{f"champion_{name}": value for name, value in (manifest.gate.baseline_metrics or {}).items()},
        **{f"{part}_rows": rows for part, rows in manifest.rows.items()},
        "epochs": manifest.outcome.epochs,
        "rows_per_second": manifest.outcome.rows_per_second,
    }
    for label, decision in manifest.gate.labels.items():
        for prefix, metrics in (("", decision.metrics), ("champion_", decision.baseline_metrics or {})):
            summary |= {f"{prefix}{name}_{label}": value for name, value in metrics.items()}
    curve = [
        {f"validation_{name}": value for name, value in epoch.items()} for epoch in manifest.outcome.curve
    ]
    return [
        Metric(name, value, timestamp, step, model_id)
        for step, values in enumerate([summary, *curve])
        for name, value in values.items()
        if value is not None
    ]


def _exit_with_parent() -> None:
    """Standard input closes when the parent is killed. An orphan could race the rerun, and log the model twice."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        log_run(parse_path(sys.argv[1]), Path(sys.argv[2]))
    except Exception as error:
        # The parent reports the last line.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
