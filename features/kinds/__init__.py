"""The kinds of feature. A new kind is one class in this folder, and one entry here."""

from clickcross.features.kinds.base import Encoder, Feature
from clickcross.features.kinds.buckets import Bucket
from clickcross.features.kinds.ids import Id

KINDS: dict[str, type[Feature]] = {"id": Id, "bucket": Bucket}

__all__ = ["KINDS", "Bucket", "Encoder", "Feature", "Id"]
