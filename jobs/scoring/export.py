"""`export`: a model's network as ONNX, beside what turns raw rows into its inputs."""

from dataclasses import dataclass
from pathlib import Path

from clickcross.common.errors import InputError
from clickcross.common.paths import atomically, parse_path
from clickcross.jobs.config.schema import ConfigLike
from clickcross.jobs.scoring.rows import find_bundle
from clickcross.serving.bundle import Checksum, copy_bundle
from clickcross.serving.onnx_export import write_onnx
from clickcross.serving.onnx_network import ONNX_FILE, network_files
from clickcross.serving.scorer import Scorer


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`.

    Attributes:
        model_id: The model that was exported.
        out: The folder that was written.
        difference: The largest difference from torch in a probability.
    """

    model_id: str
    out: Path
    difference: float


def export(
    out: str | Path, *, model: str | Path | None = None, config: ConfigLike = "clickcross.yaml"
) -> ExportResult:
    """Exports a model as ONNX, beside the files with which `Preparer` makes its inputs.

    Args:
        out: A new or empty folder. It appears only once the export is complete and checked.
        model: A model id or a bundle's folder. The default is the champion.
        config: A config file, or a loaded config. A bundle's folder needs none.

    Raises:
        InputError: There is no such model, or `out` is not empty.
        ClickcrossError: The model cannot be exported, or the export predicts differently.
    """
    out = parse_path(out).absolute()
    scorer = Scorer(find_bundle(model, config), snapshot=False)
    predictor = scorer.predictor
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out must name a new or empty folder, and {out} is neither.")
    with atomically(out) as draft:
        copy_bundle(scorer.folder, draft, leave_out="*.safetensors")
        difference = write_onnx(predictor.network, predictor.fields, draft / ONNX_FILE)
        scorer.manifest.checksums |= {file.name: Checksum.of(file) for file in network_files(draft)}
        # Saved anew, also since a manifest of format 1 may hold secrets, which loading it drops.
        scorer.manifest.save(draft)
    return ExportResult(scorer.manifest.id, out, difference)
