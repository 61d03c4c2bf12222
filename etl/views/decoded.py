"""The columns of `features_decoded`: values and ranges in place of ids."""

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clickcross.common.columns import DAY, ENCODING, METADATA_COLUMNS, distinct_names, feature_columns
from clickcross.common.errors import reading_stored
from clickcross.common.parquet import opened
from clickcross.etl.views.encodings import Encodings
from clickcross.etl.views.engine import Engine
from clickcross.etl.views.labels import decoded_labels
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.files import VOCABULARY_FILE
from clickcross.features.encoding.spec import Spec
from clickcross.features.ragged import offsets_in, rows_of
from clickcross.features.stats.cross_cells import in_order

BAG_TYPE = pa.list_(pa.struct([("value", pa.string()), ("weight", pa.float32())]))
SEQUENCE_TYPE = pa.list_(pa.string())
# A feature with more ids than this is plain text, not an enum. The largest bucket feature fits.
MAX_ORDERED = 10_002
# The same limit for integer ids. Beyond it they are keys, such as user ids, whose order means nothing.
MAX_ORDERED_IDS = 100
INTEGER = re.compile(r"-?[1-9]\d*|0")


def decoded_columns(
    engine: Engine, encodings: Encodings, schema: pa.Schema, encoding_ids: Collection[str]
) -> dict[str, str]:
    """Returns the SQL for each field of the current encoding. Crosses are hashed, so they stay numbers.

    `encoding_ids` names the encodings of the days in the view.
    """
    selected = {name: name for name in [DAY, *METADATA_COLUMNS, ENCODING]}
    if (current := encodings.current) is None:
        return selected
    spec = current.spec
    selected |= decoded_labels(engine, encodings, encoding_ids)
    columns = feature_columns(schema, spec.stored_shapes)
    sortable = [name for name in spec.features if _sorts_by_value(current, name)]
    possible_values = _possible_values(encodings, encoding_ids, sortable)
    for (field, column), name in zip(columns.items(), distinct_names(columns, list(selected)), strict=True):
        if column not in schema.names:
            continue
        value = engine.quoted(column)
        if field in spec.unweighted:
            value = engine.call(partial(_decode_sequences, encodings, field), SEQUENCE_TYPE, ENCODING, value)
        elif field in spec.features and spec.shapes[field] == "bag":
            value = engine.call(partial(_decode_bags, encodings, field), BAG_TYPE, ENCODING, value)
        elif field in spec.features and spec.shapes[field] == "id":
            value = engine.call(partial(_decode_ids, encodings, field), pa.string(), ENCODING, value)
            if values := possible_values.get(field):
                is_integer = all(map(INTEGER.fullmatch, values))
                value = f"CAST({value} AS BIGINT)" if is_integer else engine.ordered(value, in_order(values))
        selected[name] = value
    return selected


def _sorts_by_value(encoding: Encoding, name: str) -> bool:
    feature = encoding.spec.features[name]
    vocabulary = encoding.vocabularies[name]
    if feature.shape != "id" or feature.size(vocabulary) > MAX_ORDERED:
        return False
    return feature.is_ordered or (
        0 < len(vocabulary) <= MAX_ORDERED_IDS and all(map(INTEGER.fullmatch, vocabulary.tolist()))
    )


def _possible_values(
    encodings: Encodings, encoding_ids: Collection[str], features: list[str]
) -> dict[str, set[str]]:
    """Returns each feature's decoded values under any of the encodings. A feature with too many is left out."""
    merged = {feature: set[str]() for feature in features}
    if not features:
        return merged
    with ThreadPoolExecutor() as threads:
        for by_feature in threads.map(partial(_possible_values_in, encodings, features), encoding_ids):
            for feature, values in by_feature.items():
                if values is None:
                    merged.pop(feature, None)
                elif feature in merged:
                    merged[feature].update(values)
    return merged


def _possible_values_in(
    encodings: Encodings, features: list[str], encoding_id: str
) -> dict[str, list[str] | None]:
    """Returns each feature's decoded values under one encoding, or None for a feature with too many."""
    # Each day may have its own encoding, so only the necessary vocabulary rows are read.
    spec = Spec.model_validate(encodings.stored_spec(encoding_id))
    path = encodings.warehouse.encoding_folder(encoding_id) / VOCABULARY_FILE
    with reading_stored(path), opened(path) as file:
        rows = pq.read_table(file, filters=[("feature", "in", features), ("position", "<=", MAX_ORDERED)])
    names: dict[str, list[str] | None] = {}
    for name in features:
        if (feature := spec.features.get(name)) and feature.shape == "id":
            vocabulary = rows["value"].filter(pc.equal(rows["feature"], name)).combine_chunks()
            size = feature.size(vocabulary)
            names[name] = (
                None if size > MAX_ORDERED else feature.names(vocabulary, pa.arange(0, size)).tolist()
            )
    return names


def _decode_ids(encodings: Encodings, feature: str, encoding_ids: pa.Array, ids: pa.Array) -> pa.Array:
    names = pa.nulls(len(ids), pa.string())
    for encoding_id in encoding_ids.filter(ids.is_valid()).unique().tolist():
        matching_ids = pc.if_else(pc.equal(encoding_ids, encoding_id), ids, None)
        names = pc.coalesce(names, encodings.load(encoding_id).names(feature, matching_ids))
    return names


def _decode_bags(encodings: Encodings, feature: str, encoding_ids: pa.Array, bags: pa.Array) -> pa.Array:
    ids, weights = bags.flatten().flatten()
    values = _decode_ids(encodings, feature, encoding_ids.take(rows_of(offsets_in(bags))), ids)
    return _with_items(bags, pa.StructArray.from_arrays([values, weights], fields=list(BAG_TYPE.value_type)))


def _decode_sequences(
    encodings: Encodings, feature: str, encoding_ids: pa.Array, lists: pa.Array
) -> pa.Array:
    item_encodings = encoding_ids.take(rows_of(offsets_in(lists)))
    return _with_items(lists, _decode_ids(encodings, feature, item_encodings, lists.flatten()))


def _with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets_in(lists), pa.int32()), items, mask=lists.is_null())
