"""Files of pretrained vectors: a table with ids and their floats, or the text of word2vec and GloVe."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import match_column
from clickcross.common.errors import InputError
from clickcross.etl.readers import open_log
from clickcross.etl.readers.base import explain_read_errors
from clickcross.etl.readers.text import line_blocks, nonblank_lines, read_head
from clickcross.features.parsing.numbers import parse_numbers
from clickcross.features.parsing.values import as_text, is_list
from clickcross.features.parsing.vectors import MAX_DIM, MIN_DIM, matrix_in, read_numbers, read_vectors
from clickcross.features.source import Source

# `embeddings` writes the first.
ID_COLUMNS = ("value", "id", "key", "word", "token")
# What pandas calls an index that it saves without a name.
INDEX_COLUMN = re.compile(r"unnamed_0|Unnamed: 0|__index_level_0__")
SAMPLED_ROWS = 100
OTHER_FORMATS = (".npy", ".npz", ".pkl", ".pt", ".safetensors", ".h5")
FORMATS = (
    "it must be Parquet, CSV or JSON Lines with an id and one vector a row, or text of word2vec or GloVe."
)

NUMBER = rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
WORD2VEC_HEADER = re.compile(rb"(\d+) (\d+)")
GLOVE_LINE = re.compile(rb"\S+((?:[ \t]+" + NUMBER + rb"){2,})")
# No header has a fraction for a name.
FRACTION_CELL = re.compile(rb"""[,;|\t]["'\[{ ]*-?\d*\.\d""")


class EmbeddingBatch(NamedTuple):
    """Some rows of a file."""

    # As the file spells them.
    ids: pa.Array
    # float32 [rows, dim]. A row without a vector is all NaN.
    vectors: np.ndarray


def read_embeddings(path: Path, id_names: Sequence[str], where: str) -> Iterator[EmbeddingBatch]:
    """Yields the rows of a local file, in at least one batch. All its vectors have the length of the first.

    Args:
        id_names: What the column of the ids may be called, beside `ID_COLUMNS`.
        where: The file's name in messages.

    Raises:
        InputError: The file is unreadable or has no vectors, or a row is not a vector of that length.
    """
    dim = 0
    try:
        for ids, lists in _columns(path, id_names):
            dim = dim or _dim_of(lists)
            if dim:
                yield EmbeddingBatch(as_text(ids), _matrix(ids, lists, dim))
    except InputError as error:
        problem = str(error).replace(str(path), "it")
        raise InputError(f"The pretrained vectors in {where} cannot be used: {problem}") from None
    if not dim:
        raise InputError(f"{where} holds no vectors.")


def _dim_of(lists: pa.Array) -> int:
    """Returns the length of the first vector, or 0 if there is none."""
    lengths = np.diff(read_numbers(lists).offsets)
    dim = int(lengths[(lengths > 0).argmax()])
    if dim and not MIN_DIM <= dim <= MAX_DIM:
        raise InputError(f"a vector must have {MIN_DIM} to {MAX_DIM:,} numbers, and the first has {dim:,}.")
    return dim


def _matrix(ids: pa.Array, lists: pa.Array, dim: int) -> np.ndarray:
    values = read_vectors(lists, dim)
    matrix = matrix_in(values)
    if len(values.unreadable):
        missing = np.flatnonzero(np.isnan(matrix[:, 0])).tolist()
        row = next(row for row in missing if len(read_vectors(lists[row : row + 1], dim).unreadable))
        raise InputError(
            f"each id needs {dim:,} finite numbers, but {str(ids[row])[:60]!r} has {values.unreadable[0]}."
        )
    return matrix


