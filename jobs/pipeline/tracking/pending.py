"""The models that wait to be logged to MLflow. Each has an empty file in the warehouse until its run is complete."""

import logging
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from clickcross.common.paths import children, remove, write_text
from clickcross.serving.mlflow_model import redacted
from clickcross.serving.model_registry import Registry
from clickcross.train.engine.outcome import WEIGHTS_FILE

log = logging.getLogger(__name__)

TRACKING_URI = "MLFLOW_TRACKING_URI"
PENDING_FOLDER = "_mlflow_pending"
MAX_MODELS_PER_RUN = 3
# A model's time limit is this long, plus its upload at this rate.
BASE_SECONDS = 60
MIN_BYTES_PER_SECOND = 2_000_000
# MLflow's own defaults wait for minutes. The user's settings win over these.
DEFAULT_ENV = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "20", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
# MLflow would otherwise report its use to its makers, upload the working folder's uv project, or ask PyPI.
FORCED_ENV = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",
    "MLFLOW_LOCK_MODEL_DEPENDENCIES": "false",
}


def mark_pending(registry: Registry, model_id: str) -> None:
    """Notes that a model is to be logged, if MLflow is in use. Call it before training, so that no kill loses it."""
    if os.environ.get(TRACKING_URI):
        write_text(registry.path / PENDING_FOLDER / model_id, "")


def log_pending(registry: Registry) -> None:
    """Logs the newest pending models. A failure only warns, and a later call tries again."""
    if not os.environ.get(TRACKING_URI):
        return
    markers = sorted(children(registry.path / PENDING_FOLDER, "[0-9]*"), key=str, reverse=True)
    pending = []
    for marker in markers:
        if registry.damage(marker.name, quick=True):
            # Its training did not finish, or `gc` has deleted it.
            remove(marker)
        else:
            pending.append(marker)
    if pending and find_spec("mlflow") is None:
        log.warning("%s needs the mlflow extra: in a clone, pip install '.[mlflow]'", TRACKING_URI)
        return
    for marker in pending[:MAX_MODELS_PER_RUN]:
        if error := _log_in_subprocess(registry.folder(marker.name)):
            log.warning("%s was not logged to MLflow, so the next run tries again: %s", marker.name, error)
            return
        remove(marker)


def _log_in_subprocess(bundle: Path) -> str | None:
    """Returns the error, if any. A process can be stopped in time, and shares no MLflow state with the caller."""
    seconds = BASE_SECONDS + (bundle / WEIGHTS_FILE).stat().st_size / MIN_BYTES_PER_SECOND
    with tempfile.TemporaryDirectory(prefix="clickcross-") as scratch:
        output = Path(scratch, "output")
        with (
            output.open("wb") as file,
            subprocess.Popen(
                # -P keeps the working folder, with whatever modules it holds, off the import path.
                [sys.executable, "-P", "-m", f"{__package__}.mlflow_run", str(bundle), scratch],
                env={**DEFAULT_ENV, **os.environ, **FORCED_ENV},
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
            ) as process,
        ):
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                return f"it took over {seconds:.0f} seconds."
            finally:
                process.kill()
        if status == 0:
            return None
        lines = output.read_text(errors="replace").splitlines()
        return redacted(lines[-1]) if lines else f"its process ended with status {status}."
