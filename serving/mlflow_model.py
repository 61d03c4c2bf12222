"""A bundle as an MLflow model, which `mlflow.pyfunc` loads. Logged models name this module, so it must not move."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from clickcross.serving.bundle import Manifest, copy_bundle
from clickcross.train.engine.outcome import OPTIMIZER_FILE

if TYPE_CHECKING:
    from mlflow.models import Model

    from clickcross.serving.scorer import Scorer

BUNDLE_FOLDER = "bundle"
REQUIREMENTS = ("clickcross", "torch", "mlflow-skinny")
# No part takes in a quote or a backslash, so that JSON stays valid. A password may hold a slash.
URL_USER = re.compile(r"""(?<=://)[^\s"'\\/:]*(:[^\s"'\\]*)?@""")
URL_QUERY = re.compile(r"""(://[^\s"'\\?]*\?)[^\s"'\\]*=[^\s"'\\]*""")


def redacted(text: str) -> str:
    """Returns the text without the user, the password and the query of any URL in it."""
    return URL_QUERY.sub(r"\1***", URL_USER.sub("***@", text))


def redacted_manifest(bundle: Path) -> Manifest:
    """Returns a bundle's manifest without Spark's settings, which loading drops, and without the secrets of URLs."""
    return Manifest.model_validate_json(redacted(Manifest.load(bundle).model_dump_json()))


def save_model(bundle: Path, folder: Path, model: "Model") -> None:
    """Writes a bundle as an MLflow model, with no pickle and no optimizer state.

    It has no signature, since MLflow would cast the columns to it before the scorer saw them.

    Args:
        bundle: The bundle, which may be on S3.
        folder: A new local folder.
        model: What MLflow records of the model, such as its run.
    """
    from mlflow import pyfunc

    # Indexes do not have a local version, such as torch's +cpu.
    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS]
    pyfunc.save_model(str(folder), loader_module=__name__, mlflow_model=model, pip_requirements=requirements)
    copy_bundle(bundle, folder / BUNDLE_FOLDER, leave_out=OPTIMIZER_FILE)
    redacted_manifest(bundle).save(folder / BUNDLE_FOLDER)


class _EveryLabel:
    """A scorer whose `predict`, which is all that MLflow calls, gives a column for each label."""

    def __init__(self, scorer: "Scorer") -> None:
        self.predict = scorer.predict_labels


def _load_pyfunc(folder: str) -> "Scorer | _EveryLabel":
    """What `mlflow.pyfunc.load_model` calls. The import is here so that saving a model need not wait for it."""
    from clickcross.serving.scorer import Scorer

    scorer = Scorer(Path(folder, BUNDLE_FOLDER))
    return scorer if len(scorer.outputs) == 1 else _EveryLabel(scorer)
