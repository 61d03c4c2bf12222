"""An exported network, run by ONNX Runtime. Nothing here imports torch."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np

from clickcross.common.errors import DamagedFile
from clickcross.common.paths import children, local_copy
from clickcross.common.resources import quota_threads
from clickcross.features.encoding.encoded import Encoded
from clickcross.features.encoding.matrices import FORWARD_ROWS, NetworkInputs, network_inputs
from clickcross.serving.outputs import CLICK_OUTPUT

ONNX_FILE = "model.onnx"
REMEDY = "Copy the export again, or make a new one with `clickcross export`."


def import_runtime() -> ModuleType:
    """Imports ONNX Runtime with its telemetry off. By default it reports each model that it loads to Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def network_files(folder: Path) -> list[Path]:
    """Returns an export's ONNX file, and the file of its weights if there is one."""
    return children(folder, f"{ONNX_FILE}*")


def named_inputs(inputs: NetworkInputs) -> dict[str, np.ndarray]:
    """Returns the inputs under their names in the exported network."""
    named = {"ids": inputs.ids} if inputs.numbers is None else {"ids": inputs.ids, "numbers": inputs.numbers}
    for index, items in enumerate(inputs.bags):
        named |= {
            f"bag{index}_{name}": part for name, part in zip(("rows", "ids", "weights"), items, strict=True)
        }
    return named | {f"vector{index}": matrix for index, matrix in enumerate(inputs.vectors)}


class OnnxNetwork:
    """The network of the export in a folder, on this many threads; by default one for each core.

    Raises:
        DamagedFile: ONNX Runtime cannot load it.
    """

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        onnxruntime = import_runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or quota_threads()
        # Idle threads would spin, and take the cores from whatever runs between two calls.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # ONNX Runtime maps the weights' file. With a copy of its own, overwriting the export cannot change them.
        with TemporaryDirectory(prefix="clickcross-") as scratch:
            for file in network_files(folder):
                with local_copy(file) as local:
                    shutil.copyfile(local, Path(scratch, file.name))
            try:
                self._session = onnxruntime.InferenceSession(
                    Path(scratch, ONNX_FILE), options, ["CPUExecutionProvider"]
                )
            # ONNX Runtime's errors share no other base class.
            except Exception as error:
                raise DamagedFile(folder / ONNX_FILE, REMEDY) from error
        self._outputs = [output.name for output in self._session.get_outputs()]

    def predict(self, encoded: Encoded) -> np.ndarray:
        """Returns the click probabilities of encoded rows."""
        return self._run(encoded, [CLICK_OUTPUT])[0]

    def predict_labels(self, encoded: Encoded) -> np.ndarray:
        """Returns the probabilities [rows, labels] of encoded rows, the click first."""
        return np.stack(self._run(encoded, self._outputs), axis=1)

    def predict_label_logits(self, encoded: Encoded) -> np.ndarray:
        """Returns the logits of `predict_labels`, as far as the probabilities tell them."""
        precision = np.finfo(np.float32).epsneg
        probabilities = self.predict_labels(encoded).clip(precision, 1 - precision)
        return np.log(probabilities) - np.log1p(-probabilities)

    def _run(self, encoded: Encoded, outputs: list[str]) -> list[np.ndarray]:
        if not encoded.rows:
            return [np.empty(0, np.float32) for _ in outputs]
        parts = [
            self._session.run(outputs, named_inputs(inputs))
            for inputs in network_inputs(encoded, FORWARD_ROWS)
        ]
        return list(map(np.concatenate, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]
