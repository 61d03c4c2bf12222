"""JSON objects: one on each line, in an array, or end to end. A list or an object within one stays JSON text."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import loose_key, name_key
from clickcross.common.errors import InputError
from clickcross.etl.readers.base import (
    MAX_LINE_BYTES,
    LogFile,
    OnMalformed,
    RowGroupRange,
    row_too_long_error,
)
from clickcross.etl.readers.text import duckdb_cursor, line_blocks, nonblank_lines, text_chunks
from clickcross.features.parsing.values import as_json, nulled, texts_of

SUFFIXES = {".json", ".jsonl", ".ndjson"}
BATCH_OBJECTS = 16_384
# Ids used as keys would make a column of each.
MAX_KEYS = 10_000
NUMBER_TYPES = ("BIGINT", "UBIGINT", "HUGEINT", "DOUBLE")
IS_NESTED = "coalesce(json_type(json, $1) IN ('ARRAY', 'OBJECT'), false)"
# The last two are DuckDB's names.
JsonLayout = Literal["lines", "array", "unstructured"]


@dataclass(frozen=True)
class JsonRecords(LogFile):
    """A reader of JSON objects, with a column of text for each key."""

    encoding: str
    layout: JsonLayout
    # For each column, the ways in which records spell its key.
    spellings: list[list[str]]
    # The keys that hold numbers.
    numeric: set[str]
    # The keys that hold lists or objects.
    nested: set[str]

    is_text = True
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
        """Reads the whole file, since a key may first appear in its last record."""
        layout = _detect_layout(head)
        keys = dict[str, Any]()
        numeric = set[str]()
        nested = set[str]()
        # The loose keys that one record spells in two ways, which are therefore two columns.
        distinct = set[str]()
        malformed = list[str]()

        def keep_first_malformed(text: str, reason: str) -> None:
            if not malformed:
                malformed.append(text)

        for objects in _objects(path, encoding, layout, keep_first_malformed):
            for structure in map(json.loads, _select("json_structure(json)", objects).unique().tolist()):
                # An empty object has no structure.
                types = structure if isinstance(structure, dict) else {}
                keys |= types
                loose = Counter(map(loose_key, {name_key(key): key for key in types}.values()))
                distinct.update(key for key, count in loose.items() if count > 1)
                numeric.update(key for key, json_type in types.items() if json_type in NUMBER_TYPES)
                nested.update(key for key, json_type in types.items() if not isinstance(json_type, str))
            if len(keys) > MAX_KEYS:
                raise InputError(f"{path} has over {MAX_KEYS:,} different keys, which is the limit.")
        if malformed and not keys:
            raise InputError(f"{path} holds no JSON object for each row, but: {malformed[0][:60]!r}")
        spellings: dict[tuple[str, str], list[str]] = {}
        for key in keys:
            exact = name_key(key) if loose_key(key) in distinct else ""
            spellings.setdefault((loose_key(key), exact), []).append(key)
        schema = pa.schema([(spelled[0].strip(), pa.string()) for spelled in spellings.values()])
        return cls(encoding, layout, list(spellings.values()), numeric, nested, path=path, stored=schema)

    def _batches(self, on_malformed: OnMalformed, part: RowGroupRange | None) -> Iterator[pa.RecordBatch]:
        keys = [key for spelled in self.spellings for key in spelled]
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in keys]
        for objects in _objects(self.path, self.encoding, self.layout, on_malformed):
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


def _objects(path: Path, encoding: str, layout: JsonLayout, on_malformed: OnMalformed) -> Iterator[pa.Array]:
    """Yields the texts of the file's objects, in batches."""
    batches = (
        map(nonblank_lines, line_blocks(path, encoding))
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
