"""A model bundle: a folder of safetensors, JSON and Parquet that scores on its own."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from clickcross.features.errors import InputError, require_format
from clickcross.features.files import write_text
from clickcross.features.source import Source

FORMAT = 1
MANIFEST_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"


class Outcome(BaseModel):
    """What a training run found."""

    epochs: int
    # The validation metrics after each epoch that was tried.
    curve: list[dict[str, float | None]]
    # Hashes of the weights that the gate judged, and of those in the bundle.
    evaluated_weights: str
    weights: str
    resumed: bool
    batch_size: int
    workers: int
    transport: str
    device: str
    precision: str
    rows_per_second: int
    # What each rank put into the exchanges.
    bytes_a_step: int


class Verdict(BaseModel):
    """What the gate made of a challenger."""

    passed: bool
    reason: str
    # On the holdout, before the model learned it.
    metrics: dict[str, float | None]
    champion_metrics: dict[str, float | None] | None
    # The same by column and value.
    segments: dict[str, dict[str, dict[str, int | float | None]]] = {}
    # For each tenth of the holdout, by prediction: the mean prediction, and the click rate.
    calibration_curve: list[tuple[float, float]] = []


class Lineage(BaseModel):
    mode: Literal["full", "warm"]
    why: str
    # The champion at the time, which a warm start began from.
    champion: str | None
    # The newest day of the last full retrain in its line.
    full_day: str
    # Fingerprints: of the config that decides a model, and of the boundaries in its encoding.
    settings: str
    boundaries: str


class Manifest(BaseModel):
    format: int = FORMAT
    id: str
    created: datetime
    config: dict[str, Any]
    # The source's columns, which name those of a file without a header.
    columns: list[str]
    encoding: str
    delta_versions: dict[str, int]
    # For each day learned, the fingerprints of its files' rows.
    days: dict[str, list[str]]
    # The row orders at which the validation slice and the holdout began, and the first after them.
    cut: dict[str, int]
    rows: dict[str, int]
    holdout_clicks: int
    lineage: Lineage
    outcome: Outcome
    gate: Verdict

    @property
    def source(self) -> Source:
        return Source.model_validate(self.config["source"])

    @property
    def day(self) -> str:
        """The newest day that it learned."""
        return max(self.days)

    def save(self, folder: Path) -> None:
        write_text(folder / MANIFEST_FILE, self.model_dump_json(indent=2))

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        try:
            described = json.loads((folder / MANIFEST_FILE).read_bytes())
            require_format(f"The model in {folder}", described["format"], FORMAT)
            return cls.model_validate(described)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{folder} is no model bundle: it has no {MANIFEST_FILE}.") from None
        except (KeyError, json.JSONDecodeError, ValidationError):
            raise InputError(
                f"The model in {folder} is damaged: its {MANIFEST_FILE} cannot be read."
            ) from None
