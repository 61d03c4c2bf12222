"""What a network needs to know of the features and crosses, which together are its fields."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING
from zlib import crc32

import numpy as np
import torch

from clickcross.common.errors import InputError

if TYPE_CHECKING:
    from clickcross.features.encoding.encoding import Encoding

# In each row a field has one id, one number, a bag (a list of weighted ids), or a vector of floats.
SHAPES = ("id", "number", "bag", "vector")

# Each field's shape, and its index among the fields of that shape.
Layout = Mapping[str, tuple[str, int]]


@dataclass(frozen=True)
class Fields:
    """The fields of a batch, in order."""

    # Each field's number of ids.
    sizes: Mapping[str, int]
    # One of SHAPES. The default is "id".
    shapes: Mapping[str, str] = field(default_factory=dict)
    crosses: Collection[str] = ()
    # Returns, for each id of a field, a hash of the value that it stands for. The default is the id itself.
    tokens: Callable[[str], np.ndarray] | None = None
    # The fields that use another field's embeddings, each with that owner. Their ids must mean the same values.
    shared: Mapping[str, str] = field(default_factory=dict)
    # The numbers that are not embedded, the ids that stand for ranges of a number, and what a search added.
    dense: Collection[str] = ()
    bucketed: Collection[str] = ()
    automatic: Collection[str] = ()
    # The features and crosses whose counts of earlier days are among the dense numbers.
    counted: Collection[str] = ()
    # The bags whose items are in order of time, each with its side lists, which have an item for each of its own.
    sequences: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The sequences that are pooled by target attention. A list's query is the field whose embeddings it shares.
    attended: Collection[str] = ()
    # The labels beside the click, each with the label that it follows, if any. That one comes before it.
    labels: Mapping[str, str | None] = field(default_factory=dict)
    # The fields whose ids have pretrained vectors, each with their length; and those whose vectors are not tuned.
    pretrained: Mapping[str, int] = field(default_factory=dict)
    frozen: Collection[str] = ()

    def __post_init__(self) -> None:
        for name, owner in self.shared.items():
            if owner in self.shared:
                raise InputError(
                    f"{name!r} cannot share the embeddings of {owner!r}, which has none of its own."
                )
            if self.sizes[name] != self.sizes[owner]:
                raise InputError(
                    f"{name!r} has {self.sizes[name]:,} ids, so it cannot share the embeddings of {owner!r}, "
                    f"which has {self.sizes[owner]:,}."
                )

    @classmethod
    def of(cls, encoding: "Encoding") -> "Fields":
        """Returns the fields that an encoding produces."""
        spec = encoding.spec
        dense = {name: history for name, history in spec.histories.items() if history.dense}
        return cls(
            encoding.sizes,
            spec.shapes,
            list(spec.crosses),
            encoding.tokens,
            spec.owners,
            dense=list(dense),
            bucketed=[
                name for name, kind in spec.features.items() if kind.has_boundaries and kind.shape == "id"
            ],
            automatic=spec.automatic,
            sequences=spec.sequences,
            attended=spec.attended,
            pretrained=spec.pretrained_dims,
            frozen=[name for name, feature in spec.pretrained.items() if feature.freeze],
            labels={name: label.after for name, label in spec.labels.items()},
            counted={
                history.of
                for history in dense.values()
                if isinstance(history.of, str) and not (history.folds and history.days == 1)
            },
        )

    @cached_property
    def layout(self) -> Layout:
        """Where each field lies in a batch."""
        slots = {name: (shape, index) for shape in SHAPES for index, name in enumerate(self.of_shape(shape))}
        return {name: slots[name] for name in self.sizes}

    @property
    def dims(self) -> dict[str, int]:
        """The length of each vector field. Its size is one more, for missing."""
        return {name: self.sizes[name] - 1 for name in self.of_shape("vector")}

    def of_shape(self, shape: str) -> list[str]:
        """Returns the names of the fields with this shape."""
        return [name for name in self.sizes if self.shapes.get(name, "id") == shape]

    def without(self, lists: Collection[str]) -> "Fields":
        """Returns the fields of a stream that does not read these lists, which must own no shared embeddings."""
        return replace(
            self,
            sizes={name: size for name, size in self.sizes.items() if name not in lists},
            shared={name: owner for name, owner in self.shared.items() if name not in lists},
        )

    def hashes(self, name: str) -> torch.Tensor:
        """Returns a non-negative hash for each id of a field, salted with the field's name."""
        tokens = self.tokens(name) if self.tokens else np.arange(self.sizes[name], dtype=np.uint64)
        mixed = (tokens + np.uint64(crc32(name.encode()) << 16)) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        return torch.from_numpy((mixed >> np.uint64(1)).astype(np.int64))
