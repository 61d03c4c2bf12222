"""JSON objects: one on each line, in an array, or end to end. A list or an object within one stays JSON text."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import loose_key, name_key
from clickcross.common.errors import InputError
from clickcross.etl.readers.base import (
    MAX_LINE_BYTES,
    FilePart,
    OnMalformed,
    row_too_long_error,
)
from clickcross.etl.readers.text import (
    Scan,
    TextFile,
    duckdb_cursor,
    line_blocks,
    nonblank_lines,
    text_chunks,
)
from clickcross.features.parsing.values import as_json, nulled, texts_of

SUFFIXES = {".json", ".jsonl", ".ndjson"}
BATCH_OBJECTS = 16_384
# Ids used as keys would make a column of each.
MAX_KEYS = 10_000
NUMBER_TYPES = ("BIGINT", "UBIGINT", "HUGEINT", "DOUBLE")
IS_NESTED = "coalesce(json_type(json, $1) IN ('ARRAY', 'OBJECT'), false)"
# The last two are DuckDB's names.
JsonLayout = Literal["lines", "array", "unstructured"]


@dataclass
class _Keys:
    """What some records show of a file's keys."""

    # In the order of their first appearance.
    names: dict[str, None] = field(default_factory=dict)
    numeric: set[str] = field(default_factory=set)
    nested: set[str] = field(default_factory=set)
    # The loose keys that one record spells in two ways, which are therefore two columns.
    distinct: set[str] = field(default_factory=set)
    first_malformed: str | None = None

    def add_structure(self, structure: object) -> None:
        # An empty object has no structure.
        types = structure if isinstance(structure, dict) else {}
        self.names |= dict.fromkeys(types)
        loose = Counter(map(loose_key, {name_key(key): key for key in types}.values()))
        self.distinct.update(key for key, count in loose.items() if count > 1)
        self.numeric.update(key for key, json_type in types.items() if json_type in NUMBER_TYPES)
        self.nested.update(key for key, json_type in types.items() if not isinstance(json_type, str))

    def add_malformed(self, text: str, reason: str) -> None:
        self.first_malformed = self.first_malformed or text[:60]

    def add(self, later: _Keys) -> None:
        self.names |= later.names
        self.numeric |= later.numeric
        self.nested |= later.nested
        self.distinct |= later.distinct
        self.first_malformed = self.first_malformed or later.first_malformed


@dataclass(frozen=True)
class JsonRecords(TextFile):
    """A reader of JSON objects, with a column of text for each key."""

    encoding: str
    layout: JsonLayout
    # For each column, the ways in which records spell its key.
    spellings: list[list[str]]
    # The keys that hold numbers.
    numeric: set[str]
    # The keys that hold lists or objects.
    nested: set[str]

    is_sparse = True

    @property
    def typed(self) -> list[str]:
        return [
            name for name, keys in zip(self.columns, self.spellings, strict=False) if self.numeric & {*keys}
        ]

    @staticmethod
    def matches(path: Path, head: bytes) -> bool:
        """Returns whether the file's name or its first bytes show it to be JSON."""
        named = SUFFIXES.intersection(suffix.lower() for suffix in path.suffixes)
        return bool(named or re.match(rb'\s*\[?\s*\{\s*"', head))

    @classmethod
    def open(cls, path: Path, head: bytes, encoding: str) -> JsonRecords:
        """Returns a reader that has yet to be scanned for its keys, which may first appear in its last record."""
        return cls(encoding, _detect_layout(head), [], set(), set(), path=path, stored=pa.schema([]))

    @property
    def is_splittable(self) -> bool:
        return self.layout == "lines"

    def scan(self, part: FilePart | None) -> Scan:
        rows = 0
        keys = _Keys()
        for objects in _objects(self.path, self.encoding, self.layout, keys.add_malformed, part):
            rows += len(objects)
            for structure in _select("json_structure(json)", objects).unique().tolist():
                keys.add_structure(json.loads(structure))
            if len(keys.names) > MAX_KEYS:
                break
        return Scan(rows, columns=keys)

    def with_scans(self, scans: Sequence[Scan]) -> Self:
        keys = _Keys()
        for scan in scans:
            keys.add(scan.columns)
        if len(keys.names) > MAX_KEYS:
            raise InputError(f"{self.path} has over {MAX_KEYS:,} different keys, which is the limit.")
        if keys.first_malformed and not keys.names:
            raise InputError(f"{self.path} holds no JSON object for each row, but: {keys.first_malformed!r}")
        spellings: dict[tuple[str, str], list[str]] = {}
        for key in keys.names:
            exact = name_key(key) if loose_key(key) in keys.distinct else ""
            spellings.setdefault((loose_key(key), exact), []).append(key)
        schema = pa.schema([(spelled[0].strip(), pa.string()) for spelled in spellings.values()])
        return replace(
            self, spellings=list(spellings.values()), numeric=keys.numeric, nested=keys.nested, stored=schema
        )

    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        keys = [key for spelled in self.spellings for key in spelled]
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in keys]
        for objects in _objects(self.path, self.encoding, self.layout, on_malformed, part):
            values = _select("json_extract_string(json, $1)", objects, pointers).flatten()
            columns = {}
            for index, key in enumerate(keys):
                null_marks = ["NaN"] if key in self.numeric else []
                columns[key] = nulled(values.take(np.arange(index, len(values), len(keys))), null_marks)
            for key in self.nested:
                is_nested = _select(IS_NESTED, objects, pointers[keys.index(key)])
                columns[key] = pc.if_else(is_nested, _with_spaces(columns[key]), columns[key])
            merged = [pc.coalesce(*map(columns.get, spelled)) for spelled in self.spellings]
            yield pa.record_batch(merged, schema=self.stored)


