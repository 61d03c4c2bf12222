"""Petastorm on today's pyarrow, over an explicit list of row groups.

Petastorm is written against pyarrow's legacy dataset classes, removed in version 15. This module stands in
for the little that it uses of them, and leaves pyarrow and NumPy as it found them.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.features.columns import find_column
from clickcross.features.rowgroups import RowGroup


class _Piece:
    """One row group, posing as a whole file. Petastorm needs names that are identifiers, so columns are numbered."""

    partition_keys = ()

    def __init__(self, group: RowGroup, columns: Sequence[str]) -> None:
        self.path, self._group, self._columns = group.path, group, columns

    def get_metadata(self) -> Any:
        stored = pq.read_schema(self.path)
        types = [stored.field(find_column(name, stored.names)).type for name in self._columns]
        schema = pa.schema([(f"f{at}", kind) for at, kind in enumerate(types)])
        return SimpleNamespace(schema=SimpleNamespace(to_arrow_schema=lambda: schema))

    def read(self, columns: set[str], partitions: None) -> pa.Table:
        read = self._group.read(self._columns)
        return pa.table(
            {f"f{at}": read[name] for at, name in enumerate(self._columns) if f"f{at}" in columns}
        )


class _Dataset:
    """What Petastorm is given as its file system, and gets back when it opens the dataset."""

    metadata = common_metadata = partitions = None

    def __init__(self, pieces: list[_Piece]) -> None:
        self.pieces, self.fs = pieces, self

    def open(self, path: str) -> str:
        return path


@cache
def _petastorm() -> SimpleNamespace:
    removed = {"pyarrow.filesystem": "LocalFileSystem", "pyarrow.hdfs": "HadoopFileSystem"}
    for module, class_name in removed.items():
        sys.modules[module] = ModuleType(module)
        setattr(sys.modules[module], class_name, type(class_name, (), {}))
    try:
        from petastorm import arrow_reader_worker, reader
        from petastorm.workers_pool.dummy_pool import DummyPool
    finally:
        for module in removed:
            del sys.modules[module]
    reader.pq = arrow_reader_worker.pq = SimpleNamespace(
        ParquetDataset=lambda paths, filesystem, **_: filesystem
    )
    reader.dataset_metadata = SimpleNamespace(load_row_groups=lambda dataset: dataset.pieces)
    # The worker opens each file once more, and never uses the handle.
    arrow_reader_worker.ParquetFile = nullcontext
    return SimpleNamespace(Reader=reader.Reader, Worker=arrow_reader_worker.ArrowReaderWorker, Pool=DummyPool)


def read_row_groups(groups: Sequence[RowGroup], columns: Sequence[str]) -> Iterator[tuple[np.ndarray, ...]]:
    """Each row group's columns, in the order given, through Petastorm's batch reader."""
    if not groups:
        return
    petastorm = _petastorm()
    # The in-thread pool is the one that keeps order. It naps when it outruns Petastorm's ventilator,
    # whose queue is as long as the pool has workers: so let that queue take everything first.
    pool = petastorm.Pool()
    pool.workers_count = len(groups)
    with petastorm.Reader(
        _Dataset([_Piece(group, columns) for group in groups]),
        groups[0].path,
        reader_pool=pool,
        worker_class=petastorm.Worker,
        is_batched_reader=True,
        shuffle_row_groups=False,
    ) as reader:
        while not reader.ventilator.completed():
            time.sleep(0.001)
        for batch in reader:
            yield tuple(getattr(batch, f"f{at}") for at in range(len(columns)))
