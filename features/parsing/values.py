"""Turns raw columns into texts and canonical ids. Every value passes through text, so its type cannot matter."""

import json
from binascii import hexlify
from collections.abc import Callable, Sequence
from datetime import time, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.dictionaries import codes_of
from clickcross.features import ragged
from clickcross.features.parsing.zones import SECOND, to_local

BOOLEANS = ["True", "TRUE", "False", "FALSE"]
VISIBLE = bytes(range(ord("!"), ord("~") + 1))
NO_TEXTS = pa.array([], pa.string())
TRUTHS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n"], False),
}
# The full-width forms of ASCII, which East Asian keyboards type.
NARROW = {0xFEE0 + code: code for code in VISIBLE} | {0x3000: ord(" ")}
# Unicode's white space. In Arrow's patterns, \s is ASCII only.
SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
# The text of a number of these types reads back as the same float64, so the text need not be made.
EXACT_NUMBERS = (pa.int64(), pa.float64())
NOT_ASCII = r"[^\x00-\x7f]"
EMPTY = pa.scalar("")
NO_TEXT = pa.scalar(None, pa.string())


class Values(NamedTuple):
    """A feature's values in some rows, dictionary-encoded so that each is parsed once.

    Item i is `distinct[codes[i]]`. An entry of `distinct` may repeat, as when two spellings mean one id.
    """

    distinct: pa.Array
    codes: np.ndarray
    # Set if rows hold several items. An empty row holds one item, which is missing.
    offsets: np.ndarray | None = None
    weights: np.ndarray | None = None
    # Each occurrence of a text that the feature cannot read, such as one that should have been a number.
    unreadable: pa.Array = NO_TEXTS
    # The number of items dropped from lists longer than `max_length`.
    truncated: int = 0

    @classmethod
    def of(cls, column: pa.Array, null: Sequence[str] = ()) -> "Values":
        """Returns the column's texts, with those in `null` as missing. The last entry of `distinct` is null."""
        # A slice of a column comes with the whole column's dictionary.
        is_coded = pa.types.is_dictionary(column.type) and len(column.dictionary) <= 2 * len(column)
        coded = column if is_coded else as_text(column).dictionary_encode()
        texts = pa.concat_arrays([nulled(as_text(coded.dictionary), null), pa.nulls(1, pa.string())])
        return cls(texts, codes_of(coded))

    @classmethod
    def per_row(cls, column: pa.Array, null: Sequence[str] = ()) -> "Values":
        """Returns the same as `of`, but with an entry of `distinct` for each row, repeats included."""
        return cls(nulled(as_text(column), null), np.arange(len(column)))

    @classmethod
    def of_numbers(cls, numbers: np.ndarray, unreadable: pa.Array = NO_TEXTS) -> "Values":
        """Returns values with one number for each row. NaN is missing."""
        # Wrapping the buffer is several times faster than `pa.array`, which matters for a single row.
        buffer = pa.py_buffer(np.ascontiguousarray(numbers, np.float64))
        distinct = pa.Array.from_buffers(pa.float64(), len(numbers), [None, buffer])
        return cls(distinct, np.arange(len(numbers)), unreadable=unreadable)

    @property
    def rows(self) -> int:
        return len(self.codes) if self.offsets is None else len(self.offsets) - 1

    def as_lists(self) -> "Values":
        """Returns single values as lists of one item each, and lists as they are."""
        if self.offsets is not None:
            return self
        return self._replace(offsets=np.arange(len(self.codes) + 1), weights=np.full(len(self.codes), np.nan))


def as_json(value: object) -> str:
    """Returns a value's JSON. NumPy's values become lists or numbers, and other objects their `str`."""
    return json.dumps(
        value, ensure_ascii=False, default=lambda other: getattr(other, "tolist", other.__str__)()
    )


