"""An encoding: a spec with its vocabularies. It never changes, and its id is a hash of its content."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clickcross.features.errors import InputError, require_format
from clickcross.features.hashing import absorb, hash_text, hash_texts
from clickcross.features.kinds import Encoder
from clickcross.features.spec import Spec
from clickcross.features.values import Distinct

FORMAT = 1
# The underscore hides it from Delta's vacuum, beside the Parquet file in the `vocabulary` table.
SPEC_FILE = "_encoding.json"
VOCABULARY_FILE = "vocabulary.parquet"
VOCABULARY_SCHEMA = pa.schema([("feature", pa.string()), ("position", pa.int32()), ("value", pa.string())])


class Encoding:
    def __init__(self, spec: Spec, vocabularies: Mapping[str, pa.Array]) -> None:
        self.spec = spec
        self.vocabularies = {name: vocabularies[name] for name in spec.features}
        # Kept as stored, so that an option added by a later release changes no stored id.
        self._stored_spec = spec.model_dump(mode="json")

    @cached_property
    def id(self) -> str:
        digest = hashlib.sha256(json.dumps(self._stored_spec).encode())
        for vocabulary in self.vocabularies.values():
            digest.update(len(vocabulary).to_bytes(8, "little"))
            digest.update(hash_texts(vocabulary).astype("<u8").tobytes())
        return digest.hexdigest()[:16]

    @property
    def sizes(self) -> dict[str, int]:
        """How many ids each field has, in the order of `spec.fields`."""
        features = {name: kind.size(self.vocabularies[name]) for name, kind in self.spec.features.items()}
        return features | {name: cross.buckets for name, cross in self.spec.crosses.items()}

    @cached_property
    def encoders(self) -> dict[str, Encoder]:
        return {name: kind.encoder(self.vocabularies[name]) for name, kind in self.spec.features.items()}

    def encode(self, columns: Mapping[str, pa.Array]) -> dict[str, np.ndarray]:
        """Each field's int32 ids, from raw columns keyed as in `spec.columns`."""
        ids = {}
        for name, encoder in self.encoders.items():
            texts, codes = Distinct.of(columns[self.spec.column_of(name)])
            ids[name] = encoder.ids_of(texts).take(codes)
        for name, cross in self.spec.crosses.items():
            states = np.full(len(ids[cross.of[0]]), hash_text(name))
            for member in cross.of:
                absorb(states, self.encoders[member].tokens.take(ids[member]))
            ids[name] = (states % np.uint64(cross.buckets)).astype(np.int32)
        return ids

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        parts = [
            pa.table([pa.repeat(name, len(values)), np.arange(len(values)), values], schema=VOCABULARY_SCHEMA)
            for name, values in self.vocabularies.items()
        ]
        pq.write_table(pa.concat_tables(parts), folder / VOCABULARY_FILE, use_dictionary=["feature"])
        described = {"format": FORMAT, "id": self.id, "spec": self._stored_spec}
        (folder / SPEC_FILE).write_text(json.dumps(described, indent=2, ensure_ascii=False), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Encoding":
        described = json.loads((folder / SPEC_FILE).read_bytes())
        require_format(f"The encoding in {folder}", described["format"], FORMAT)
        spec = Spec.model_validate(described["spec"])
        table = pq.ParquetFile(folder / VOCABULARY_FILE).read()
        lengths = {row["values"]: row["counts"] for row in pc.value_counts(table["feature"]).tolist()}
        vocabularies, start = {}, 0
        for name in spec.features:
            vocabularies[name] = table["value"].slice(start, lengths.get(name, 0)).combine_chunks()
            start += len(vocabularies[name])
        encoding = cls(spec, vocabularies)
        encoding._stored_spec = described["spec"]
        if encoding.id != described["id"]:
            raise InputError(f"The encoding in {folder} is damaged: its files do not match its id.")
        return encoding
