"""The encodings in the `vocabulary` table: loading, repairing, dropping and erasing from them.

An encoding's id is a hash of its spec and its vocabulary. So if its `_encoding.json` is lost, any known spec that
gives the same id is the lost one.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from clickcross.common.errors import DamagedFile
from clickcross.common.parquet import read_parquet
from clickcross.common.paths import children, files_under, remove
from clickcross.etl.storage.table import DataFile, drop_days
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.files import SPEC_FILE, VOCABULARY_FILE, read_description
from clickcross.features.encoding.spec import Spec

log = logging.getLogger(__name__)


def load_encoding(warehouse: Warehouse, encoding_id: str) -> Encoding:
    """Loads an encoding. A lost spec is recovered in memory, so nothing is written."""
    folder = warehouse.encoding_folder(encoding_id)
    try:
        return Encoding.load(folder)
    except DamagedFile as error:
        if encoding := _recover(warehouse, encoding_id):
            return encoding
        raise DamagedFile(error.path, "`clickcross run` mends it, or says how to.") from None


def mend_encodings(warehouse: Warehouse, current_spec: Callable[[], Spec]) -> None:
    """Restores lost specs. An encoding that no known spec fits is dropped, with the days that it encoded.

    `current_spec` is called only for a lost one: it may need a file of pretrained vectors, and a rollback must not.
    """
    present = set(files_under(warehouse.vocabulary.path))
    lost = []
    vocabulary = warehouse.vocabulary.snapshot()
    for encoding_id in vocabulary.files():
        folder = warehouse.encoding_folder(encoding_id)
        if folder / SPEC_FILE in present:
            continue
        if encoding := _recover(warehouse, encoding_id, current_spec()):
            encoding.save_spec(folder)
            log.info("Restored %s.", folder / SPEC_FILE)
        else:
            lost.append(encoding_id)
    if lost:
        _drop_encoded_days(warehouse, lost)
        drop_encodings(warehouse, lost)


def drop_encodings(warehouse: Warehouse, encodings: list[str]) -> None:
    """Removes these encodings from the table and from the disk."""
    if encodings:
        vocabulary = warehouse.vocabulary.snapshot()
        files = vocabulary.files()
        record = warehouse.vocabulary.empty_record if vocabulary.record["current"] in encodings else None
        warehouse.vocabulary.commit(
            vocabulary.schema, [], [path for encoding in encodings for path in files[encoding]], record
        )
        for encoding in encodings:
            remove(warehouse.encoding_folder(encoding))


def erase_from_encodings(
    warehouse: Warehouse, ids_in: Callable[[Encoding], Mapping[str, np.ndarray]]
) -> None:
    """Erases values from each vocabulary. It keeps its id, since `features` and the models refer to that.

    Args:
        ids_in: Returns the ids to erase from an encoding, by feature.
    """
    vocabulary = warehouse.vocabulary.snapshot()
    resized = []
    for encoding_id, (name,) in vocabulary.files().items():
        encoding = Encoding.load(folder := warehouse.encoding_folder(encoding_id))
        if ids := ids_in(encoding):
            encoding.without(ids).save_vocabulary(folder)
        # Delta's readers go by the size in the log.
        if (folder / VOCABULARY_FILE).stat().st_size != vocabulary.sizes[name]:
            resized.append(DataFile(name, sum(map(len, encoding.vocabularies.values()))))
    if resized:
        warehouse.vocabulary.commit(vocabulary.schema, resized, [])


def _drop_encoded_days(warehouse: Warehouse, encodings: list[str]) -> None:
    built = warehouse.features.snapshot().record["days"]
    if days := drop_days(warehouse.features, lambda day: built[day]["encoding"] in encodings):
        log.warning(
            "The `features` of %s to %s had lost their encoding. A run or a backfill builds them again.",
            days[0],
            days[-1],
        )


def _recover(warehouse: Warehouse, encoding_id: str, *specs: Spec) -> Encoding | None:
    vocabulary = read_parquet(warehouse.encoding_folder(encoding_id) / VOCABULARY_FILE)
    candidates = [*(spec.model_dump(mode="json") for spec in specs), *_bundled_specs(warehouse)]
    encodings = (Encoding.of_stored(spec, vocabulary) for spec in candidates)
    return next((encoding for encoding in encodings if encoding.id == encoding_id), None)


def _bundled_specs(warehouse: Warehouse) -> Iterator[dict[str, Any]]:
    seen = []
    for bundle in children(warehouse.models, "[0-9]*"):
        with suppress(DamagedFile):
            if (spec := read_description(bundle)["spec"]) not in seen:
                seen.append(spec)
                yield spec
