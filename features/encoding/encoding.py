"""An encoding: a spec with its fitted vocabularies, which turns raw rows into ids."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import DamagedFile, reading_stored
from clickcross.common.hashing import hash_texts
from clickcross.features.encoding.cross_hash import Tokens, crossed
from clickcross.features.encoding.encoded import Encoded
from clickcross.features.encoding.files import (
    SPEC_FILE,
    VOCABULARY_FILE,
    read_description,
    read_vocabulary,
    write_description,
    write_vocabulary,
)
from clickcross.features.encoding.row_encoder import RowEncoder
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Encoder

VOCABULARY_SCHEMA = pa.schema([("feature", pa.string()), ("position", pa.int32()), ("value", pa.string())])
FOLDS_END = "clickcross.folds_end"
# How a forgotten value begins in a vocabulary. No value begins with a space.
FORGOTTEN = " (forgotten "


class Encoding:
    """A spec with a vocabulary for each feature.

    Attributes:
        folds_end: The row order from which histories by folds count no row: that of the first validation row.
    """

    def __init__(
        self, spec: Spec, vocabularies: Mapping[str, pa.Array], folds_end: int | None = None
    ) -> None:
        self.spec = spec
        self.folds_end = folds_end
        self.vocabularies = {name: vocabularies[name] for name in spec.features}
        # Kept as stored, so that an option added by a later release changes no stored id.
        self._stored_spec = spec.model_dump(mode="json")

    @cached_property
    def id(self) -> str:
        """A hash of the spec and the vocabularies. It stays the same when `without` erases values."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self._stored_spec).encode())
        for vocabulary in self.vocabularies.values():
            digest.update(len(vocabulary).to_bytes(8, "little"))
            digest.update(hash_texts(vocabulary).astype("<u8").tobytes())
        if self.folds_end is not None:
            digest.update(self.folds_end.to_bytes(8, "little"))
        return digest.hexdigest()[:16]

    @property
    def sizes(self) -> dict[str, int]:
        """The number of ids of each field, in the order of `spec.fields`."""
        features = {
            name: feature.size(self.vocabularies[name]) for name, feature in self.spec.features.items()
        }
        return features | {name: cross.buckets for name, cross in self.spec.crosses.items()}

    @cached_property
    def encoders(self) -> dict[str, Encoder]:
        """Each feature's encoder."""
        return self._row_encoder.encoders

    @cached_property
    def _row_encoder(self) -> RowEncoder:
        return RowEncoder(self.spec, self.vocabularies)

    def tokens(self, field: str) -> np.ndarray:
        """Returns for each of the field's ids a number that stays the same when a new vocabulary moves the id."""
        ids = np.arange(self.sizes[field], dtype=np.int32)
        is_renumbered = field in self.encoders and self.spec.features[field].refreshed_daily
        return self.encoders[field].tokens_of(ids) if is_renumbered else ids.astype(np.uint64)

    def __reduce__(self) -> tuple[object, ...]:
        return Encoding, (self.spec, self.vocabularies, self.folds_end)

    def encode(
        self,
        raw: RawRows,
        bucketed: Collection[str] = (),
        keyed: Collection[str] = (),
        context: RawRows | None = None,
    ) -> Encoded:
        """Returns the features and crosses of these rows. Training and scoring both call this.

        Args:
            raw: The rows, with every column that the spec reads.
            bucketed: The features of the shape `number` whose bucket ids are wanted too, in `Encoded.bucket_ids`.
            keyed: The features whose `Encoded.key_hashes` are wanted.
            context: One row with the columns that are the same in all of `raw`. What it decides alone is encoded once.

        Raises:
            InputError: A column holds lists where single values are needed, or an ambiguous number.
        """
        return self._row_encoder.encode(raw, bucketed, keyed, context)

    def in_slices(self, raw: RawRows) -> Iterator[RawRows]:
        """Yields consecutive slices of the rows, each small enough to encode in bounded memory."""
        count = raw.rows
        for rows in self.spec.slices(count):
            yield raw.sliced(rows) if rows.start or rows.stop < count else raw

    def names(self, feature: str, ids: pa.Array) -> pa.Array:
        """Returns what each of a feature's ids stands for, as text."""
        return self.spec.features[feature].names(self.vocabularies[feature], ids)

    def readable(self, feature: str, values: pa.Array) -> pa.Array:
        """Returns a feature's values as the `cross_stats` table stores them."""
        return self.spec.features[feature].readable(
            values, self.vocabularies[feature], self.encoders[feature]
        )

    def cell_hashes(self, cross: str, values: Sequence[pa.Array]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the hash of each cell, from its members' readable values, and whether it has one.

        A cell with a member in the tail stands for several hashes, so it has none.
        """
        tokens = []
        known = np.ones(len(values[0]), bool)
        for member, texts in zip(self.spec.crosses[cross].of, values, strict=True):
            feature = self.spec.features[member]
            encoder = self.encoders[member]
            ids = feature.ids_of_readable(texts.cast(pa.string()), self.vocabularies[member], encoder)
            known &= ids.is_valid().to_numpy(zero_copy_only=False)
            tokens.append(Tokens(encoder.tokens_of(ids.fill_null(0).to_numpy())))
        return crossed(cross, tokens).hashes, known

    def without(self, ids: Mapping[str, np.ndarray]) -> "Encoding":
        """Returns a copy with the same id, in which the values behind these ids of each feature are erased."""
        vocabularies = dict(self.vocabularies)
        for name, erased in ids.items():
            marks = pa.array([f"{FORGOTTEN}{index})" for index in erased], pa.string())
            is_erased = np.isin(np.arange(len(vocabularies[name])), erased)
            vocabularies[name] = pc.replace_with_mask(vocabularies[name], is_erased, marks)
        encoding = Encoding(self.spec, vocabularies, self.folds_end)
        encoding._stored_spec = self._stored_spec
        encoding.id = self.id
        return encoding

    def save(self, folder: Path) -> None:
        """Writes the encoding's two files into a folder."""
        self.save_vocabulary(folder)
        self.save_spec(folder)

    def save_vocabulary(self, folder: Path) -> None:
        """Writes the file of the vocabularies."""
        parts = [
            pa.table([pa.repeat(name, len(values)), np.arange(len(values)), values], schema=VOCABULARY_SCHEMA)
            for name, values in self.vocabularies.items()
        ]
        # After an erasure, the footer maps the new digest to the unchanged id.
        footer = {} if self._digest == self.id else {self._digest: self.id}
        if self.folds_end is not None:
            footer[FOLDS_END] = str(self.folds_end)
        write_vocabulary(folder, pa.concat_tables(parts).replace_schema_metadata(footer or None))

    def save_spec(self, folder: Path) -> None:
        """Writes the file of the id and the spec."""
        write_description(folder / SPEC_FILE, self.id, self._stored_spec)

    @staticmethod
    def stored_spec(folder: Path) -> Spec:
        """Returns the spec of the encoding in a folder, without reading its vocabularies."""
        return Spec.of_dump(read_description(folder)["spec"])

    @staticmethod
    def load_cached(folder: Path) -> "Encoding":
        """Returns `load(folder)`, and keeps the last result, since Spark reuses its Python workers."""
        with reading_stored(path := folder / VOCABULARY_FILE):
            stat = path.stat()
        return Encoding._load_version(folder, (stat.st_size, stat.st_mtime))

    @staticmethod
    @lru_cache(maxsize=1)
    def _load_version(folder: Path, version: object) -> "Encoding":
        """`version` makes the cache miss once `forget` has replaced the vocabulary."""
        return Encoding.load(folder)

    @classmethod
    def load(cls, folder: Path) -> "Encoding":
        """Returns the encoding in a folder. Raises `DamagedFile` if its files do not match its id."""
        description = read_description(folder)
        encoding = cls.of_stored(description["spec"], read_vocabulary(folder))
        if encoding.id != description["id"]:
            raise DamagedFile(folder / VOCABULARY_FILE)
        return encoding

    @classmethod
    def of_stored(cls, stored_spec: dict[str, Any], vocabulary: pa.Table) -> "Encoding":
        """Returns the encoding with this dumped spec and this table of `VOCABULARY_SCHEMA`."""
        spec = Spec.of_dump(stored_spec)
        lengths = {row["values"]: row["counts"] for row in pc.value_counts(vocabulary["feature"]).tolist()}
        vocabularies = {}
        start = 0
        for name in spec.features:
            vocabularies[name] = vocabulary["value"].slice(start, lengths.get(name, 0)).combine_chunks()
            start += len(vocabularies[name])
        footer = vocabulary.schema.metadata or {}
        folds_end = footer.get(FOLDS_END.encode())
        encoding = cls(spec, vocabularies, int(folds_end) if folds_end else None)
        encoding._stored_spec = stored_spec
        if original := footer.get(encoding._digest.encode()):
            encoding.id = original.decode()
        return encoding
