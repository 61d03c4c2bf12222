"""The stream as a torch dataset, for users' own training loops."""

from collections.abc import Iterator, Mapping

import torch
from torch.utils.data import IterableDataset, get_worker_info

from clickcross.train.data.batch import Batch
from clickcross.train.data.selection import Selection
from clickcross.train.data.stream import Stream, StreamOptions


class BatchDataset(IterableDataset[Batch]):
    """One rank's shuffled batches. Every rank has equally many, and together they hold each row once.

    It yields whole batches, so give a `DataLoader` `batch_size=None`. The loader's workers take turns at the blocks.

    Attributes:
        sizes: Each field's number of ids.
        shapes: Whether each field is an "id", a "number", a "bag" or a "vector".
        rows: The rows of all ranks together.
    """

    def __init__(
        self, selection: Selection, options: StreamOptions, seed: int, rank: int, ranks: int
    ) -> None:
        self.sizes: Mapping[str, int] = options.fields.sizes
        self.shapes = {name: shape for name, (shape, _) in options.fields.layout.items()}
        self.rows = selection.rows
        self._selection = selection
        self._options = options
        self._seed = seed
        self._rank = rank
        self._ranks = ranks
        # In shared memory, so that `set_epoch` reaches a loader's persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffle of the passes that follow. Call it with the same number on every rank."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        """Returns the number of batches in this epoch."""
        return self._stream().steps

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        which = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        for block in self._stream().blocks(which):
            for batch in block.batches:
                # A view would keep its whole block alive, and a worker would send all of it.
                yield batch.map(torch.clone)

    def _stream(self) -> Stream:
        return Stream(self._selection, self._options, (self._seed, int(self._epoch)), self._rank, self._ranks)