def as_text(column: pa.Array) -> pa.Array:
    """Returns the column as `events` stores it: scalars as text, NaN as null, and lists and maps of text."""
    if (data_type := column.type) == NO_TEXTS.type:
        return column
    if pa.types.is_dictionary(data_type):
        return as_text(column.dictionary_decode())
    if data_type == pa.uuid():
        return _uuids_as_text(column)
    if pa.types.is_decimal(data_type):
        return _decimals_as_text(column)
    if pa.types.is_timestamp(data_type) and data_type.tz and data_type.tz[0] not in "+-":
        return _zoned_times_as_text(column)
    if isinstance(data_type, pa.BaseExtensionType):
        return as_text(column.storage)
    if pa.types.is_floating(data_type):
        return _floats_as_text(column)
    if (
        pa.types.is_binary(data_type)
        or pa.types.is_large_binary(data_type)
        or pa.types.is_fixed_size_binary(data_type)
    ):
        return pa.array(
            [None if raw is None else _bytes_as_text(raw) for raw in column.tolist()], pa.string()
        )
    if is_list(data_type):
        offsets = pa.array(ragged.offsets_in(column), pa.int32())
        return pa.ListArray.from_arrays(offsets, as_text(column.flatten()), mask=column.is_null())
    if pa.types.is_map(data_type):
        entries = entries_of(column)
        offsets = pa.array(ragged.offsets_in(entries), pa.int32())
        keys, items = map(as_text, entries.flatten().flatten())
        return pa.MapArray.from_arrays(offsets, keys.fill_null(""), items, mask=column.is_null())
    if pa.types.is_struct(data_type) and data_type.num_fields:
        return pa.StructArray.from_arrays(
            list(map(as_text, column.flatten())), data_type.names, mask=column.is_null()
        )
    return column.cast(text_type(data_type))


def entries_of(maps: pa.Array) -> pa.Array:
    """Returns a map array as lists of key and value."""
    return maps.cast(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))


def is_list(data_type: pa.DataType) -> bool:
    """Returns whether the type is any of Arrow's list types."""
    return pa.types.is_nested(data_type) and not (pa.types.is_map(data_type) or pa.types.is_struct(data_type))


def text_type(data_type: pa.DataType) -> pa.DataType:
    """Returns the type that `as_text` gives a column of this type."""
    if pa.types.is_map(data_type):
        return pa.map_(pa.string(), text_type(data_type.item_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(part.name, text_type(part.type)) for part in data_type])
    return pa.list_(text_type(data_type.value_type)) if is_list(data_type) else pa.string()


def is_number(data_type: pa.DataType) -> bool:
    """Returns whether the type holds integers, floats or decimals, in a dictionary or not."""
    if pa.types.is_dictionary(data_type):
        return is_number(data_type.value_type)
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)


def _floats_as_text(column: pa.Array) -> pa.Array:
    # Arrow would spell the id 10000000000 as 1e+10.
    numbers = column.to_numpy(zero_copy_only=False).astype(np.float64)
    whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=~whole).cast(pa.string())
    fractions = pc.if_else(whole | np.isnan(numbers), pa.scalar(None, column.type), column)
    return pc.coalesce(integers, fractions.cast(pa.string()))


def _decimals_as_text(column: pa.Array) -> pa.Array:
    # Arrow would spell 0 as 0E-10.
    texts = column.cast(pa.string())
    if b"E" not in bytes_of(texts):
        return texts
    coded = texts.dictionary_encode()
    plain = [f"{Decimal(text):f}" for text in coded.dictionary.tolist()]
    return pa.array(plain, pa.string()).take(coded.indices)


def _zoned_times_as_text(column: pa.Array) -> pa.Array:
    """Spells the times as Arrow's cast does, which fails on a system with no time zone database."""
    naive = column.view(pa.timestamp(column.type.unit))
    if column.type.tz == "UTC":
        return pc.binary_join_element_wise(naive.cast(pa.string()), "Z", "")
    times = naive.to_numpy(zero_copy_only=False)
    micros = times.astype("M8[us]").view(np.int64)
    seconds = (to_local(micros, column.type.tz) - micros) // SECOND
    local = pa.array(times + seconds.astype("m8[s]"), naive.type, from_pandas=True)
    offsets, codes = np.unique(seconds, return_inverse=True)
    suffixes = [f"{time(tzinfo=timezone(timedelta(0, offset))):%z}"[:5] for offset in offsets.tolist()]
    return pc.binary_join_element_wise(
        local.cast(pa.string()), pa.array(suffixes, pa.string()).take(codes), ""
    )


def _uuids_as_text(column: pa.Array) -> pa.Array:
    raw = column.storage.fill_null(bytes(16))
    digits = np.frombuffer(hexlify(raw.buffers()[1] or b""), np.uint8, 32 * len(raw), 32 * raw.offset)
    spelled = np.insert(digits.reshape(-1, 32), [8, 12, 16, 20], ord("-"), axis=1)
    texts = pa.Array.from_buffers(pa.binary(36), len(raw), [None, pa.py_buffer(spelled.ravel())])
    return pc.if_else(column.is_valid(), texts.cast(pa.string()), NO_TEXT)


