"""How ranks share tables in a step: rows come from their owners, and summed gradients go back.

A step makes three all-to-alls, however many tables and micro-batches it has: ids, rows, and gradients. The last one
runs beside the all-reduce of the dense gradients, which takes those of the replicated tables along.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

from clickcross.train.backends import backend_for
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.optim.sparse_adagrad import RowAdagrad

# For each table, the rows that one micro-batch looks up.
Lookups = dict[str, torch.Tensor]


class RowSource(Protocol):
    """Where a micro-batch gets its rows, and leaves their gradients."""

    def lookup(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns a copy of these rows."""

    def add(self, rows: torch.Tensor, grads: torch.Tensor) -> None:
        """Adds gradients for the next step. A row may repeat."""


class TableExchange:
    """Gives a step its rows and applies its gradients, on a rank that is alone. Subclasses do so among several.

    Attributes:
        sources: Each table's source for the lookups that `fetch` returned.
    """

    def __init__(self, optimizers: Mapping[str, RowAdagrad]) -> None:
        self.sources: Mapping[str, RowSource] = optimizers

    def fetch(self, lookups: Iterable[Lookups]) -> Iterable[Lookups]:
        """Readies the rows of a batch's micro-batches, and returns their numbers in `sources`.

        Every rank must call it once for each batch.
        """
        return lookups

    def sum_gradients(self, dense_grads: list[torch.Tensor]) -> list[torch.Tensor]:
        """Gives each table's optimizer all ranks' gradients for its rows, and returns the dense ones' sums."""
        return dense_grads

    def in_step[Item](self, batches: Iterable[Item]) -> Iterator[Item]:
        """Yields the batches of a pass that only fetches. A rank that has fewer then serves the others' rows."""
        return iter(batches)


