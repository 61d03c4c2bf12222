"""The peers of the stream: Petastorm's own loaders, on the stand-ins that it needs with today's pyarrow."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.speed.measuring import seconds_of
from clickcross import jobs
from clickcross.train.data.petastorm_adapter import import_petastorm, open_reader

QUEUE_ROWS = 100_000


class _Piece:
    """A row group of any Parquet file, such as Spark ML's. A named tuple's fields cannot start with an underscore."""

    partition_keys = ()

    def __init__(self, path: Path, metadata: pq.FileMetaData, position: int, columns: Sequence[str]) -> None:
        self.path = str(path)
        self._metadata = metadata
        self._position = position
        self._columns = columns

    def get_metadata(self) -> Any:
        stored = self._metadata.schema.to_arrow_schema()
        schema = pa.schema([(name.lstrip("_"), stored.field(name).type) for name in self._columns])
        return SimpleNamespace(schema=SimpleNamespace(to_arrow_schema=lambda: schema))

    def read(self, columns: set[str], partitions: None) -> pa.Table:
        file = pq.ParquetFile(self.path, metadata=self._metadata)
        rows = file.read_row_group(self._position, self._columns)
        return rows.rename_columns([name.lstrip("_") for name in self._columns])


def loader(kind: str, folder: Path, columns: Sequence[str], batch_size: int) -> Any:
    """Returns Petastorm's loader of this class name over the folder's Parquet files."""
    import_petastorm()
    from petastorm import pytorch
    from petastorm.workers_pool.thread_pool import ThreadPool

    footers = {path: pq.read_metadata(path) for path in sorted(folder.rglob("*.parquet"))}
    pieces = [
        _Piece(path, footer, position, columns)
        for path, footer in footers.items()
        for position in range(footer.num_row_groups)
    ]
    reader = open_reader(pieces, ThreadPool(2), shuffle=True)
    return getattr(pytorch, kind)(reader, batch_size, shuffling_queue_capacity=QUEUE_ROWS)


def stream(config: Path, batch_size: int) -> float:
    """Returns the rows a second of `BatchedDataLoader` with a shuffling queue."""
    columns = ["_label", *jobs.load_config(config).fields]
    rows = []
    opened = partial(
        loader, "BatchedDataLoader", config.with_name("warehouse") / "features", columns, batch_size
    )
    with opened() as batches:
        next(iter(batches))
    with opened() as batches:
        seconds = seconds_of(lambda: rows.extend(len(batch["label"]) for batch in batches))
    return sum(rows) / seconds
