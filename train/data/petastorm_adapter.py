"""Petastorm's batch reader on current pyarrow, over an explicit list of row groups.

Petastorm is written against `ParquetDataset` and `ParquetDatasetPiece`, which pyarrow removed in version 15. This
module stands in for the little that it uses of them, and leaves pyarrow and NumPy as it found them.
"""

import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import islice
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.common.row_groups import RowGroup
from clickcross.features.encoding.encoded import Field, Vectors
from clickcross.features.ragged import Bag

# The type of a column of each shape. Bags and vectors have none: Petastorm takes no ragged or null lists.
DTYPES: dict[str, type] = {"order": np.int64, "label": np.int8, "id": np.int32, "number": np.float32}
# Tells which piece a result is of, since the workers finish in no fixed order.
PIECE = "piece"
NO_DIMS: Mapping[str, int] = MappingProxyType({})

_import_lock = threading.Lock()


class Piece:
    """Stands in for `ParquetDatasetPiece`: one row group, of which Petastorm's worker asks for some columns."""

    partition_keys = ()

    def __init__(
        self, index: int, row_group: RowGroup, shapes: Mapping[str, str], dims: Mapping[str, int] = NO_DIMS
    ) -> None:
        self.path = str(row_group.path)
        self._index = index
        self._row_group = row_group
        self._shapes = shapes
        self._dims = dims
        # Petastorm returns named tuples, so it needs names that are Python identifiers.
        self._stored_names = {
            f"column{position}": name for position, name in enumerate(shapes) if shapes[name] in DTYPES
        }
        self._lists: dict[str, Field] = {}

    def get_metadata(self) -> Any:
        """Returns the schema, from which Petastorm infers its Unischema."""
        types = {alias: DTYPES[self._shapes[name]] for alias, name in self._stored_names.items()}
        schema = pa.schema(
            {alias: pa.from_numpy_dtype(dtype) for alias, dtype in types.items()} | {PIECE: pa.int32()}
        )
        return SimpleNamespace(schema=SimpleNamespace(to_arrow_schema=lambda: schema))

    def read(self, columns: set[str], partitions: None) -> pa.Table:
        """Returns these columns. It also reads the bags and vectors, and keeps them for `columns_of`."""
        wanted = {alias: name for alias, name in self._stored_names.items() if alias in columns}
        bags = [name for name, shape in self._shapes.items() if shape == "bag"]
        stored = self._row_group.read([*wanted.values(), *bags, *self._dims])
        self._lists = {name: Bag.of(stored[name]) for name in bags}
        self._lists |= {name: Vectors.of(stored[name], dim) for name, dim in self._dims.items()}
        table = pa.table({alias: stored[name] for alias, name in wanted.items()})
        return table.append_column(PIECE, pa.array(np.full(len(table), self._index, np.int32)))

    def columns_of(self, result: Any) -> dict[str, Field]:
        """Returns Petastorm's result for this piece under the stored names, together with the bags and vectors."""
        return {name: getattr(result, alias) for alias, name in self._stored_names.items()} | self._lists


class _Dataset:
    """Stands in for `ParquetDataset`, and for the file system that Petastorm opens it with."""

    metadata = common_metadata = partitions = None

    def __init__(self, pieces: Sequence[Any]) -> None:
        self.pieces = pieces
        self.fs = self

    def open(self, path: str) -> str:
        return path


def import_petastorm() -> SimpleNamespace:
    """Returns Petastorm's `Reader`, `Worker` and `Pool` classes, adapted to current pyarrow."""
    with _import_lock:
        return _adapted_classes()


@cache
def _adapted_classes() -> SimpleNamespace:
    removed = {"pyarrow.filesystem": "LocalFileSystem", "pyarrow.hdfs": "HadoopFileSystem"}
    for module, class_name in removed.items():
        sys.modules[module] = ModuleType(module)
        setattr(sys.modules[module], class_name, type(class_name, (), {}))
    try:
        from petastorm import arrow_reader_worker, reader
        from petastorm.workers_pool import EmptyResultError
        from petastorm.workers_pool.thread_pool import ThreadPool, WorkerTerminationRequested
    finally:
        for module in removed:
            del sys.modules[module]
    reader.pq = arrow_reader_worker.pq = SimpleNamespace(
        ParquetDataset=lambda paths, filesystem, **_: filesystem
    )
    reader.dataset_metadata = SimpleNamespace(load_row_groups=lambda dataset: dataset.pieces)
    # The worker opens each file once more, and never uses the handle.
    arrow_reader_worker.ParquetFile = nullcontext

    class Results(arrow_reader_worker.ArrowReaderWorkerResultsQueueReader):
        def read_next(self, pool: Any, schema: Any, ngram: None) -> Any:
            # Petastorm's own goes through pandas, and keeps the GIL from the training loop for longer than a read.
            try:
                table = pool.get_results()
            except EmptyResultError:
                raise StopIteration from None
            return schema.make_namedtuple(**{name: table[name].to_numpy() for name in table.column_names})

    class Worker(arrow_reader_worker.ArrowReaderWorker):
        new_results_queue_reader = Results

        def process(self, *args: Any, **kwargs: Any) -> None:
            try:
                super().process(*args, **kwargs)
            except WorkerTerminationRequested:
                raise
            except Exception as error:
                # The reader raises it. If the pool caught it, it would also print a traceback.
                self.publish_func(error)

    class Pool(ThreadPool):
        def __init__(self, threads: int, queued_pieces: int) -> None:
            # The reader queues as many pieces as the pool has workers, and naps 10 ms whenever that queue is full.
            super().__init__(queued_pieces)
            self._threads = threads

        def start(self, *args: Any, **kwargs: Any) -> None:
            self.workers_count = self._threads
            super().start(*args, **kwargs)

    return SimpleNamespace(Reader=reader.Reader, Worker=Worker, Pool=Pool)


def open_reader(pieces: Sequence[Any], pool: Any, shuffle: bool = False) -> Any:
    """Returns a Petastorm `Reader` that yields each piece's columns as NumPy arrays."""
    petastorm = import_petastorm()
    return petastorm.Reader(
        _Dataset(pieces),
        pieces[0].path,
        reader_pool=pool,
        worker_class=petastorm.Worker,
        is_batched_reader=True,
        shuffle_row_groups=shuffle,
    )


def read_row_groups(
    row_groups: Sequence[RowGroup], shapes: Mapping[str, str], threads: int, dims: Mapping[str, int] = NO_DIMS
) -> list[dict[str, Field]]:
    """Reads the row groups on Petastorm's thread pool, and returns their columns in the order given.

    Args:
        shapes: The stored name and the shape of each column to read.
        dims: The length of the vectors in each column of that shape.
    """
    if not row_groups:
        return []
    pieces = [Piece(index, row_group, shapes, dims) for index, row_group in enumerate(row_groups)]
    pool = import_petastorm().Pool(min(threads, len(pieces)), len(pieces))
    with open_reader(pieces, pool) as reader:
        # Asking for one result more could wait 0.1 s to learn that there is none.
        results = {getattr(result, PIECE)[0]: result for result in islice(reader, len(pieces))}
    return [pieces[index].columns_of(results[index]) for index in sorted(results)]


def empty_column(shape: str, dim: int = 0) -> Field:
    """Returns a column of this shape with no rows. `dim` is the length of its vectors."""
    if shape == "vector":
        return Vectors(np.empty((0, dim), np.float32))
    if shape == "bag":
        return Bag(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))
    return np.empty(0, DTYPES[shape])