def _bytes_as_text(raw: bytes) -> str:
    """Some writers store plain strings as binary; other bytes are escaped, and stay distinct."""
    return raw.decode(errors="backslashreplace")


def bytes_of(texts: pa.Array) -> bytes:
    """Returns the texts' data buffer. A search of it can show that a slower rewrite is not needed."""
    return texts.buffers()[2].to_pybytes() if len(texts) else b""


def texts_of(series: Any) -> pa.Array:
    """Returns a Polars series as an Arrow string array."""
    return series.to_arrow().cast(pa.string())


def nulled(texts: pa.Array, markers: Sequence[str]) -> pa.Array:
    """Returns the texts, with null for those that equal one of the markers."""
    return pc.if_else(pc.is_in(texts, pa.array(markers)), NO_TEXT, texts) if markers else texts


def flags_of(booleans: pa.Array) -> np.ndarray:
    """Returns Arrow booleans as NumPy's, with False for null."""
    return (booleans.fill_null(False) if booleans.null_count else booleans).to_numpy(zero_copy_only=False)


def rewrite_matching(texts: pa.Array, pattern: str, rewrite: Callable[[str], str]) -> pa.Array:
    """Returns the texts, with each in which the pattern occurs rewritten in Python."""
    chosen = pc.match_substring_regex(texts, pattern)
    rewritten = pa.array(list(map(rewrite, texts.filter(chosen).tolist())), texts.type)
    return pc.replace_with_mask(texts, chosen, rewritten)


def narrowed(texts: pa.Array) -> pa.Array:
    """Returns the texts with ASCII in place of its full-width forms."""
    raw = bytes_of(texts.cast(pa.string()))
    if b"\xef\xbc" not in raw and b"\xef\xbd" not in raw:
        return texts
    return rewrite_matching(texts, NOT_ASCII, lambda text: text.translate(NARROW))


def folded(texts: pa.Array) -> pa.Array:
    """Returns the texts in one spelling for any letter case or width."""
    if not bytes_of(texts).isascii():
        # Through capitals, so that a sharp s meets its SS. Arrow maps letters one to one, and knows no final sigma.
        texts = rewrite_matching(
            pc.utf8_normalize(texts, "NFKC"), NOT_ASCII, lambda text: text.upper().lower()
        )
    return pc.ascii_lower(texts)


def as_booleans(ids: pa.Array) -> pa.Array:
    """Returns the texts with true and false in place of their other spellings, such as t, yes and 1."""
    truths = pa.array(TRUTHS.values()).cast(pa.string())
    return pc.coalesce(truths.take(pc.index_in(pc.ascii_lower(ids), pa.array(TRUTHS))), ids)


def canonical_ids(texts: pa.Array) -> pa.Array:
    """Returns one spelling for each id: 7, " 7", 7.0 and 7,0 agree, 007 stays, and an empty text is null."""
    ids = _respell_ids(texts)
    is_empty = pc.equal(ids, EMPTY)
    return pc.if_else(is_empty, NO_TEXT, ids) if is_empty.true_count else ids


def _respell_ids(texts: pa.Array) -> pa.Array:
    raw = bytes_of(texts)
    ids = pc.utf8_trim_whitespace(texts) if (unusual := raw.translate(None, VISIBLE)) else texts
    if b"\xef\xbc" in unusual:
        plain = narrowed(ids)
        raw = bytes_of(ids := pc.if_else(pc.match_substring_regex(plain, r"^-?[\d.,]+$"), plain, ids))
    if b"." in raw or b"," in raw:
        ids = pc.replace_substring_regex(ids, r"^(-?\d+)(?:\.0+|,00?)$", r"\1")
    if b"." in raw and b"E" in raw:
        # As Java writes a whole double from ten million up.
        doubles = pc.if_else(pc.match_substring_regex(ids, r"^-?\d\.\d+E(\d|1[0-5])$"), ids, None)
        ids = pc.coalesce(as_text(doubles.cast(pa.float64())), ids)
    if b"," in raw:
        grouped = pc.match_substring_regex(ids, r"^-?[1-9]\d{0,2}(,\d{3})+$")
        ids = pc.if_else(grouped, pc.replace_substring(ids, ",", ""), ids)
    if b"T" in raw or b"F" in raw:
        ids = pc.if_else(pc.is_in(ids, pa.array(BOOLEANS)), pc.ascii_lower(ids), ids)
    return ids
