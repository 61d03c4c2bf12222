"""A model bundle: a folder of safetensors, JSON and Parquet that scores on its own."""

import hashlib
import json
from collections.abc import Iterable
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator
from safetensors import SafetensorError, safe_open

from clickcross.common.errors import DamagedFile, InputError, reading_stored, require_format
from clickcross.common.paths import copy_file, files_under, local_copy, write_text
from clickcross.features.encoding.automatic import Addition
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.files import SPEC_FILE, VOCABULARY_FILE
from clickcross.features.source import Source
from clickcross.features.stats.day_health import auc_error
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE, Outcome
from clickcross.train.evaluation.decision import GateDecision
from clickcross.train.settings import ModelSettings

FORMAT = 5
MANIFEST_FILE = "model.json"
SCORING_FILES = (WEIGHTS_FILE, SPEC_FILE, VOCABULARY_FILE)
# On S3 each block is a request.
CHECKSUM_BLOCK_BYTES = 16 << 20
REMEDY = (
    "Copy the model again, or use another: `clickcross rollback` and `clickcross promote ID` move the champion, "
    "and `clickcross run` replaces a damaged one."
)


class BaselineConfig(BaseModel):
    """The config of an earlier champion that no later one has beaten."""

    id: str
    config: dict[str, Any]
    # Whether its successors were compared with it only in warm starts, which say little of a full retrain.
    untested: bool = False


class Checksum(BaseModel):
    """A file's size and hash."""

    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        """Returns the checksum of this file."""
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(CHECKSUM_BLOCK_BYTES):
                digest.update(block)
            return cls(size=file.tell(), sha256=digest.hexdigest())


class Lineage(BaseModel):
    """Where a model came from."""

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
    """A bundle's model.json: what the model learned, from which config, and how it did."""

    # An alias is the key in stored bundles.
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = FORMAT
    id: str
    created: datetime
    config: dict[str, Any]
    # The source's columns, which name those of a file without a header.
    columns: list[str]
    # With an SQL step, the types of the logs that it ran on, from `schema_as_text`.
    query_schema: str | None = None
    encoding: str
    delta_versions: dict[str, int]
    # For each day learned, the content ids of its files' rows.
    days: dict[str, list[str]]
    # The row orders at which the validation rows and the holdout began, and the first after them.
    split: dict[str, int] = Field(alias="cut")
    rows: dict[str, int]
    holdout_clicks: int
    lineage: Lineage
    outcome: Outcome
    gate: GateDecision
    # What the next changed config must match, where that is not this model's own.
    baseline_config: BaselineConfig | None = Field(None, alias="benchmark")
    # The features that showed a sign of a leak in its window. Format 1 does not say.
    leaks: list[str] | None = None
    # The crosses and counts that a search added.
    automatic: list[Addition] = []
    # Whether `forget` has taken values out of it, so that a full retrain is due.
    has_forgotten: bool = False
    # Of the files that only `forget` changes. Format 1 has none.
    checksums: dict[str, Checksum] = {}

    @field_validator("config")
    @classmethod
    def _without_secrets(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Drops Spark's settings, since they may hold keys and bundles are copied to servers."""
        return {section: value for section, value in config.items() if section != "spark"}

    @property
    def source(self) -> Source:
        return Source.of_dump(self.config["source"])

    @property
    def model(self) -> ModelSettings:
        return ModelSettings.of_dump(self.config["model"])

    @property
    def day(self) -> str:
        """The newest day that it learned."""
        return max(self.days)

    @property
    def auc_interval(self) -> tuple[float, float] | None:
        """The 95% interval of the holdout's AUC, for the choice of its rows."""
        if (auc := self.gate.metrics["auc"]) is None:
            return None
        margin = 1.96 * auc_error(self.rows["holdout"], self.holdout_clicks)
        return max(auc - margin, 0), min(auc + margin, 1)

    def save(self, folder: Path) -> None:
        """Writes the manifest into a bundle's folder."""
        write_text(folder / MANIFEST_FILE, self.model_dump_json(indent=2))

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """Reads a bundle's manifest. Raises `InputError` if it is missing, damaged or of a newer format."""
        if not (path := folder / MANIFEST_FILE).exists():
            raise InputError(f"{folder} is not a model bundle: it has no {MANIFEST_FILE}.")
        with reading_stored(path, REMEDY):
            stored = json.loads(path.read_bytes())
            require_format(f"The model in {folder}", stored["format"], FORMAT)
            return cls.model_validate(stored)

    def require_files(self, folder: Path, names: Iterable[str] = SCORING_FILES, quick: bool = False) -> None:
        """Raises `DamagedFile` unless these files match their checksums. `quick` compares only their sizes."""
        for name in names:
            with reading_stored(path := folder / name, REMEDY):
                if (known := self.checksums.get(name)) is None:
                    is_intact = _opens(path)
                else:
                    is_intact = path.stat().st_size == known.size if quick else Checksum.of(path) == known
            if not is_intact:
                raise DamagedFile(path, REMEDY)


def copy_bundle(source: Path, target: Path, leave_out: str) -> None:
    """Copies a bundle's files, except drafts and those whose name matches the pattern `leave_out`."""
    for file in files_under(source):
        if not (fnmatchcase(file.name, leave_out) or file.name.startswith(".")):
            copy_file(file, target / str(file.relative_to(source)))


def checksums_of(folder: Path) -> dict[str, Checksum]:
    """Returns the checksums of a bundle's weights, optimizer state and encoding."""
    return {name: Checksum.of(folder / name) for name in (*SCORING_FILES, OPTIMIZER_FILE)}


def _opens(path: Path) -> bool:
    """Checks a file that has no checksum. A safetensors file states its length, and an encoding's id is its hash."""
    try:
        if path.suffix != ".safetensors":
            return bool(Encoding.load(path.parent))
        with local_copy(path) as local, safe_open(local, "np"):
            return True
    except (SafetensorError, DamagedFile):
        return False
