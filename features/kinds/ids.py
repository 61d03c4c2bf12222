"""The `id` kind."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clickcross.features.kinds.base import Shape
from clickcross.features.kinds.categorical import Categorical
from clickcross.features.kinds.reader import Reader
from clickcross.features.parsing.lists import read_lists, shared_items, truncate_lists
from clickcross.features.parsing.plain_values import plain_id_hashes, plain_id_texts, plain_items
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.values import Values

LIST_OPTIONS = ("multi", "separator", "weight_separator")


@dataclass(frozen=True)
class PretrainedFile:
    """What a file of pretrained vectors holds. A spec stores it, so that a changed file makes a changed spec."""

    digest: str
    dim: int
    # Where it was found. It is not stored, so a project may move.
    path: Annotated[str, Field(exclude=True)] = field(default="", compare=False)


class Id(Categorical):
    """A categorical value, or a list of them."""

    type: Literal["id"] = "id"
    multi: bool = False
    separator: str | None = Field(None, min_length=1)
    weight_separator: str | None = Field(None, min_length=1)
    hadamard: list[str] | None = Field(None, min_length=2, max_length=2)
    # A file with a vector for each value, and whether training leaves those as they are.
    pretrained: str | None = Field(None, min_length=1)
    freeze: bool = True
    # The config fills this in.
    pretrained_file: PretrainedFile | None = None

    always_stored = "multi separator weight_separator hadamard"

    counted_as = "id"
    reading_options = frozenset([*LIST_OPTIONS, "max_length", "hadamard", "fold", "boolean"])

    @model_validator(mode="after")
    def _refuse_unused_options(self) -> Self:
        if self.hadamard:
            self._refuse_unused(["column", "fold", "boolean", *LIST_OPTIONS], "on a Hadamard product")
        if self.shares:
            self._refuse_unused(["pretrained"], f"with shares; set it on {self.shares!r}")
        if self.hash_buckets:
            self._refuse_unused(["pretrained"], "with hash_buckets")
        if not self.pretrained:
            self._refuse_unused(["freeze", "pretrained_file"], "without pretrained")
        if self.shape != "bag":
            self._refuse_unused(
                ["max_length", "pooling"], "on a single value; a list needs separator or multi"
            )
        if self.weight_separator == (self.separator or ","):
            raise ValueError("separator and weight_separator must differ.")
        return self

    @property
    def shape(self) -> Shape:
        return "bag" if self.multi or self.separator or self.weight_separator or self.hadamard else "id"

    @property
    def has_items(self) -> bool:
        return not self.hadamard

    @property
    def stack_key(self) -> Hashable | None:
        return (self.fold, self.boolean) if self.shape == "id" else None

    def columns(self, name: str) -> Sequence[str]:
        return [] if self.hadamard else [self.column or name]

    def id_column(self, name: str) -> str | None:
        return None if self.hadamard else self.column or name

    def members(self, crosses: Mapping[str, Sequence[str]]) -> Sequence[str]:
        return self.hadamard or []

    def read(self, name: str, reader: Reader) -> Values:
        if self.hadamard:
            left, right = map(reader.values, self.hadamard)
            rows = np.arange(left.rows)
            return truncate_lists(*shared_items(left, right), rows, self.max_length)
        if self.shape == "bag":
            column = reader.column(self.column or name)
            separators = self.separator or ",", self.weight_separator
            return read_lists(column, *separators, self.max_length, self.canonical, reader.null)
        texts = reader.texts(self.column or name)
        return texts._replace(distinct=self.canonical(texts.distinct))

    def read_plain(self, columns: ListColumns, names: Sequence[str]) -> Values | None:
        if self.hadamard or self.weight_separator:
            return None
        values = columns.values_of(names)
        offsets = weights = None
        if self.shape == "bag":
            if not (items := plain_items(values, self.separator or ",", self.max_length)):
                return None
            values, offsets = items
            weights = np.full(len(values), np.nan)
        if not (spelled := plain_id_texts(values)):
            return None
        texts, are_texts = spelled
        if are_texts and offsets is None:
            columns.texts.update(names)
        hashes = plain_id_hashes(texts, len(values), self.fold, self.boolean)
        return None if hashes is None else Values(hashes, np.arange(len(values)), offsets, weights)