def _columns(path: Path, id_names: Sequence[str]) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yields ids, and their vectors as `read_vectors` takes them. No batch is empty."""
    if path.suffix.lower() in OTHER_FORMATS:
        raise InputError(FORMATS)
    with explain_read_errors(path):
        first_line = read_head(path, "utf-8").lstrip().partition(b"\n")[0].strip()
    if header := WORD2VEC_HEADER.fullmatch(first_line):
        return _spaced_columns(path, int(header[2]), int(header[1]))
    line = GLOVE_LINE.fullmatch(first_line)
    if line and b"." in line[1] and not FRACTION_CELL.search(first_line.split()[0]):
        return _spaced_columns(path, len(line[1].split()))
    return _table_columns(path, id_names, has_header=not FRACTION_CELL.search(first_line))


def _spaced_columns(path: Path, dim: int, stated: int | None = None) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Reads lines of a word and its numbers. `stated` is their count in word2vec's first line, which GloVe lacks."""
    rows = 0
    with explain_read_errors(path):
        for number, block in enumerate(line_blocks(path, "utf-8")):
            try:
                lines = nonblank_lines(block)[int(number == 0 and stated is not None) :]
            except pa.ArrowInvalid:
                raise InputError("it is not text in UTF-8. Save word2vec with binary=False.") from None
            # From the right, since a word may hold spaces.
            parts = pc.ascii_split_whitespace(lines, max_splits=dim, reverse=True)
            words = pc.list_element(parts, 0)
            is_long = pc.match_substring_regex(words, r"\s-?\d*\.\d+([eE][-+]?\d+)?$")
            if is_long.true_count:
                parts = pc.ascii_split_whitespace(lines.filter(is_long))
                words = pc.list_element(parts, 0)
                _matrix(words, pc.list_slice(parts, 1), dim)
            if len(words):
                yield words, pc.list_slice(parts, 1)
            rows += len(words)
    if stated not in (None, rows):
        raise InputError(f"its first line promises {stated:,} vectors, and {rows:,} follow.")


def _table_columns(
    path: Path, id_names: Sequence[str], has_header: bool
) -> Iterator[tuple[pa.Array, pa.Array]]:
    def refuse(text: str, reason: str) -> None:
        raise InputError(f"{reason}: {text[:60]!r}")

    id_column = None
    columns: list[str] = []
    for batch in open_log(path, Source(path=str(path), label="", header=has_header), []).batches(refuse):
        if not len(batch):
            continue
        if id_column is None:
            id_column = _id_column(batch.schema, id_names)
            columns = _vector_columns(batch.drop_columns([id_column]))
        yield (
            batch[id_column],
            batch[columns[0]] if len(columns) == 1 else _side_by_side(batch.select(columns)),
        )


def _id_column(schema: pa.Schema, id_names: Sequence[str]) -> str:
    """Returns the column of such a name, or else the first that can hold ids."""
    plain = [field for field in schema if not pa.types.is_nested(field.type)]
    named = (match_column(name, [field.name for field in plain]) for name in (*id_names, *ID_COLUMNS))
    unnamed = (field.name for field in plain if not pa.types.is_floating(field.type))
    if (found := next(filter(None, named), None) or next(unnamed, None)) is None:
        raise InputError(f"it has no column of ids. Name one {id_names[0]!r}.")
    return found


def _vector_columns(batch: pa.RecordBatch) -> list[str]:
    """Returns the only column of lists of numbers, or else all the columns, each of which is a dimension."""
    sample = batch[:SAMPLED_ROWS]
    names = [name for name in batch.schema.names if not INDEX_COLUMN.fullmatch(name)]
    numbers = {name: read_numbers(sample[name]) for name in names}
    readable = [name for name in names if 2 * len(numbers[name].unreadable) <= len(numbers[name].values)]
    lists = [name for name in readable if is_list(batch[name].type) or _holds_lists(sample[name])]
    if len(lists) > 1:
        raise InputError(f"both {lists[0]!r} and {lists[1]!r} hold lists of numbers, but {FORMATS}")
    if lists:
        return lists
    if not names:
        raise InputError("it needs a column of ids, and a column of lists or several columns of floats.")
    whole = [name for name in names if not (numbers[name].values % 1 > 0).any()]
    # A count or a second id would otherwise become a dimension. One that is always 0 or 1 may be a real one.
    counts = [name for name in whole if len(whole) < len(names) and (numbers[name].values > 1).any()]
    for name in names:
        if name not in readable or name in counts:
            raise InputError(f"beside the ids it must have only floats, unlike the column {name!r}.")
    return names


def _holds_lists(column: pa.Array) -> bool:
    """A decimal comma makes no list."""
    lengths = np.diff(read_numbers(column).offsets)
    return (
        lengths.max() > 1
        and not pc.all(pc.match_substring_regex(column, r"^-?\d*,?\d*([eE][-+]?\d+)?$")).as_py()
    )


def _side_by_side(batch: pa.RecordBatch) -> pa.Array:
    """Returns a list for each row of these columns. What is no number becomes infinite, which is then refused."""
    matrix = np.empty((len(batch), batch.num_columns))
    for index, column in enumerate(batch.columns):
        if column.type in (pa.float32(), pa.float64()):
            matrix[:, index] = column.to_numpy(zero_copy_only=False)
        else:
            texts = as_text(column)
            has_comma = pc.match_substring(texts, ",").true_count
            numbers, is_unreadable = parse_numbers(texts, "," if has_comma else ".")
            matrix[:, index] = np.where(is_unreadable, np.inf, numbers)
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), batch.num_columns)
