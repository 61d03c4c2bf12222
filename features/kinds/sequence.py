"""The `sequence` kind: a bag whose items are in order of time, oldest first."""

from collections import abc
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clickcross.features.kinds.base import Feature, Shape
from clickcross.features.kinds.categorical import Categorical
from clickcross.features.kinds.pooled import MAX_LENGTH
from clickcross.features.kinds.reader import Reader
from clickcross.features.parsing.plain_values import plain_id_hashes, plain_id_texts
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.sequences import OrderedLists, newest_items, plain_newest_items
from clickcross.features.parsing.unreadable import Expected
from clickcross.features.parsing.values import Values
from clickcross.features.ragged import mean_weights

# A side list has those of its main list.
ALIGNED_OPTIONS = ("last", "separator", "newest_first", "padding", "pooling")


class Sequence(Categorical):
    """The newest items of an ordered list. A side list describes each item of another sequence, its main list."""

    type: Literal["sequence"] = "sequence"
    # `auto` is attention if it shares embeddings, since their owner is then the query, and otherwise the mean.
    pooling: Literal["auto", "attention", "mean"] = "auto"  # type: ignore[assignment]
    last: int = Field(50, ge=1, le=MAX_LENGTH)
    separator: str = Field(",", min_length=1)
    newest_first: bool = False
    # An item that only fills lists up to one length, and so counts as null.
    padding: str | None = Field(None, min_length=1)
    # For a side list, its main list.
    beside: str | None = None

    counted_as = "sequence"
    reading_options = frozenset(["last", "separator", "newest_first", "padding", "fold", "boolean"])

    @model_validator(mode="after")
    def _refuse_unused_options(self) -> Self:
        self._refuse_unused(["max_length"], "on a sequence, whose length is set by last")
        return self

    @property
    def shape(self) -> Shape:
        return "bag"

    @property
    def width(self) -> int:
        return self.last

    @property
    def expected(self) -> Expected:
        advice = "A side list needs one item, which may be empty, for each item of its main list."
        return Expected(f"lists as long as those of {self.beside!r}", advice, is_whole_cell=bool(self.beside))

    @property
    def inherited_options(self) -> dict[str, abc.Sequence[str]]:
        inherited = super().inherited_options
        if self.beside:
            inherited[self.beside] = [*inherited.get(self.beside, ()), *ALIGNED_OPTIONS]
        return inherited

    def columns(self, name: str) -> abc.Sequence[str]:
        return [self.column or name]

    def id_column(self, name: str) -> str | None:
        return self.column or name

    def members(self, crosses: abc.Mapping[str, abc.Sequence[str]]) -> abc.Sequence[str]:
        return [self.beside] if self.beside else []

    def member_error(self, member: Feature) -> str | None:
        if not isinstance(member, Sequence):
            return "is not a sequence"
        if type(member) is not type(self):
            return "comes from elsewhere: either both are built from the logs with `of`, or neither is"
        return "is a side list itself" if member.beside else None

    def pooling_weights(self, values: Values) -> np.ndarray | None:
        """Its items have no weights of their own, so a row's length decides."""
        assert values.offsets is not None
        return mean_weights(values.offsets)

    def read(self, name: str, reader: Reader) -> Values:
        lists = [
            OrderedLists.of(column, reader.column(column), self.separator, reader.null)
            for column in reader.columns_of(name)
        ]
        if self.padding:
            # A side list's own 0 may be a real value, so only the main list tells which places are padding.
            lists[-1] = lists[-1].without(self.padding)
        values = newest_items(lists[0], lists[-1], self.last, self.newest_first)
        return values._replace(distinct=self.respelled(values.distinct))

    def read_plain(self, columns: ListColumns, names: abc.Sequence[str]) -> Values | None:
        if self.padding:
            return None
        cells = columns.lists[names[0]], columns.lists[names[-1]]
        if not (newest := plain_newest_items(*cells, self.separator, self.last, self.newest_first)):
            return None
        items, offsets = newest
        spelled = plain_id_texts(items)
        hashes = plain_id_hashes(spelled[0], len(items), self.fold, self.boolean) if spelled else None
        if hashes is None:
            return None
        return Values(hashes, np.arange(len(items)), offsets, np.full(len(items), np.nan))
