"""JSON Lines. Numbers keep their digits, and a list or an object stays JSON text."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.columns import name_key
from clickcross.features.errors import InputError
from clickcross.features.formats.base import (
    BATCH_ROWS,
    MAX_LINE_BYTES,
    LogFile,
    OnMalformed,
    Part,
    text_stream,
    too_long,
)
from clickcross.features.values import as_json

SUFFIXES = {".json", ".jsonl", ".ndjson"}
BATCH_BYTES = 16 << 20
# Ids used as keys would make a column of each.
MAX_KEYS = 10_000


class _Digits(str):
    """A number as it was written."""


_decode = json.JSONDecoder(
    parse_int=_Digits, parse_float=_Digits, parse_constant=lambda name: None if name == "NaN" else name
).decode


@dataclass(frozen=True)
class JsonLines(LogFile):
    encoding: str
    # For each column, the ways in which rows spell its key.
    spellings: list[list[str]]
    # The keys that hold numbers.
    numeric: set[str]

    @property
    def typed(self) -> list[str]:
        return [
            name
            for name, keys in zip(self.stored.names, self.spellings, strict=True)
            if self.numeric & {*keys}
        ]

    @staticmethod
    def recognises(path: Path, head: bytes) -> bool:
        named = SUFFIXES.intersection(suffix.lower() for suffix in path.suffixes)
        return bool(named or re.match(rb'\s*\{\s*"', head.removeprefix(codecs.BOM_UTF8)))

    @classmethod
    def open(cls, path: Path, encoding: str) -> "JsonLines":
        """Reads the whole file, since a key may first appear in its last line."""
        keys, kinds, malformed = dict[str, Any](), dict[str, type](), list[str]()

        def note(text: str, reason: str) -> None:
            malformed[:] = malformed or [text]

        for records in _records(path, encoding, note):
            for record in records:
                keys |= record
            # A key's first value that is there tells its type.
            for key in keys.keys() - kinds.keys():
                values = (record[key] for record in records if record.get(key) not in (None, ""))
                for value in islice(values, 1):
                    kinds[key] = type(value)
            if len(keys) > MAX_KEYS:
                raise InputError(f"{path} has over {MAX_KEYS:,} different keys, which is the limit.")
        if malformed and not keys:
            raise InputError(f"{path} is not JSON Lines, with one object on each line: {malformed[0][:60]!r}")
        spellings: dict[str, list[str]] = {}
        for key in keys:
            spellings.setdefault(name_key(key), []).append(key)
        schema = pa.schema([(spelled[0].strip(), pa.string()) for spelled in spellings.values()])
        numeric = {key for key, kind in kinds.items() if kind is _Digits}
        return cls(encoding, list(spellings.values()), numeric, path=path, stored=schema)

    def _batches(self, on_malformed: OnMalformed, part: Part | None) -> Iterator[pa.RecordBatch]:
        for records in _records(self.path, self.encoding, on_malformed):
            columns = [pc.coalesce(*map(partial(_column, records), keys)) for keys in self.spellings]
            yield pa.record_batch(columns, schema=self.stored)


def _records(path: Path, encoding: str, on_malformed: OnMalformed) -> Iterator[list[dict[str, Any]]]:
    records, size = list[dict[str, Any]](), 0
    with io.TextIOWrapper(text_stream(path, encoding), "utf-8-sig") as lines:
        for line in iter(partial(lines.readline, MAX_LINE_BYTES + 1), ""):
            if len(line) > MAX_LINE_BYTES:
                raise too_long(path)
            try:
                record = _decode(line)
            except (ValueError, RecursionError):
                record = None
            if type(record) is dict:
                records.append(record)
                size += len(line)
            elif not line.isspace():
                on_malformed(line.rstrip("\n"), "the line is no JSON object")
            if len(records) == BATCH_ROWS or size > BATCH_BYTES:
                yield records
                records, size = [], 0
    if records:
        yield records


def _column(records: list[dict[str, Any]], key: str) -> pa.Array:
    cells = [record.get(key) for record in records]
    try:
        return pa.array(cells, pa.string())
    except (pa.ArrowTypeError, UnicodeEncodeError):
        texts = (cell if cell is None or isinstance(cell, str) else _spelled(cell) for cell in cells)
        # Half of an emoji, from a text cut short, is no reason to lose the row.
        return pa.array([text and text.encode(errors="replace") for text in texts], pa.string())


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(key)}: {_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    return value if isinstance(value, _Digits) else as_json(value)
