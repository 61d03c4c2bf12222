"""The peer: a careful user's service, with FastAPI and ONNX Runtime on our export. It imports no clickcross.

It follows docs/formats.md, and knows only what this project needs: ids, buckets and crosses, with no checks.
"""

import gc
import json
import sys
from bisect import bisect_right
from collections.abc import Sequence
from itertools import repeat
from math import floor, log10
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import orjson
import pyarrow.parquet as pq
import uvicorn
from fastapi import FastAPI, Request, Response

MASK = (1 << 64) - 1
FNV_OFFSET = 0xCBF29CE484222325
FNV_PRIME = 0x100000001B3

Record = dict[str, Any]


def mix[Bits: (int, np.ndarray)](x: Bits) -> Bits:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def hash_bytes(text: bytes) -> int:
    state = FNV_OFFSET
    for byte in text:
        state = (state ^ byte) * FNV_PRIME & MASK
    return mix(state)


class Vocabulary:
    """A kept value's position, then the tail, then missing."""

    def __init__(self, values: list[str]) -> None:
        self.texts = [*map(str.encode, values), b"\xfftail", b"\xffmissing"]
        self.tail = len(values)
        self.ids = {value: index for index, value in enumerate(values)} | {None: self.tail + 1}

    def one(self, value: str | None) -> int:
        return self.ids.get(value, self.tail)

    def many(self, values: Sequence[str | None]) -> np.ndarray:
        return np.fromiter(map(self.ids.get, values, repeat(self.tail)), np.int32, len(values))


class Hashed:
    """A value's hash modulo the buckets, then missing."""

    def __init__(self, buckets: int) -> None:
        self.buckets = buckets

    def one(self, value: str | None) -> int:
        return hash_bytes(value.encode()) % self.buckets if value else self.buckets

    def many(self, values: Sequence[str | None]) -> np.ndarray:
        """Hashes all values together, one byte position at a time."""
        texts = np.array([value or "" for value in values], "S")
        positions = texts.view(np.uint8).reshape(len(texts), -1).T.astype(np.uint64, order="C")
        states = np.full(len(texts), FNV_OFFSET, np.uint64)
        for column in positions:
            states = np.where(column, (states ^ column) * FNV_PRIME, states)
        return np.where(positions[0], mix(states) % self.buckets, self.buckets)


class Buckets:
    """The number of boundaries at or below a value, at four significant digits; then missing."""

    def __init__(self, boundaries: list[str]) -> None:
        self.texts = [b"-inf", *map(str.encode, boundaries), b"\xffmissing"]
        self.boundaries = list(map(float, boundaries))

    def one(self, value: int | None) -> int:
        if value is None:
            return len(self.boundaries) + 1
        return bisect_right(
            self.boundaries, value if value < 10_000 else round(value, 3 - floor(log10(value)))
        )

    def many(self, values: Sequence[int | None]) -> np.ndarray:
        return np.fromiter(map(self.one, values), np.int32, len(values))


class Cross:
    """A cross of two features, with all of its hash precomputed that depends on one of them alone."""

    def __init__(self, name: str, spec: Record, features: dict[str, Any]) -> None:
        self.left, self.right = map(list(features).index, spec["of"])
        self.buckets = spec["buckets"]
        left, self.tokens = (list(map(hash_bytes, features[member].texts)) for member in spec["of"])
        self.states = [mix(hash_bytes(name.encode()) ^ token) for token in left]
        self.state_array = np.array(self.states, np.uint64)
        self.token_array = np.array(self.tokens, np.uint64)

    def of(self, ids: list[Any]) -> int | np.ndarray:
        """Takes each feature's id, or its array of ids."""
        left = ids[self.left]
        right = ids[self.right]
        state = (self.states if type(left) is int else self.state_array)[left]
        token = (self.tokens if type(right) is int else self.token_array)[right]
        return mix(state ^ token) % self.buckets


class Model:
    """An export's encoding and network."""

    def __init__(self, export: Path) -> None:
        self.id = json.loads((export / "model.json").read_bytes())["id"]
        spec = json.loads((export / "_encoding.json").read_bytes())["spec"]
        values = {name: [] for name in spec["features"]}
        for row in pq.read_table(export / "vocabulary.parquet").to_pylist():
            values[row["feature"]].append(row["value"])
        self.features = {name: _feature(options, values[name]) for name, options in spec["features"].items()}
        self.encoders = [(name, feature.one) for name, feature in self.features.items()]
        self.crosses = [Cross(name, options, self.features) for name, options in spec["crosses"].items()]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(export / "model.onnx", options, ["CPUExecutionProvider"])

    def predict_one(self, row: Record) -> np.ndarray:
        ids = [encode(row[name]) for name, encode in self.encoders]
        ids += [cross.of(ids) for cross in self.crosses]
        return self.session.run(["p_click"], {"ids": np.array([ids], np.int32)})[0]

    def rank(self, context: Record, candidates: list[Record]) -> np.ndarray:
        """Encodes the context once, and the candidates a column at a time."""
        names = [name for name in self.features if name not in context]
        columns = dict(zip(names, zip(*map(itemgetter(*names), candidates), strict=True), strict=True))
        ids = [
            feature.one(context[name]) if name in context else feature.many(columns[name])
            for name, feature in self.features.items()
        ]
        ids += [cross.of(ids) for cross in self.crosses]
        matrix = np.empty((len(candidates), len(ids)), np.int32)
        for index, column in enumerate(ids):
            matrix[:, index] = column
        return self.session.run(["p_click"], {"ids": matrix})[0]


def _feature(options: Record, values: list[str]) -> Vocabulary | Hashed | Buckets:
    if options["type"] == "bucket":
        return Buckets(values)
    return Hashed(options["hash_buckets"]) if options["hash_buckets"] else Vocabulary(values)


def serve(export: Path, port: int) -> None:
    """Serves POST /predict on loopback, with one worker."""
    model = Model(export)
    # Otherwise every request would look for OpenTelemetry's providers.
    app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        body = orjson.loads(await request.body())
        if (rows := body.get("rows")) is None:
            p_click = model.rank(body["context"], body["candidates"])
        else:
            p_click = model.predict_one(rows[0]) if len(rows) == 1 else model.rank({}, rows)
        answer = orjson.dumps({"model": model.id, "p_click": p_click}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Response(answer, media_type="application/json")

    # Otherwise a full collection would go through the vocabularies, and show in the p99.
    gc.freeze()
    uvicorn.run(
        app,
        port=port,
        loop="uvloop",
        http="httptools",
        access_log=False,
        proxy_headers=False,
        log_level="warning",
    )


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]))
