"""The features and crosses that a config asks for, and how they refer to each other."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from clickcross.common.columns import find_column, first_repeat
from clickcross.common.errors import suggestion
from clickcross.common.settings import Settings, StoredSettings
from clickcross.features import kinds
from clickcross.features.encoding.inheritance import with_inherited_options
from clickcross.features.kinds import KINDS, Feature, History, Id, LogSequence
from clickcross.features.kinds.log_sequence import single_id_error, time_column

MAX_CROSS_WIDTH = 4096


def _parse_feature(entry: Any) -> Feature:
    if isinstance(entry, Feature):
        return entry
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise ValueError(f"a feature needs a type, as in {{type: id}}. Types: {', '.join(KINDS)}.")
    if entry["type"] not in KINDS:
        raise ValueError(f"unknown type {entry['type']!r}. {suggestion(entry['type'], KINDS)}")
    kind = KINDS[entry["type"]]
    is_from_logs = kind is kinds.Sequence and not {"of", "by"}.isdisjoint(entry)
    return (LogSequence if is_from_logs else kind).model_validate(entry)


class Cross(StoredSettings):
    """The combination of two or more features, hashed into `buckets` ids."""

    of: list[str] = Field(min_length=2)
    buckets: int = Field(100_000, ge=2, le=1 << 30)

    always_stored = "buckets"


class Definitions(Settings):
    """The `features` and `crosses` sections of a config."""

    features: dict[str, Annotated[SerializeAsAny[Feature], BeforeValidator(_parse_feature)]] = Field(
        min_length=1
    )
    crosses: dict[str, Cross] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent_names(self) -> Self:
        if repeated := first_repeat(self.fields):
            raise ValueError(f"{repeated!r} names more than one feature or cross (letter case aside).")
        for name in self.fields:
            for member in self.members_of(name):
                if member not in self.features:
                    hint = suggestion(member, self.features)
                    raise ValueError(f"{name!r} uses {member!r}, which is not a feature. {hint}")
                if name in self.features and (why := self.features[name].member_error(self.features[member])):
                    raise ValueError(f"{name!r} uses {member!r}, which {why}.")
            self._require_combinable(name)
        if self.log_sequences:
            self._require_usable_log_sequences()
        resolved = self.model_copy(update={"features": with_inherited_options(self.features)})
        for name in self.fields:
            if resolved._width_of(name) > MAX_CROSS_WIDTH:
                raise ValueError(
                    f"{name!r} could have {resolved._width_of(name):,} combinations in a row, and the limit is "
                    f"{MAX_CROSS_WIDTH:,}. Lower the max_length of its lists, or the last of its sequences."
                )
        for name in self.sequences:
            if kinds.Sequence.among(self.features)[name].pooling == "attention" and name not in self.attended:
                raise ValueError(
                    f"{name!r} needs a query for attention. Name the candidate's feature, as in shares: item_id."
                )
        return self

    def _require_usable_log_sequences(self) -> None:
        for name, sequence in self.log_sequences.items():
            if sequence.of not in self.features:
                hint = suggestion(sequence.of, self.features)
                raise ValueError(f"{name!r} uses {sequence.of!r}, which is not a feature. {hint}")
            if why := single_id_error(self.features[sequence.of]):
                raise ValueError(f"{name!r} uses {sequence.of!r}, which {why}.")
        uncounted = set(self.from_log_sequences)
        for name in self.histories:
            for member in uncounted.intersection(self.members_of(name)):
                raise ValueError(f"{name!r} cannot count {member!r}, which depends on earlier rows itself.")
        for name, columns in self.passed_columns.items():
            for column in (column for column in columns if find_column(column, self.columns)):
                raise ValueError(
                    f"a caller passes the newest items of {name!r} in {column!r}, which a feature reads too. "
                    "Rename the sequence."
                )

    def _require_combinable(self, field: str) -> None:
        members = {name: self.features[name] for name in self.members_of(field)}
        if field in self.crosses or self.features[field].combines_members:
            for name in members.keys() & self.vector_dims:
                raise ValueError(
                    f"{field!r} uses {name!r}, which is a vector and has no values to combine or count. "
                    "Use a bucket of its inner product or cosine with another vector."
                )
        elif why := self.features[field].members_error(list(members.values())):
            raise ValueError(f"{field!r} cannot combine {' and '.join(map(repr, members))}: {why}.")

    @property
    def fields(self) -> list[str]:
        """The names of the features, then those of the crosses."""
        return [*self.features, *self.crosses]

    @property
    def histories(self) -> dict[str, History]:
        """The history features, by name."""
        return History.among(self.features)

    @property
    def sequences(self) -> dict[str, list[str]]:
        """The sequences that are main lists, each with its side lists."""
        sequences = kinds.Sequence.among(self.features)
        return {
            name: [side for side in sequences if sequences[side].beside == name]
            for name, sequence in sequences.items()
            if not sequence.beside
        }

    @property
    def log_sequences(self) -> dict[str, LogSequence]:
        """The main lists and side lists that are built from the logs, by name."""
        return LogSequence.among(self.features)

    @property
    def from_log_sequences(self) -> list[str]:
        """The sequences that are built from the logs, and the features that are computed from them."""
        if not (sequences := self.log_sequences):
            return []
        return [name for name in self.features if sequences.keys() & [name, *self.members_of(name)]]

    @property
    def passed_columns(self) -> dict[str, list[str]]:
        """For each main list with a short lag, the columns in which a caller passes its newest items."""
        return {
            name: [name, *self.sequences[name], time_column(name)]
            for name, sequence in self.log_sequences.items()
            if not sequence.beside and sequence.short_lag is not None
        }

    @property
    def tables(self) -> list[str]:
        """The features that have a table of earlier rows: histories, and main lists from the logs."""
        return self.tables_of(self.features)

    def tables_of(self, fields: Iterable[str]) -> list[str]:
        """Returns those of the `tables` that these fields are looked up in, directly or through their members."""
        tables = []
        for name in fields:
            feature = self.features.get(name)
            has_table = isinstance(feature, History) or (
                isinstance(feature, LogSequence) and not feature.beside
            )
            tables += [name] if has_table else self.tables_of(self.members_of(name))
        return list(dict.fromkeys(tables))

    def counted_by(self, feature: str) -> str:
        """Returns the feature whose counts stand for this one's: itself, or `of` for items from the logs."""
        sequences = self.log_sequences
        found = (sequences[name].of for name in (feature, *self.members_of(feature)) if name in sequences)
        return next(found, feature)

    @property
    def attended(self) -> list[str]:
        """The main lists that are pooled by attention, for which they or a side list must share embeddings."""
        sequences = kinds.Sequence.among(self.features)
        return [
            name
            for name, sides in self.sequences.items()
            if sequences[name].pooling in ("auto", "attention")
            and any(sequences[member].owner for member in (name, *sides))
        ]

    @property
    def vector_dims(self) -> dict[str, int]:
        """The features that are vectors, each with its length."""
        return {name: feature.vector_dim for name, feature in self.features.items() if feature.vector_dim}

    @property
    def pretrained(self) -> dict[str, Id]:
        """The features that name a file of pretrained vectors."""
        return {
            name: kind for name, kind in self.features.items() if isinstance(kind, Id) and kind.pretrained
        }

    @property
    def pretrained_dims(self) -> dict[str, int]:
        """The length of those vectors, which a config's `spec` has read from each file."""
        return {
            name: kind.pretrained_file.dim for name, kind in self.pretrained.items() if kind.pretrained_file
        }

    @property
    def owners(self) -> dict[str, str]:
        """The features that share another's vocabulary and embeddings, each with that owner."""
        return {name: feature.owner for name, feature in self.features.items() if feature.owner}

    def sharing(self, feature: str) -> list[str]:
        """Returns all the features that have this one's vocabulary, its owner first."""
        owner = self.features[feature].owner or feature
        return [owner, *(name for name, other in self.features.items() if other.owner == owner)]

    @property
    def needs_time(self) -> bool:
        """Whether any feature needs the rows' times."""
        return any(feature.needs_time for feature in self.features.values())

    @property
    def columns(self) -> list[str]:
        """The source columns that the features read."""
        return list(dict.fromkeys(column for name in self.features for column in self.columns_of(name)))

    @property
    def comma_columns(self) -> list[str]:
        """The source columns that are read as numbers with a decimal comma."""
        return [
            column
            for name, feature in self.features.items()
            for column, mark in feature.number_columns(name).items()
            if mark == ","
        ]

    def members_of(self, field: str) -> Sequence[str]:
        """Returns the features that a cross or a feature is computed from."""
        if field in self.crosses:
            return self.crosses[field].of
        return self.features[field].members({name: cross.of for name, cross in self.crosses.items()})

    def columns_of(self, field: str) -> list[str]:
        """Returns the source columns that a field reads, directly or through its members."""
        direct = self.features[field].columns(field) if field in self.features else []
        return [*direct, *(column for member in self.members_of(field) for column in self.columns_of(member))]

    def _width_of(self, field: str) -> int:
        if field in self.crosses or self.features[field].combines_members:
            return prod(self.features[member].width for member in self.members_of(field))
        return self.features[field].width
