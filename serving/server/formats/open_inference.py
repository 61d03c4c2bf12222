"""The Open Inference Protocol (KServe V2), with Triton's extension for binary tensors.

Each input is a column, and its first dimension is the rows. Inputs of one row beside longer ones are the context.
"""

import math
import struct
from collections.abc import Collection, Iterable
from importlib import metadata
from typing import Annotated, Any

import msgspec
import numpy as np

from clickcross.serving.scorer import Scorer
from clickcross.serving.server.formats.json_rows import decode, encode
from clickcross.serving.server.messages import Headers, Query, Refusal, Response, Scores, require_few_rows

HEADER_LENGTH = b"inference-header-content-length"
ERROR_OUTPUT = "error"
NUMBER_TYPES = {
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
# What precedes each element of a binary BYTES tensor.
ELEMENT_LENGTH = struct.Struct("<I")

Size = Annotated[int, msgspec.Meta(ge=0)]


class TensorParameters(msgspec.Struct, omit_defaults=True):
    """The parameters of the binary tensor extension. Others are ignored."""

    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class Tensor(msgspec.Struct, omit_defaults=True):
    """An input or an output. Its values are in data, or else after the JSON."""

    name: str
    shape: Annotated[list[Size], msgspec.Meta(max_length=2)]
    datatype: str
    data: list[Any] | None = None
    parameters: TensorParameters | None = None


class RequestedOutput(msgspec.Struct):
    """An output that the response must have."""

    name: str
    parameters: TensorParameters | None = None


class InferenceRequest(msgspec.Struct):
    """One input for each of the model's columns."""

    inputs: Annotated[list[Tensor], msgspec.Meta(min_length=1)]
    id: str | None = None
    outputs: list[RequestedOutput] | None = None
    parameters: TensorParameters | None = None


class InferenceResponse(msgspec.Struct, omit_defaults=True):
    """The requested outputs. The version is the model's id."""

    model_name: str
    model_version: str
    outputs: list[Tensor]
    id: str | None = None


_request = msgspec.json.Decoder(InferenceRequest)


def server_metadata() -> dict[str, Any]:
    """Returns the answer to GET /v2."""
    return {
        "name": "clickcross",
        "version": metadata.version("clickcross"),
        "extensions": ["binary_tensor_data"],
    }


def vector_columns(scorer: Scorer) -> dict[str, int]:
    """Returns the columns that the model reads as vectors, each with its length."""
    spec = scorer.encoding.spec
    return {spec.columns_of(name)[0]: dim for name, dim in spec.vector_dims.items()}


def model_metadata(name: str, scorer: Scorer) -> dict[str, Any]:
    """Returns the answer to GET /v2/models/NAME. Text suits every column, though numbers are taken too."""
    vectors = {
        column: {"datatype": "FP32", "shape": [-1, dim]} for column, dim in vector_columns(scorer).items()
    }
    return {
        "name": name,
        "versions": [scorer.manifest.id],
        "platform": "clickcross",
        "inputs": [
            {"name": column, "datatype": "BYTES", "shape": [-1]} | vectors.get(column, {})
            for column in scorer.columns
        ],
        "outputs": [
            {"name": output, "datatype": datatype, "shape": [-1]}
            for output, datatype in _datatypes(scorer.outputs).items()
        ],
    }


def _datatypes(outputs: Iterable[str]) -> dict[str, str]:
    return dict.fromkeys(outputs, "FP32") | {ERROR_OUTPUT: "BYTES"}


def read_request(
    body: bytes, headers: Headers, max_rows: int, outputs: Iterable[str], vectors: Collection[str] = ()
) -> tuple[InferenceRequest, Query]:
    """Returns a request and its rows. `vectors` names the columns of vectors.

    Raises:
        Refusal: It is malformed, or has too many rows.
    """
    length = headers.get(HEADER_LENGTH, b"%d" % len(body))
    if not (length.isdigit() and len(length) < 20 and int(length) <= len(body)):
        raise Refusal("malformed", "Inference-Header-Content-Length must be the length of the body's JSON.")
    position = int(length)
    request: InferenceRequest = decode(body[:position], _request, "The body must be an inference request")
    for output in request.outputs or ():
        if output.name not in (offered := _datatypes(outputs)):
            raise Refusal(
                "malformed", f"There is no output {output.name!r}. Choose from: {', '.join(offered)}."
            )
    columns = {}
    for tensor in request.inputs:
        if tensor.name in columns:
            raise Refusal("malformed", f"The input {tensor.name!r} comes twice.")
        require_few_rows(math.prod(tensor.shape[:1]), max_rows)
        size = (tensor.parameters and tensor.parameters.binary_data_size) or 0
        columns[tensor.name] = _column_of(tensor, body[position : position + size], tensor.name in vectors)
        position += size
    if position != len(body):
        raise Refusal("malformed", "The inputs' binary_data_size do not add up to the bytes after the JSON.")
    return request, _query_of(columns)


def write_response(request: InferenceRequest, name: str, model_id: str, scores: Scores) -> Response:
    """Returns the requested outputs: by default each label's, and `error` too if a row is bad."""
    rows = scores.rows
    datatypes = _datatypes(scores.outputs)
    tensors = []
    binary_parts = []
    for output in request.outputs or map(RequestedOutput, datatypes if scores.errors else scores.outputs):
        values: list[Any]
        if output.name == ERROR_OUTPUT:
            values = [scores.errors.get(index, "") for index in range(rows)]
        else:
            values = scores.outputs[output.name]
        tensor = Tensor(output.name, [rows], datatypes[output.name])
        if _wants_binary(request, output):
            binary_parts.append(_packed(values, tensor.datatype))
            tensor.parameters = TensorParameters(len(binary_parts[-1]))
        else:
            tensor.data = values
        tensors.append(tensor)
    head = encode(InferenceResponse(name, model_id, tensors, request.id))
    if not binary_parts:
        return Response(head)
    headers = ((b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(head)))
    return Response(b"".join([head, *binary_parts]), headers)


def _wants_binary(request: InferenceRequest, output: RequestedOutput) -> bool:
    if output.parameters and output.parameters.binary_data is not None:
        return output.parameters.binary_data
    return bool(request.parameters and request.parameters.binary_data_output)


def _packed(values: list[Any], datatype: str) -> bytes:
    if datatype != "BYTES":
        return np.array(values, NUMBER_TYPES[datatype]).tobytes()
    return b"".join(ELEMENT_LENGTH.pack(len(text)) + text for text in map(str.encode, values))


def _column_of(tensor: Tensor, binary: bytes, is_vector: bool) -> list[Any]:
    """Returns a value for each row. With a second dimension other than 1, each is a list."""
    where = f"The input {tensor.name!r}"
    if tensor.datatype != "BYTES" and tensor.datatype not in NUMBER_TYPES:
        raise Refusal("malformed", f"{where} must be of one of the types BYTES, {', '.join(NUMBER_TYPES)}.")
    try:
        values: Any = _unpacked(binary, tensor.datatype) if tensor.data is None else _flat(tensor)
        # A vector's floats stay in NumPy, since making their text would take longer than scoring them.
        if isinstance(values, np.ndarray) and not (is_vector and math.prod(tensor.shape[1:]) > 1):
            values = _as_written(values) if tensor.datatype in ("FP16", "FP32") else values.tolist()
    except (ValueError, TypeError, struct.error):
        raise Refusal("malformed", f"{where} does not hold values of the type {tensor.datatype}.") from None
    if len(values) != math.prod(tensor.shape):
        raise Refusal("malformed", f"{where} has the shape {tensor.shape}, but {len(values)} values.")
    rows, width = [*tensor.shape, 1, 1][:2]
    if rows > 1 and not width:
        raise Refusal("malformed", f"{where} has rows but no values. An empty text is a missing value.")
    return values if width == 1 else [values[row * width : (row + 1) * width] for row in range(rows)]


def _flat(tensor: Tensor) -> list[Any] | np.ndarray:
    values = tensor.data or []
    if len(tensor.shape) == 2 and all(type(row) is list for row in values):
        values = [value for row in values for value in row]
    if tensor.datatype in ("FP16", "FP32"):
        return np.array(values, NUMBER_TYPES[tensor.datatype])
    return values


def _unpacked(binary: bytes, datatype: str) -> list[Any] | np.ndarray:
    if datatype != "BYTES":
        return np.frombuffer(binary, NUMBER_TYPES[datatype])
    texts = []
    stop = 0
    while stop < len(binary):
        start = stop + ELEMENT_LENGTH.size
        stop = start + ELEMENT_LENGTH.unpack_from(binary, stop)[0]
        texts.append(binary[start:stop].decode(errors="backslashreplace"))
    if stop != len(binary):
        raise ValueError
    return texts


def _as_written(numbers: np.ndarray) -> list[Any]:
    """Reads a short float through its text, as training does: 0.1 stays 0.1, and whole numbers keep every digit."""
    return np.where(numbers == np.floor(numbers), numbers, numbers.astype(str).astype(float)).tolist()


def _query_of(columns: dict[str, list[Any]]) -> Query:
    lengths = set(map(len, columns.values()))
    if len(lengths - {1}) > 1:
        raise Refusal(
            "malformed", f"The inputs must have the same number of rows, or one, not {sorted(lengths)}."
        )
    context = {name: values[0] for name, values in columns.items() if len(values) == 1 and len(lengths) > 1}
    varying = {name: values for name, values in columns.items() if name not in context}
    rows = [dict(zip(varying, row, strict=True)) for row in zip(*varying.values(), strict=True)]
    return Query(rows, context or None)