class DistributedExchange(TableExchange):
    """The exchange among several ranks. Each optimizer holds a whole table, or its rank's shard of one."""

    def __init__(
        self, optimizers: Mapping[str, RowAdagrad], sharded_rows: Mapping[str, int], group: ProcessGroup
    ) -> None:
        """`sharded_rows` has the size of each sharded table."""
        self._group = group
        self._sharded = {
            name: _ShardedTable(optimizers[name], rows, group.size) for name, rows in sharded_rows.items()
        }
        replicated = {
            name: _ReplicatedTable(optimizers[name]) for name in optimizers if name not in sharded_rows
        }
        self._replicated = list(replicated.values())
        self.sources = {**self._sharded, **replicated}

    def fetch(self, lookups: Iterable[Lookups]) -> Iterable[Lookups]:
        if not (tables := list(self._sharded.values())):
            return lookups
        lookups = [dict(rows) for rows in lookups]
        requests = []
        for name, table in self._sharded.items():
            slots, ids_by_owner = table.request([rows[name] for rows in lookups])
            requests.append(ids_by_owner)
            for rows, micro_batch_slots in zip(lookups, slots, strict=True):
                rows[name] = micro_batch_slots
        answers = [table.answer(ids) for table, ids in zip(tables, self._send_ids(requests), strict=True)]
        received = self._send(answers, [table.asked_numbers for table in tables])
        for table, vectors in zip(tables, received, strict=True):
            table.vectors = vectors.view(-1, table.width)
        return lookups

    def sum_gradients(self, dense_grads: list[torch.Tensor]) -> list[torch.Tensor]:
        summed = [*dense_grads, *(part for table in self._replicated for part in table.pending)]
        flat = torch.cat([part.reshape(-1) for part in summed])
        if tables := list(self._sharded.values()):
            sums = [table.sums_by_owner() for table in tables]
            received = self._send(sums, [table.answered_numbers for table in tables], flat)
            for table, grads in zip(tables, received, strict=True):
                table.apply(grads.view(-1, table.width))
        else:
            self._group.all_reduce(flat)
        parts = flat.split([part.numel() for part in summed])
        totals = (total.view(part.shape) for total, part in zip(parts, summed, strict=True))
        dense_grads = [next(totals) for _ in dense_grads]
        for replica in self._replicated:
            replica.apply(next(totals), next(totals))
        return dense_grads

    def in_step[Item](self, batches: Iterable[Item]) -> Iterator[Item]:
        for batch in batches:
            if self._sharded:
                self._group.any(True)
            yield batch
        while self._sharded and self._group.any(False):
            self.fetch([])

    def _send_ids(self, requests: Sequence[Sequence[torch.Tensor]]) -> list[Sequence[torch.Tensor]]:
        """Sends ids [table][owner], and returns those that came: [table][rank]. Their counts go in front."""
        by_owner = list(zip(*requests, strict=True))
        counts = requests[0][0].new_tensor([list(map(len, ids)) for ids in by_owner])
        messages = self._group.all_to_all([[head, *ids] for head, ids in zip(counts, by_owner, strict=True)])
        tables = len(requests)
        lengths = torch.stack([message[:tables] for message in messages]).tolist()
        by_rank = [message[tables:].split(sizes) for message, sizes in zip(messages, lengths, strict=True)]
        return list(zip(*by_rank, strict=True))

    def _send(
        self,
        parts: Sequence[Sequence[torch.Tensor]],
        expected: Sequence[Sequence[int]],
        summed: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """Sends flat parts [table][rank], given the lengths of those to come. Returns each table's, joined."""
        lengths = list(zip(*expected, strict=True))
        messages = self._group.all_to_all(list(zip(*parts, strict=True)), list(map(sum, lengths)), summed)
        by_rank = [message.split(list(sizes)) for message, sizes in zip(messages, lengths, strict=True)]
        return [torch.cat(of_table) for of_table in zip(*by_rank, strict=True)]


class _ShardedTable:
    """One step's use of a sharded table. A slot is a row's place among the distinct rows that this rank asked for.

    Attributes:
        vectors: The row in each slot.
        asked_numbers: How many numbers this rank gets from each owner.
        answered_numbers: How many it sends to each rank.
    """

    def __init__(self, optimizer: RowAdagrad, rows: int, ranks: int) -> None:
        self.width = optimizer.weight.shape[1]
        self.vectors = optimizer.weight[:0]
        self.asked_numbers: list[int] = []
        self.answered_numbers: list[int] = []
        self._optimizer = optimizer
        self._backend = backend_for(optimizer.weight.device)
        self._lookup = self._backend.inference_lookup()
        self._rows = rows
        self._ranks = ranks
        self._no_rows = self._answered = optimizer.weight.new_empty(0, dtype=torch.int32)
        self._sums = self.vectors

    def request(self, lookups: list[torch.Tensor]) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """Returns each lookup's slots; and for each owner, the distinct rows to ask for, as it numbers them."""
        rows = lookups[0] if len(lookups) == 1 else torch.cat([self._no_rows, *lookups])
        distinct, slots, counts = self._backend.distinct_rows(rows, self._rows, self._ranks)
        self.asked_numbers = [count * self.width for count in counts]
        self._sums = self.vectors.new_zeros(len(distinct), self.width)
        return slots.split(list(map(len, lookups))) if lookups else [], distinct.split(counts)

    def answer(self, requests: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns, flat, the rows of this rank's shard that each rank asked for."""
        self._answered = torch.cat(list(requests))
        self.answered_numbers = [len(rows) * self.width for rows in requests]
        return self._optimizer.lookup(self._answered).view(-1).split(self.answered_numbers)

    def lookup(self, rows: torch.Tensor) -> torch.Tensor:
        return self._lookup(self.vectors, rows)

    def add(self, rows: torch.Tensor, grads: torch.Tensor) -> None:
        self._backend.add_to_rows(self._sums, rows, grads)

    def sums_by_owner(self) -> Sequence[torch.Tensor]:
        """Returns, flat, the summed gradients of each owner's rows."""
        return self._sums.view(-1).split(self.asked_numbers)

    def apply(self, grads: torch.Tensor) -> None:
        """Gives the optimizer the gradients of the rows that `answer` returned, in order of rank."""
        self._optimizer.add(self._answered, grads)


class _ReplicatedTable:
    """One step's use of a table that every rank holds.

    Attributes:
        pending: Each row's summed gradient, and whether it was looked up. Even with no gradient it then pays its L2.
    """

    def __init__(self, optimizer: RowAdagrad) -> None:
        weight = optimizer.weight
        self.pending = torch.zeros_like(weight), weight.new_zeros(len(weight))
        self._optimizer = optimizer
        self._backend = backend_for(weight.device)

    def lookup(self, rows: torch.Tensor) -> torch.Tensor:
        return self._optimizer.lookup(rows)

    def add(self, rows: torch.Tensor, grads: torch.Tensor) -> None:
        sums, is_touched = self.pending
        self._backend.add_to_rows(sums, rows, grads)
        is_touched.index_fill_(0, rows.long(), 1)

    def apply(self, sums: torch.Tensor, touches: torch.Tensor) -> None:
        """Gives the optimizer all ranks' sum of `pending`, and empties it."""
        rows = touches.nonzero()[:, 0]
        self._optimizer.add(rows.int(), sums[rows])
        for part in self.pending:
            part.zero_()
