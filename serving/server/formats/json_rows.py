"""The JSON of /predict."""

import json
from typing import Any

import msgspec

from clickcross.serving.server.messages import Query, Refusal, Response, Scores, require_few_rows

# A larger body is decoded row by row, since the decoder keeps other threads waiting while it runs.
LARGE_BODY_BYTES = 1 << 20
FORMS = 'The body must be {"rows": [...]}, or {"context": {...}, "candidates": [...]}'


class _Request[Row](msgspec.Struct, forbid_unknown_fields=True):
    rows: list[Row] | None = None
    context: dict[str, Any] | None = None
    candidates: list[Row] | None = None


class RowError(msgspec.Struct):
    """Why a row has no score."""

    index: int
    message: str


class Predictions(msgspec.Struct, omit_defaults=True):
    """Each row's click probability, and the model that gave it. A bad row has null, and an entry in errors."""

    model: str
    p_click: list[float | None]
    errors: list[RowError] = []


class Error(msgspec.Struct):
    """Why a request was refused."""

    error: str


_whole = msgspec.json.Decoder(_Request[Any])
_outline = msgspec.json.Decoder(_Request[msgspec.Raw])
_value = msgspec.json.Decoder()
encode = msgspec.json.Encoder().encode


def decode(body: bytes, decoder: msgspec.json.Decoder, expected: str) -> Any:
    """Returns the body as the decoder's type. Raises `Refusal`, with what is `expected`, if it is not of that type."""
    try:
        try:
            return decoder.decode(body)
        except (ValueError, msgspec.DecodeError):
            # Python's own parser also takes what `score` does: NaN, half an emoji, and a byte order mark.
            # The hook lets other threads run between two objects.
            return msgspec.convert(json.loads(body, object_hook=lambda record: record), decoder.type)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Refusal("malformed", f"{expected}: {error}") from None


def decode_context(text: bytes) -> dict[str, Any]:
    """Returns a context that came as JSON of its own. Raises `Refusal` if it is no object."""
    return decode(text, msgspec.json.Decoder(dict[str, Any]), "The context must be a JSON object")


def read_query(body: bytes, max_rows: int) -> Query:
    """Returns the rows of a request. Raises `Refusal` if it has neither form, or too many rows."""
    if len(body) > LARGE_BODY_BYTES:
        try:
            rows, context = _query_of(_outline.decode(body), max_rows)
            return Query([_value.decode(row) for row in rows], context)
        except (ValueError, RecursionError, msgspec.DecodeError):
            pass
    return _query_of(decode(body, _whole, FORMS), max_rows)


def _query_of(request: _Request[Any], max_rows: int) -> Query:
    if request.rows is not None and request.candidates is None and request.context is None:
        query = Query(request.rows)
    elif request.rows is None and request.candidates is not None:
        query = Query(request.candidates, request.context or None)
    else:
        raise Refusal("malformed", FORMS + ".")
    require_few_rows(len(query.rows), max_rows)
    return query


def write_scores(model_id: str, scores: Scores) -> Response:
    """Returns the scores as `Predictions`, with a key like `p_click` for each further label."""
    predictions: dict[str, Any] = {"model": model_id, **scores.outputs}
    if scores.errors:
        predictions["errors"] = [RowError(index, message) for index, message in scores.errors.items()]
    return Response(encode(predictions))
