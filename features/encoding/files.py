"""The two files of a stored encoding. docs/formats.md defines them."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from clickcross.common.errors import reading_stored, require_format
from clickcross.common.parquet import read_parquet, write_parquet
from clickcross.common.paths import atomically, write_text

FORMAT = 4
# The underscore hides it from readers of the `vocabulary` table, where it lies beside the Parquet file.
SPEC_FILE = "_encoding.json"
VOCABULARY_FILE = "vocabulary.parquet"


def write_description(path: Path, encoding_id: str, spec: dict[str, Any]) -> None:
    """Writes an encoding's id and spec, with the format version."""
    description = {"format": FORMAT, "id": encoding_id, "spec": spec}
    write_text(path, json.dumps(description, indent=2, ensure_ascii=False))


def read_description(folder: Path) -> dict[str, Any]:
    """Returns the `format`, `id` and `spec` of the encoding in this folder.

    Raises:
        DamagedFile: The file is missing or unreadable.
        InputError: A newer release wrote it.
    """
    with reading_stored(folder / SPEC_FILE):
        description: dict[str, Any] = json.loads((folder / SPEC_FILE).read_bytes())
        require_format(f"The encoding in {folder}", description["format"], FORMAT)
    return description


def write_vocabulary(folder: Path, vocabulary: pa.Table) -> None:
    """Writes the table of all features' vocabularies, atomically."""
    with atomically(folder / VOCABULARY_FILE) as draft:
        write_parquet(draft, vocabulary, use_dictionary=["feature"])


def read_vocabulary(folder: Path) -> pa.Table:
    """Returns the table that `write_vocabulary` wrote."""
    return read_parquet(folder / VOCABULARY_FILE)
