"""Rows that moved between log files, as when files are renamed, merged or split.

The new file, the target, takes them from the vanished file, the source. The source keeps its other rows.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from clickcross.common.parquet import read_footer, read_parquet
from clickcross.etl.ingest.dedup.redelivered_files import Redeliveries
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, FileStats
from clickcross.etl.ingest.load.due_files import DueFile
from clickcross.etl.ingest.load.fragments import stored_fragment
from clickcross.etl.ingest.load.stored_rows import StoredRows
from clickcross.etl.ingest.rejoin_policy import RejoinPolicy
from clickcross.etl.ingest.row_keys.files import RowMatches, keys_among, match_rows
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.storage.warehouse import Warehouse

# Takes the keys of some rows of old files and of new ones, and returns the files with keys of just those rows that
# leave out the further labels.
IndexWithoutLabels = Callable[[Mapping[str, FileStats], Mapping[str, FileStats]], Mapping[str, Delivery]]


class MovePlan(NamedTuple):
    """What a commit must do so that moved rows count once."""

    # The vanished files that lose rows.
    sources: set[str]
    # The rows that stay, for each source that does not lose all.
    remainders: list[DueFile]
    # For a source and a target: files of `row` and `new_row`, for the rows that keep their stored values.
    carried: dict[tuple[str, str], list[Path]]
    # Each source and target where the target has all the source's rows, unchanged.
    absorbed: list[tuple[str, str]]


class MovePlanner:
    """Matches moved rows one by one. `removed` files keep no row, since their source table has dropped them."""

    def __init__(
        self,
        warehouse: Warehouse,
        record: Deliveries,
        policy: RejoinPolicy,
        removed: Collection[str],
        scratch: Path,
        index_without_labels: IndexWithoutLabels | None = None,
    ) -> None:
        self._index_without_labels = index_without_labels
        self._warehouse = warehouse
        self._record = record
        self._policy = policy
        self._removed = removed
        self._scratch = scratch

    def plan(
        self, redeliveries: Sequence[Redeliveries], new: Mapping[str, Delivery], forced: Collection[str]
    ) -> MovePlan:
        """Plans the moves into the `new` files. A `forced` file takes nothing from its own earlier version."""
        old = self._record.files
        moves = MovePlan(sources=set(), remainders=[], carried={}, absorbed=[])
        # A file that is read again succeeds itself.
        successors = {name: name for name in new if name in old and old[name].keys and name not in forced}
        for found in redeliveries:
            successors |= found.renamed
            moves.sources.update(found.renamed, found.sources)
            self._plan_partial_moves(moves, found)
        for source, target in successors.items():
            if self._policy.keeps_stored_values(old[source]) and old[source].keys:
                moves.carried.update(self._match_rows({source: old[source]}, {target: new[target]}).row_maps)
            if new[target].has_rows_of(old[source]) and self._stays_unchanged(source):
                moves.absorbed.append((source, target))
        return moves

    def _plan_partial_moves(self, moves: MovePlan, found: Redeliveries) -> None:
        """Adds the sources that were not simply renamed."""
        old = self._record.files
        matches = self._match_rows(found.sources, found.targets)
        # The others were matched on shared columns, by keys that are not stored.
        by_stored_keys = {name for name, delivery in found.sources.items() if delivery.keys == old[name].keys}
        for (source, target), row_maps in matches.row_maps.items():
            if self._policy.keeps_stored_values(old[source]) and not found.ignores_labels:
                moves.carried[source, target] = row_maps
            moved_rows = sum(read_footer(path).num_rows for path in row_maps)
            if (
                source in by_stored_keys
                and moved_rows == old[source].keyed_rows
                and self._stays_unchanged(source)
            ):
                moves.absorbed.append((source, target))
        matches.unmatched.update(self._without_relabelled_rows(found, matches))
        for source, unmatched in matches.unmatched.items():
            if unmatched.keys and source not in self._removed and not self._is_truncated_row(source, matches):
                moves.remainders.append(self._remainder(source, unmatched, source in by_stored_keys))

    def _without_relabelled_rows(self, found: Redeliveries, matches: RowMatches) -> dict[str, FileStats]:
        """Returns the unmatched rows of sources, less those that a target has with other values of further labels."""
        left = {
            name: rows for name, rows in matches.unmatched.items() if rows.keys and name not in self._removed
        }
        if not (left and self._index_without_labels) or found.ignores_labels:
            return {}
        unclaimed = self._match_rows(found.targets, found.sources).unmatched
        if not (added := {name: rows for name, rows in unclaimed.items() if rows.keys}):
            return {}
        indexed = self._index_without_labels(left, added)
        still_left = self._match_rows(
            *({name: indexed[name] for name in side} for side in (left, added))
        ).unmatched
        return {
            name: keys_among(self._warehouse.row_keys, left[name], rows)
            for name, rows in still_left.items()
            if rows.keyed_rows < indexed[name].keyed_rows
        }

    def _stays_unchanged(self, name: str) -> bool:
        """Returns whether a file's rows will have the same values after they move."""
        delivery = self._record.files[name]
        return self._policy.keeps_stored_values(delivery) or self._policy.gives_same_rows(delivery)

    def _match_rows(self, old: Mapping[str, Delivery], new: Mapping[str, Delivery]) -> RowMatches:
        if not (old and new):
            unmatched = {
                name: FileStats(name=name, keys=delivery.keys, signature=delivery.signature)
                for name, delivery in old.items()
            }
            return RowMatches(unmatched, {})
        old_keys = {name: delivery.keys for name, delivery in old.items()}
        new_keys = {name: delivery.keys for name, delivery in new.items()}
        return match_rows(self._warehouse.row_keys, old_keys, new_keys, self._scratch)

    def _remainder(self, name: str, unmatched: FileStats, by_stored_keys: bool) -> DueFile:
        """Returns a due file that writes a source's unmatched rows again, from `events`."""
        previous = self._record.files[name]
        selection = [self._warehouse.row_keys / key_file.path for key_file in unmatched.keys]
        rows = StoredRows.of(self._warehouse.events.snapshot(), self._record, name, selection)
        remainder = previous.model_copy(update={"days": {}, "duplicates": Counter(), "absorbed": {}})
        remainder.content = remainder.dateless_signature = 0
        remainder.keys = unmatched.keys if by_stored_keys else []
        remainder.signature = unmatched.signature if by_stored_keys else 0
        file = SourceFile(name, Path(name), previous.size, 0, previous.path_date, {})
        return DueFile(file, remainder, [stored_fragment(rows, previous)])

    def _is_truncated_row(self, name: str, matches: RowMatches) -> bool:
        """Returns whether the only unmatched row is the file's last, which was read while it was being written."""
        unmatched = matches.unmatched[name]
        if unmatched.keyed_rows != 1 or self._record.files[name].ends_whole:
            return False
        (row,) = read_parquet(self._warehouse.row_keys / unmatched.keys[0].path)["row"].to_pylist()
        row_maps = [
            path for (source, _), paths in matches.row_maps.items() if source == name for path in paths
        ]
        return bool(row_maps) and all(read_parquet(path)["row"].to_numpy().max() < row for path in row_maps)
