"""The OpenAPI description of the server, with the columns of the model that serves."""

from importlib import metadata
from typing import Any

import msgspec

from clickcross.serving.outputs import CLICK_OUTPUT
from clickcross.serving.scorer import Scorer
from clickcross.serving.server.formats.arrow_rows import STREAM_TYPE
from clickcross.serving.server.formats.json_rows import Error, Predictions
from clickcross.serving.server.formats.open_inference import InferenceRequest, InferenceResponse
from clickcross.serving.server.settings import ServerSettings

REFERENCE = "#/components/schemas/{name}"


def describe(scorer: Scorer, settings: ServerSettings) -> dict[str, Any]:
    """Returns the OpenAPI 3.1 document."""
    types = (Predictions, Error, InferenceRequest, InferenceResponse)
    (predictions, error, inference_request, inference_response), schemas = msgspec.json.schema_components(
        types, ref_template=REFERENCE
    )
    row = {"$ref": REFERENCE.format(name="Row")}
    rows = {"type": "array", "items": row, "maxItems": settings.max_rows}
    outputs = schemas["Predictions"]["properties"]
    outputs |= dict.fromkeys(scorer.outputs, outputs[CLICK_OUTPUT])
    schemas["Row"] = _row_schema(scorer)
    schemas["Rows"] = _object({"rows": rows}, "rows")
    schemas["Candidates"] = _object({"context": row, "candidates": rows}, "candidates")
    query = {"oneOf": [{"$ref": REFERENCE.format(name=name)} for name in ("Rows", "Candidates")]}
    arrow: dict[str, Any] = {STREAM_TYPE.decode(): {}}

    def operation(summary: str, request: Any = None, response: Any = None, **more: Any) -> dict[str, Any]:
        answer = {"description": "Success.", "content": response or _json({"type": "object"})}
        responses = {"200": answer, "default": {"description": "A refusal.", "content": _json(error)}}
        body = {"requestBody": {"required": True, "content": request}} if request else {}
        return {"post" if request else "get": {"summary": summary, **body, "responses": responses, **more}}

    model = f"/v2/models/{settings.name}"
    paths = {
        "/predict": operation("Score rows, or candidates.", _json(query) | arrow, _json(predictions) | arrow),
        "/metrics": operation("Prometheus metrics.", response={"text/plain": {}}),
        "/health/live": operation("Whether the server runs.", security=[]),
        "/health/ready": operation("Whether it takes requests.", security=[]),
        "/v2": operation("The server's metadata, in the Open Inference Protocol."),
        model: operation("The model's inputs and outputs."),
        f"{model}/infer": operation("Score tensors.", _json(inference_request), _json(inference_response)),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "clickcross", "version": metadata.version("clickcross")},
        "paths": paths,
        "security": [{"token": []}] if settings.token else [],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _row_schema(scorer: Scorer) -> dict[str, Any]:
    spec = scorer.encoding.spec
    properties: dict[str, dict[str, Any]] = {}
    for column in scorer.columns:
        readers = [name for name, feature in spec.features.items() if column in feature.columns(name)]
        is_list = any(spec.features[name].shape == "bag" for name in readers)
        properties[column] = {
            "type": ["string", "number", "boolean", "null", *(["array", "object"] if is_list else [])],
            "description": f"Read by {', '.join(readers)}." if readers else "The time of the impression.",
        }
        if dim := max((spec.features[name].vector_dim for name in readers), default=0):
            vector = {"type": ["array", "string", "null"], "items": {"type": "number"}}
            properties[column] |= vector | {"minItems": dim, "maxItems": dim}
    for name, columns in spec.passed_columns.items():
        newest = {
            "type": ["array", "string", "null"],
            "description": f"The newest items of {name}; required.",
        }
        properties |= dict.fromkeys(columns, newest)
    description = f"The columns of {scorer.manifest.id}. An absent one is missing, and others are ignored."
    return {"type": "object", "description": description, "properties": properties}


def _object(properties: dict[str, Any], required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [required], "additionalProperties": False}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
