"""The kinds of feature. A new kind is one class in this folder, and one entry here."""

from clickcross.features.kinds.base import Feature
from clickcross.features.kinds.buckets import Bucket
from clickcross.features.kinds.encoders import Encoder
from clickcross.features.kinds.history import History
from clickcross.features.kinds.ids import Id
from clickcross.features.kinds.log_sequence import LogSequence
from clickcross.features.kinds.number import Number
from clickcross.features.kinds.sequence import Sequence
from clickcross.features.kinds.text import Text
from clickcross.features.kinds.time_part import Time
from clickcross.features.kinds.vector import Vector

KINDS: dict[str, type[Feature]] = {
    kind.model_fields["type"].default: kind
    for kind in (Id, Bucket, Number, Text, Time, History, Sequence, Vector)
}

__all__ = [
    "KINDS",
    "Bucket",
    "Encoder",
    "Feature",
    "History",
    "Id",
    "LogSequence",
    "Number",
    "Sequence",
    "Text",
    "Time",
    "Vector",
]
