"""Which rank holds which rows of a table. Nothing here is slow to import."""

from typing import NamedTuple

# Up to this size, summing a table's whole gradient with the dense weights' costs less than asking for its rows.
MAX_REPLICATED_BYTES = 1 << 20


class Shard(NamedTuple):
    """The rows `rank`, `rank + ranks`, ... of a table.

    Ids are in order of frequency, so dealing them out in turn gives every rank as many of the busy ones.
    """

    rank: int = 0
    ranks: int = 1

    def for_table(self, rows: int, dim: int) -> "Shard":
        """Returns this shard if a table of this shape is large, and otherwise `WHOLE`: the table is replicated."""
        return self if 4 * rows * dim > MAX_REPLICATED_BYTES else WHOLE

    def count(self, rows: int) -> int:
        """Returns how many of a table's first `rows` rows the shard holds."""
        return (rows - self.rank + self.ranks - 1) // self.ranks

    def local(self, rows: slice) -> slice:
        """Returns where the shard keeps its part of a run of the table's rows."""
        return slice(self.count(rows.start), self.count(rows.stop))

    def within(self, start: int) -> slice:
        """Returns what picks the shard's part out of a run of the table's rows that begins at `start`."""
        return slice((self.rank - start) % self.ranks, None, self.ranks)

    def first_shared_row(self, other: "Shard") -> int | None:
        """Returns the first row that both shards hold, if any. The others follow every lcm of their `ranks`."""
        rows = range(self.rank, self.ranks * other.ranks, self.ranks)
        return next((row for row in rows if row % other.ranks == other.rank), None)


WHOLE = Shard()
