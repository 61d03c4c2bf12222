"""A spec: the definitions, with all else in a config that decides how raw rows are read and encoded."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from clickcross.common.fingerprint import fingerprint
from clickcross.common.settings import StoredSettings
from clickcross.features import kinds
from clickcross.features.encoding.definitions import Definitions
from clickcross.features.encoding.inheritance import with_inherited_options
from clickcross.features.encoding.labels import Label, Labels, parents_first
from clickcross.features.kinds.base import Shape

# Rows are processed in slices, in which no field can have more items than this.
SLICE_ITEMS = 1 << 24
# Sequences from the logs fill their width, and arrays that large would each need new pages from the system.
SEQUENCE_SLICE_ROWS = 1 << 15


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
        """The sequences, which are stored without their weights, since those are the mean's."""
        return frozenset(kinds.Sequence.among(self.features))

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
