"""A network as an ONNX file, checked against torch."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from clickcross.common.errors import ClickcrossError
from clickcross.features.encoding.matrices import NetworkInputs
from clickcross.serving.onnx_network import import_runtime, named_inputs
from clickcross.serving.outputs import output_names
from clickcross.train.data.batch import Features, Items
from clickcross.train.data.fields import Fields
from clickcross.train.nn.network import Network

TOLERANCE = 1e-5
# The network is traced on one number of rows, and must hold for others.
TRACED_ROWS = 5
CHECKED_ROWS = (1, 300)


def write_onnx(network: Network, fields: Fields, path: Path) -> float:
    """Exports the network, and returns its largest difference from torch in a probability, on random inputs.

    Raises:
        ClickcrossError: The model cannot be exported, or the difference is too large.
    """
    onnxruntime = import_runtime()
    flat = _FlatInputs(network, fields).eval()
    example = _random_inputs(network, fields, TRACED_ROWS)
    # A bag's three arrays are equally long.
    lengths = [name.partition("_")[0] + "_items" if "_" in name else "rows" for name in example]
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        # The exporter remarks on packages and names that are of no concern here.
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                flat,
                tuple(example.values()),
                path,
                input_names=list(example),
                output_names=output_names(fields.labels),
                dynamic_shapes=(tuple({0: length} for length in lengths),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ClickcrossError(
            f"The model cannot be exported: {str(error.__cause__ or error).splitlines()[0]}"
        ) from error
    finally:
        logger.setLevel(level)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    difference = 0.0
    for rows in CHECKED_ROWS:
        inputs = _random_inputs(network, fields, rows)
        exported = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        with torch.no_grad():
            expected = torch.stack(flat(*inputs.values())).numpy()
        difference = np.max([difference, np.abs(np.stack(exported) - expected).max()])
    if not difference <= TOLERANCE:
        raise ClickcrossError(
            f"The exported model differs from torch's by {difference:.2g}, so it is not kept."
        )
    return float(difference)


class _FlatInputs(nn.Module):
    """Wraps a network so that it takes the arrays of `Preparer.inputs`, and returns each label's probabilities."""

    def __init__(self, network: Network, fields: Fields) -> None:
        super().__init__()
        self.network = network
        self.layout = fields.layout
        self.has_numbers = bool(fields.of_shape("number"))
        self.vector_count = len(fields.dims)

    def forward(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first_vector = len(arrays) - self.vector_count
        bags = (Items(*arrays[index : index + 3]) for index in range(1 + self.has_numbers, first_vector, 3))
        numbers = arrays[1] if self.has_numbers else None
        features = Features(self.layout, arrays[0], numbers, tuple(bags), arrays[first_vector:])
        return self.network.label_probabilities(features).unbind(1)


def _random_inputs(network: Network, fields: Fields, rows: int) -> dict[str, torch.Tensor]:
    rng = np.random.default_rng(rows)
    sizes = [fields.sizes[name] for name in fields.of_shape("id")]
    ids = (rng.random((rows, len(sizes))) * sizes).astype(np.int32)
    numbers = None
    if count := len(fields.of_shape("number")):
        numbers = np.where(rng.random((rows, count)) < 0.2, np.nan, rng.normal(size=(rows, count)))
        numbers = numbers.astype(np.float32)
    lengths = {name: rng.integers(1, 4, rows) for name in fields.of_shape("bag")}
    lengths |= {side: lengths[main] for main, sides in fields.sequences.items() for side in sides}
    bags = []
    for name in fields.of_shape("bag"):
        item_rows = np.repeat(np.arange(rows, dtype=np.int32), lengths[name])
        item_ids = rng.integers(fields.sizes[name], size=len(item_rows), dtype=np.int32)
        bags.append((item_rows, item_ids, rng.random(len(item_rows), np.float32)))
    vectors = []
    for scale in network.vectors.scales.values():
        # At the scale of training, since others would all be clipped.
        means, factors = scale.moments.numpy()
        noise = rng.normal(size=(rows, len(means))) / len(means) ** 0.5 / np.where(factors, factors, 1)
        vectors.append(np.where(rng.random((rows, 1)) < 0.2, np.nan, means + noise).astype(np.float32))
    inputs = named_inputs(NetworkInputs(ids, numbers, bags, vectors))
    return {name: torch.from_numpy(array) for name, array in inputs.items()}
