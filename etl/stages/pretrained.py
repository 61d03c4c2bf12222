"""A feature's pretrained vectors. Their ids join its vocabulary in the fit stage, and training takes the vectors."""

import hashlib
import logging
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import InputError
from clickcross.common.paths import is_remote, local_copy, parse_path, store_of
from clickcross.etl.readers.embedding_files import EmbeddingBatch, read_embeddings
from clickcross.etl.stages.count import counted_features
from clickcross.etl.stages.events import Events
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds.base import RESERVED_NAMES
from clickcross.features.kinds.ids import Id, PretrainedFile
from clickcross.features.parsing.values import NO_TEXTS, flags_of, nulled

log = logging.getLogger(__name__)

# 4 GiB. Every rank and every scorer holds the vectors.
MAX_NUMBERS = 1 << 30
CLOCK_TICK_SECONDS = 2
# The rows of `embeddings` that stand for no value.
SPECIAL_NAMES = r"^\((tail|tail \d+|missing)\)$"


def with_file(name: str, feature: Id, base: Path) -> Id:
    """Returns the feature with what its file holds today. A relative path starts from `base`.

    Raises:
        InputError: The file is missing, or its first rows cannot be read.
    """
    path = parse_path(str(feature.pretrained), base)
    if not path.is_file():
        raise InputError(f"There is no file {path}, which the feature {name!r} names as pretrained.")
    described = _describe(path, _id_names(name, feature), _version(path))
    return feature.model_copy(update={"pretrained_file": described})


def with_pretrained_ids(
    warehouse: Warehouse, events: Events, spec: Spec, name: str, vocabulary: pa.Array, days: list[str]
) -> pa.Array:
    """Returns a feature's vocabulary, followed by the other ids of its file.

    Raises:
        InputError: The file is invalid, or these days have none of its ids.
    """
    ids = ids_with_vectors(spec, name)
    features = counted_features(events, spec, spec.sharing(name)).values()
    is_kept = flags_of(pc.is_in(ids, vocabulary))
    files = [path for paths in warehouse.counts.snapshot().paths(days).values() for path in paths]
    logged = (counts["value"] for counted in features for counts in counted.read_counts(files))
    if not (is_kept.any() or any(pc.any(pc.is_in(values, ids)).as_py() for values in logged)):
        example = f", whose are like {vocabulary[0].as_py()!r}" if len(vocabulary) else ""
        raise InputError(
            f"The pretrained vectors of {name!r} are for ids such as {ids[0].as_py()!r}, and none of them is in the "
            f"logs{example}. Spell them alike."
        )
    return pa.concat_arrays([vocabulary, ids.filter(~is_kept)])


def pretrained_vectors(encoding: Encoding, declared: Spec) -> dict[str, np.ndarray]:
    """Returns float32 [ids, dim] for each pretrained feature: each id's vector, or NaN if the file has none.

    Args:
        declared: The config's spec, which knows where the files are.

    Raises:
        InputError: A file is invalid, or is not the one that the encoding was fitted with.
    """
    for name, feature in encoding.spec.pretrained.items():
        if feature.pretrained_file != declared.pretrained[name].pretrained_file:
            raise _changed(feature)
    return {name: _vectors_by_id(declared, name, encoding.vocabularies[name]) for name in declared.pretrained}


def _changed(feature: Id) -> InputError:
    return InputError(f"{feature.pretrained} changed while it was in use. Run the command again.")


def _vectors_by_id(spec: Spec, name: str, vocabulary: pa.Array) -> np.ndarray:
    feature = spec.pretrained[name]
    matrix = np.full((feature.size(vocabulary), spec.pretrained_dims[name]), np.nan, np.float32)
    for spelled, vectors in _batches(name, feature):
        positions = pc.index_in(_canonical(spelled, feature, spec), vocabulary).fill_null(-1).to_numpy()
        # Of several spellings of one id, the first counts.
        targets, rows = np.unique(positions, return_index=True)
        is_new = (targets >= 0) & np.isnan(matrix[targets, 0])
        matrix[targets[is_new]] = vectors[rows[is_new]]
    return matrix


def _id_names(name: str, feature: Id) -> tuple[str, ...]:
    return feature.column or name, name


def _version(path: Path) -> object:
    """Returns what changes whenever the file is written."""
    if is_remote(path):
        return store_of(path).info(str(path))["ETag"]
    changed = path.stat().st_ctime
    # A second write within one tick of the file system's clock would leave its time as it is.
    return changed if time.time() - changed > CLOCK_TICK_SECONDS else time.time_ns()


@lru_cache(maxsize=64)
def _describe(path: Path, id_names: tuple[str, ...], version: object) -> PretrainedFile:
    """`version` makes the cache miss once the file has been written again."""
    with local_copy(path) as local:
        first = next(read_embeddings(local, id_names, str(path)))
        return PretrainedFile(_digest(local), first.vectors.shape[1], str(path))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _batches(name: str, feature: Id) -> Iterator[EmbeddingBatch]:
    """Yields the file's rows that have a vector."""
    file = feature.pretrained_file
    assert file is not None
    numbers = 0
    with local_copy(parse_path(file.path)) as local:
        if _digest(local) != file.digest:
            raise _changed(feature)
        for ids, vectors in read_embeddings(local, _id_names(name, feature), file.path):
            if (numbers := numbers + vectors.size) > MAX_NUMBERS:
                raise InputError(
                    f"{file.path} has over {MAX_NUMBERS:,} numbers, which is the limit. Keep fewer ids or dimensions."
                )
            has_vector = ~np.isnan(vectors[:, 0])
            yield EmbeddingBatch(ids.filter(has_vector), vectors[has_vector])


def _canonical(spelled: pa.Array, feature: Id, spec: Spec) -> pa.Array:
    """Returns the ids as the feature spells them, with null for those that stand for no value."""
    values = pc.if_else(pc.match_substring_regex(spelled, SPECIAL_NAMES), None, spelled)
    values = pc.replace_substring_regex(values, rf"^\\({RESERVED_NAMES})$", r"\1")
    return feature.canonical(nulled(values, spec.null))


def ids_with_vectors(spec: Spec, name: str) -> pa.Array:
    """Returns the ids of a feature's file, as it spells them. Raises `InputError` if the file is invalid."""
    feature = spec.pretrained[name]
    spelled = pa.concat_arrays([NO_TEXTS, *(batch.ids for batch in _batches(name, feature))]).drop_null()
    values, counts = pc.value_counts(spelled).flatten()
    if len(repeated := values.filter(pc.greater(counts, 1))):
        raise InputError(
            f"{feature.pretrained} has more than one vector for the id {repeated[0].as_py()!r}. Keep one for each id."
        )
    ids = _canonical(spelled, feature, spec).drop_null()
    if not len(distinct := ids.unique()):
        raise InputError(f"{feature.pretrained} holds no vectors.")
    if respelled := len(ids) - len(distinct):
        log.warning(
            "%s spells some ids in several ways, as with 7 and 7.0. The first counts, and %s rows are left out.",
            feature.pretrained,
            f"{respelled:,}",
        )
    return distinct
