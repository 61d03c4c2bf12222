"""The features and crosses that a config asks for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, model_validator

from clickcross.common.columns import find_column, first_repeat
from clickcross.common.errors import suggestion
from clickcross.common.fingerprint import fingerprint
from clickcross.common.settings import Settings, StoredSettings
from clickcross.features import kinds
from clickcross.features.encoding.inheritance import with_inherited_options
from clickcross.features.encoding.labels import Label, Labels, parents_first
from clickcross.features.kinds import KINDS, Feature, History, Id, LogSequence
from clickcross.features.kinds.base import Shape
from clickcross.features.kinds.log_sequence import single_id_error, time_column

MAX_CROSS_WIDTH = 4096
# Rows are processed in slices, in which no field can have more items than this.
SLICE_ITEMS = 1 << 24
# Sequences from the logs fill their width, and arrays that large would each need new pages from the system.
SEQUENCE_SLICE_ROWS = 1 << 15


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


class Spec(Definitions, StoredSettings):
    """Everything in a config that decides how raw rows are read and encoded."""

    # The zone in which hours and weekdays are read.
    timezone: str = "UTC"
    # The texts that stand for a missing value.
    null: list[str] = Field(default_factory=list)
    # The features and crosses that a search added. They come after the others.
    automatic: list[str] = Field(default_factory=list)
    # The labels beside the click, each after its parent.
    labels: Annotated[Labels, AfterValidator(parents_first)] = Field(default_factory=dict)

    always_stored = "crosses timezone"

    @model_validator(mode="after")
    def _inherit_options(self) -> Self:
        """A config keeps its features as they were written, so that a change to an owner still reaches the others."""
        self.features.update(with_inherited_options(self.features))
        return self

    @classmethod
    def of(
        cls,
        definitions: Definitions,
        timezone: str,
        null: Sequence[str] = (),
        labels: Mapping[str, Label] = {},
    ) -> "Spec":
        """Returns the spec of these definitions. The time zone is kept only if a feature needs times."""
        zone = timezone if definitions.needs_time else "UTC"
        return cls(
            features=definitions.features,
            crosses=definitions.crosses,
            timezone=zone,
            null=list(null),
            labels=dict(labels),
        )

    @property
    def fingerprint(self) -> str:
        """A digest of the whole spec."""
        return fingerprint(self.model_dump())

    @property
    def declared(self) -> "Spec":
        """The spec without what a search added."""
        features = {name: feature for name, feature in self.features.items() if name not in self.automatic}
        crosses = {name: cross for name, cross in self.crosses.items() if name not in self.automatic}
        return Spec(
            features=features, crosses=crosses, timezone=self.timezone, null=self.null, labels=self.labels
        )

    @property
    def without_labels(self) -> "Spec":
        """The spec without its further labels, which is all that decides the fields."""
        return self.model_copy(update={"labels": {}})

    @property
    def has_folds(self) -> bool:
        """Whether any history feature may count by folds."""
        return any(history.folds for history in self.histories.values())

    @property
    def needs_time_or_order(self) -> bool:
        """Whether rows of `events` must be read with their times and orders."""
        return self.needs_time or self.has_folds

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each field. A cross is a bag if any of its members is."""
        shapes = {name: feature.shape for name, feature in self.features.items()}
        for name, cross in self.crosses.items():
            shapes[name] = "bag" if any(shapes[member] == "bag" for member in cross.of) else "id"
        return shapes

    @cached_property
    def unweighted(self) -> frozenset[str]:
        """The sequences that are stored without their weights, since those are the mean's."""
        sequences = kinds.Sequence.among(self.features)
        return frozenset(name for name, sequence in sequences.items() if sequence.pooling != "sum")

    @property
    def stored_shapes(self) -> dict[str, str]:
        """The shape of each field's column in `features`."""
        return {name: "sequence" if name in self.unweighted else shape for name, shape in self.shapes.items()}

    def counted_as(self, feature: str) -> str:
        """Returns the feature's label in `counts`: its kind's, with a digest of the options that affect counts."""
        label = self.features[feature].counted_as
        reading = self._reading(feature)
        return f"{label}-{fingerprint(reading)[:8]}" if any(reading) else str(label)

    def definition_of(self, name: str) -> str:
        """Returns a digest of all that decides the feature's values before a vocabulary groups them."""
        feature = self.features[name]
        options = None if feature.refreshed_daily else feature.model_dump()
        members = list(map(self.definition_of, self.members_of(name)))
        return fingerprint(self.columns_of(name), self.counted_as(name), options, members)

    def slices(self, rows: int) -> Iterator[slice]:
        """Returns slices that cover this many rows, each small enough to encode in bounded memory."""
        step = self._slice_rows
        return (slice(start, start + step) for start in range(0, max(rows, 1), step))

    @cached_property
    def _slice_rows(self) -> int:
        rows = SLICE_ITEMS // self._widest
        return min(rows, SEQUENCE_SLICE_ROWS) if self.log_sequences else rows

    @property
    def _widest(self) -> int:
        # Histories are computed together, through several arrays of 64-bit numbers.
        # So are vectors. A slice of them is also a row group, of which a block of the stream must hold several.
        return max(
            *map(self._width_of, self.fields), 2 * len(self.histories), 8 * sum(self.vector_dims.values())
        )

    def _reading(self, name: str) -> tuple[object, ...]:
        feature = self.features[name]
        return (
            feature.model_dump(include=set(feature.reading_options), exclude_defaults=True),
            feature.uses_timezone and self.timezone,
            [(self.features[member].counted_as, self._reading(member)) for member in self.members_of(name)],
            *self.null,
        )