def _with_spaces(texts: pa.Array) -> pa.Array:
    """Adds a space after each comma and colon of DuckDB's JSON, to match what the scorer makes of a dict."""
    up_to_a_mark = r'(?:"(?:[^"\\]|\\.)*"|[^",:])*(?:[,:]|$)'
    return texts_of(pl.Series(texts).str.replace_all(up_to_a_mark, "$0 ").str.strip_chars_end(" "))


def _detect_layout(head: bytes) -> JsonLayout:
    """Prefers one object on each line, since only then can a malformed record be rejected alone."""
    if re.match(rb"\s*\[\s*[{\]]", head):
        return "array"
    lines = [line.strip() for line in head.splitlines()[:100] if line.strip()]
    is_joined = any(b"}{" in line.replace(b" ", b"") and not _repaired(line) for line in lines)
    return "unstructured" if is_joined or lines[:1] == [b"{"] else "lines"


def _objects(
    path: Path, encoding: str, layout: JsonLayout, on_malformed: OnMalformed, part: FilePart | None
) -> Iterator[pa.Array]:
    """Yields the texts of the file's objects, in batches."""
    batches = (
        map(nonblank_lines, line_blocks(path, encoding, part))
        if layout == "lines"
        else _split_objects(path, encoding, layout)
    )
    for texts in batches:
        is_object = _select("json_valid(json) AND starts_with(json, '{')", texts)
        if is_object.false_count:
            bad = texts.filter(pc.invert(is_object)).tolist()
            repaired = list(map(_repaired, bad))
            for text, repaired_text in zip(bad, repaired, strict=True):
                if repaired_text is None:
                    on_malformed(text, "the line is no JSON object")
            texts = pc.replace_with_mask(
                texts, pc.invert(is_object), pa.array(repaired, pa.string())
            ).drop_null()
        if len(texts):
            yield texts


def _repaired(text: str | bytes) -> bytes | None:
    """Returns valid JSON for an object that only Python parses, as with half an emoji in a truncated text."""
    with suppress(ValueError, RecursionError):
        if type(record := json.loads(text)) is dict:
            return as_json(record).encode(errors="replace")
    return None


def _split_objects(path: Path, encoding: str, layout: JsonLayout) -> Iterator[pa.Array]:
    import duckdb

    with tempfile.NamedTemporaryFile(prefix="clickcross-") as copy, duckdb_cursor() as cursor:
        copy.writelines(text_chunks(path, encoding))
        copy.flush()
        query = "SELECT json::VARCHAR FROM read_json_objects($1, format = $2, maximum_object_size = $3)"
        try:
            result = cursor.sql(query, params=[copy.name, layout, MAX_LINE_BYTES])
            for batch in result.to_arrow_reader(BATCH_OBJECTS):
                yield batch[0]
        except (duckdb.InvalidInputException, OSError, pa.ArrowInvalid) as error:
            if "maximum_object_size" in str(error):
                raise row_too_long_error(path) from None
            if not (found := re.search(r"in record/value \d+: [^.]*|Missing closing brace", str(error))):
                raise
            raise InputError(f"{path} is damaged or cut short: its JSON is malformed ({found[0]}).") from None


def _select(expression: str, texts: pa.Array, *parameters: object) -> pa.Array:
    with duckdb_cursor() as cursor:
        cursor.register("records", pa.table({"json": texts}))
        table = cursor.sql(f"SELECT {expression} FROM records", params=parameters).to_arrow_table()
        return table[0].combine_chunks()
