"""One commit of ingest: stages some files, holds the bad ones, and moves the rows that were ingested before."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

from clickcross.common.columns import match_column
from clickcross.common.errors import DamagedFile, InputError
from clickcross.common.fingerprint import fingerprint
from clickcross.common.parquet import schema_as_text
from clickcross.etl.freshness import FORCED
from clickcross.etl.ingest.commit import commit_events
from clickcross.etl.ingest.dedup.indexing import index_on_shared_columns, index_stored_rows
from clickcross.etl.ingest.dedup.moved_rows import MovePlan, MovePlanner
from clickcross.etl.ingest.dedup.redelivered_files import (
    Redeliveries,
    find_redeliveries,
    maybe_reformatted_files,
    maybe_relabelled_files,
    same_day_files,
)
from clickcross.etl.ingest.dedup.unique_ids import skip_duplicate_ids
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, FileStats, Hold, IngestedFiles
from clickcross.etl.ingest.held_files import (
    HoldReason,
    corrupt_file_reason,
    data_loss_reason,
    duplicate_file_reason,
)
from clickcross.etl.ingest.load.corrupt_files import CorruptFile, CorruptFilesError
from clickcross.etl.ingest.load.due_files import DueFile, open_due_files, require_columns, require_same_width
from clickcross.etl.ingest.load.fragments import stored_fragment
from clickcross.etl.ingest.load.staging import StagedEvents, stage_events
from clickcross.etl.ingest.load.stored_rows import StoredRows
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.plan import REMOVED, UNCOVERED, PlannedFile, delivery_of, inputs_fingerprint
from clickcross.etl.ingest.rejoin_policy import RejoinPolicy
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.ingest.sources.table_copies import copy_table_files
from clickcross.etl.ingest.sql_step.inputs import QueryInputWriter
from clickcross.etl.ingest.sql_step.query import run_sql_step
from clickcross.etl.ingest.sql_step.schemas import common_schema
from clickcross.etl.spark.session import spark_context
from clickcross.etl.storage.warehouse import Warehouse


class IngestTransaction:
    """Takes some due files through one commit to `events`.

    Attributes:
        after: The record as the commit will leave it, except for the entries of the staged files.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        logs: LogConfig,
        before: Deliveries,
        planned: Sequence[PlannedFile],
        listed: Sequence[SourceFile],
    ) -> None:
        self._warehouse = warehouse
        self._logs = logs
        self._source = logs.source
        self._before = before
        self.after = before.draft()
        self._freshness = {entry.file.name: entry.freshness for entry in planned}
        self._versions = {file.name: file.version for file in listed}
        self._removed = [
            name
            for name, freshness in self._freshness.items()
            if freshness == REMOVED and name in before.files
        ]
        # The files to commit. One that is held, or stays retracted, is taken out.
        self._pending: dict[str, SourceFile] = {}

    def commit(self, files: Sequence[SourceFile]) -> Deliveries:
        """Ingests these files, less those that must be held, and returns the new record."""
        with self._warehouse.scratch() as scratch:
            self._pending = {
                file.name: file for file in copy_table_files(files, scratch, self._source.timezone)
            }
            staged = self._stage_good_files(scratch)
        self._drop_removed_files(files)
        for name in self._pending:
            self.after.holds.pop(name, None)
        if self._pending:
            self.after.timezone = self._source.timezone
        return commit_events(self._warehouse, self._before, self.after, staged)

    def _stage_good_files(self, scratch: Path) -> StagedEvents:
        """Stages the pending files, again whenever one is taken out: its rows may be among those written."""
        errors = list[CorruptFilesError]()
        staged = None
        while staged is None:
            try:
                staged = self._try_staging(scratch)
            except CorruptFilesError as error:
                errors.append(error)
                for corrupt in error.files:
                    self._hold_corrupt_file(corrupt)
        if errors and not (self._before.files or self._pending):
            # Nothing has ever been read with this config, so the config is the likelier fault.
            raise InputError(str(errors[0]))
        return staged

    def _try_staging(self, scratch: Path) -> StagedEvents | None:
        """Stages the pending files. Returns None if one of them then had to be taken out."""
        if self._source.sql and self._pending:
            # Before any task, which would start a JVM that is tuned only to schedule.
            spark_context(runs_sql=True)
        due = open_due_files(list(self._pending.values()), self._logs, self._before.columns)
        require_same_width(self._before, due, self._source)
        staged = self._stage(due, scratch)
        redeliveries = self._find_redeliveries(staged)
        self._screen_redelivered_files(staged, redeliveries)
        if self._pending.keys() != staged.deliveries.keys():
            return None
        staged = self._move_known_rows(due, staged, redeliveries, scratch)
        if self._source.sql:
            self._record_query_schema(due, staged)
        return staged

    def _stage(
        self,
        due: Sequence[DueFile],
        scratch: Path,
        stored: Sequence[DueFile] = (),
        moved: Collection[str] = (),
    ) -> StagedEvents:
        """Runs the SQL step, drops repeated ids, and writes the rows as uncommitted files of `events`.

        Args:
            stored: Rows from `events` to write again, for due files or others. They skip the SQL step.
            moved: The files whose rows this commit removes.
        """
        warehouse = self._warehouse
        if self._source.sql:
            input_writer = QueryInputWriter(
                self._source, warehouse.rejects, warehouse.row_keys, scratch, warehouse.forgotten()
            )
            due = run_sql_step(due, self._logs, input_writer)
        # Rows that were ingested first come first, and so win against their duplicates.
        by_name = {due_file.name: due_file for due_file in stored}
        for due_file in due:
            carried = by_name.pop(due_file.name, None)
            carried_fragments = carried.fragments if carried else []
            by_name[due_file.name] = due_file._replace(fragments=[*due_file.fragments, *carried_fragments])
        due = list(by_name.values())
        require_columns(self._before, due, self._logs)
        if self._source.unique:
            replaced = [*self._removed, *moved, *by_name]
            due = skip_duplicate_ids(due, self._source, warehouse.events, replaced, scratch)
        return stage_events(warehouse, self._logs, self._before, due)

    def _record_query_schema(self, due: Sequence[DueFile], staged: StagedEvents) -> None:
        """Records the newest file's types, so that `score` gives the query the same ones from any format."""
        newest = self._before.files.newest_order
        for due_file in due:
            if due_file.fragments and (order := staged.deliveries[due_file.name].newest_order) >= newest:
                newest = order
                self.after.query_schema = schema_as_text(common_schema([due_file.fragments[0].log]))

    def _drop_removed_files(self, files: Sequence[SourceFile]) -> None:
        """Drops the files that their source table has removed, unless their rows may be in a held file."""
        held = self.after.holds.keys() - self._pending.keys()
        held_days = {str(file.day) for file in files if file.table and file.name in held}
        for name in self._removed:
            if name in self.after.files and str(self.after.files[name].day) not in held_days:
                del self.after.files[name]

    # Finding re-delivered rows

    def _find_redeliveries(self, staged: StagedEvents) -> list[Redeliveries]:
        """Compares the staged files with the known ones: by stored keys, on shared columns, then without labels."""
        new = staged.deliveries
        known = ChainMap(dict(self.after.retracted), self.after.files.copy())
        present = self._present_files()
        compare = partial(
            find_redeliveries, self._warehouse.row_keys, present=present, has_ids=bool(self._source.unique)
        )
        self._add_missing_keys(new)
        try:
            found = compare(self.after, new)
        except DamagedFile as error:
            for name, delivery in known.items():
                if any(key_file.path == error.path.name for key_file in delivery.keys):
                    # `_add_missing_keys` makes them again.
                    self.after.editable(name, is_retracted=name in self.after.retracted).keys = []
                    return self._find_redeliveries(staged)
            raise

        def compare_rekeyed(
            old_names: list[str], new_names: list[str], ignored: Sequence[str] = ()
        ) -> Redeliveries:
            rekeyed = index_on_shared_columns(
                self._warehouse, self._source, self.after, staged, old_names, new_names, ignored
            )
            # A file that was admitted before is not held for the same rows.
            admitted = [name for name in new_names if name in known and new[name].has_rows_of(known[name])]
            old = Deliveries(
                files=IngestedFiles({name: rekeyed[name] for name in [*old_names, *admitted]}),
                holds=self.after.holds,
            )
            return replace(
                compare(old, {name: rekeyed[name] for name in new_names}), ignores_labels=bool(ignored)
            )

        results = [found]
        if found.retracted or found.duplicates:
            return results
        old_names, new_names = maybe_reformatted_files(self.after, new, found)
        if old_names:
            results.append(compare_rekeyed(old_names, new_names))
        if labels := list(
            filter(None, (match_column(name, staged.columns) for name in self._logs.label_columns))
        ):
            old_names, new_names = maybe_relabelled_files(self.after, new, results, present, labels)
            if new_names:
                results.append(compare_rekeyed(old_names, new_names, labels))
        return results

    def _present_files(self) -> set[str]:
        """Returns the ingested and the retracted files that are listed, and have not changed since."""
        versions = self.after.files.versions()
        versions |= {name: delivery.version for name, delivery in self.after.retracted.items()}
        return {name for name, version in versions.items() if self._versions.get(name) == version}

    def _add_missing_keys(self, new: dict[str, Delivery]) -> None:
        """Gives row keys to the files of the same days that have none, as in format 1."""
        old = self.after.files
        candidates = same_day_files(new, old) if new else {}
        unkeyed = [name for name in candidates if old[name].rows and not old[name].keys]
        for name in unkeyed:
            self.after.editable(name)
        if not self._source.sql:
            index_stored_rows(self._warehouse, self._source, self.after, unkeyed)
        for previous in (old[name] for name in unkeyed if not old[name].keys):
            for current in new.values():
                if current.has_rows_of(previous):
                    previous.keys = current.keys
                    previous.signature = current.signature

    # Moving rows to the files that now have them

    def _move_known_rows(
        self,
        due: Sequence[DueFile],
        staged: StagedEvents,
        redeliveries: Sequence[Redeliveries],
        scratch: Path,
    ) -> StagedEvents:
        """Takes the staged rows away from the vanished files that had them, so that they count once."""
        policy = RejoinPolicy(self._before, self._source, self._logs.tables)
        index = (
            partial(self._index_without_labels, due, staged, scratch) if self._logs.label_columns else None
        )
        planner = MovePlanner(self._warehouse, self.after, policy, self._removed, scratch, index)
        forced = [name for name in self._pending if self._freshness[name] == FORCED]
        moves = planner.plan(redeliveries, staged.deliveries, forced)
        self._adopt_uncovered_files(moves.sources)
        if moves.carried or moves.remainders or (moves.sources and self._source.unique):
            staged = self._stage_with_stored_rows(due, moves, scratch)
        for source, target in moves.absorbed:
            staged.deliveries[target].absorb(self.after.files[source])
        for source in moves.sources:
            del self.after.files[source]
        return staged

    def _index_without_labels(
        self,
        due: Sequence[DueFile],
        staged: StagedEvents,
        scratch: Path,
        old: Mapping[str, FileStats],
        new: Mapping[str, FileStats],
    ) -> dict[str, Delivery]:
        """See `IndexWithoutLabels`."""
        if self._source.unique:
            # The new rows were left out, as duplicates of the old ones.
            staged = self._stage(due, scratch, moved=list(old))
        return index_on_shared_columns(
            self._warehouse,
            self._source,
            self.after,
            staged,
            list(old),
            list(new),
            self._logs.label_columns,
            {**old, **new},
        )

    def _stage_with_stored_rows(self, due: Sequence[DueFile], moves: MovePlan, scratch: Path) -> StagedEvents:
        """Stages again, taking the carried rows from `events`, so that they meet no newer side table."""
        events = self._warehouse.events.snapshot()
        by_name = {due_file.name: due_file for due_file in due}
        carried: dict[str, DueFile] = {}
        for (source, target), row_maps in moves.carried.items():
            due_file = by_name[target]._replace(withheld=[*by_name[target].withheld, *row_maps])
            by_name[target] = due_file
            for name, table in self._logs.tables.on(due_file.file.day).items():
                if not table.is_dated:
                    due_file.delivery.tables[name] = self.after.files[source].tables[name]
            fragment = stored_fragment(StoredRows.of(events, self.after, source, row_maps), due_file.delivery)
            carried.setdefault(target, due_file._replace(fragments=[])).fragments.append(fragment)
        stored = [*moves.remainders, *carried.values()]
        staged = self._stage(list(by_name.values()), scratch, stored, moves.sources)
        for name in carried:
            delivery = staged.deliveries[name]
            left_out = (delivery.duplicates + delivery.expired).total()
            delivery.filtered = delivery.keyed_rows - delivery.rows - left_out
        return staged

    def _adopt_uncovered_files(self, moved: Collection[str]) -> None:
        """Keeps the rows of files outside source.path, if a moved file shows that these are the same logs."""
        uncovered = [
            name
            for name, freshness in self._freshness.items()
            if freshness == UNCOVERED and name in self.after.files and not self.after.files[name].adopted
        ]
        if uncovered and set(uncovered).isdisjoint(moved):
            raise InputError(
                f"The warehouse holds rows of {uncovered[0]}, which is still there, but which source.path no longer "
                "covers, and no file that it covers has those rows. If these are the same logs, "
                "`clickcross ingest --keep-old-rows` keeps them and goes on. If not, use another warehouse."
            )
        for name in uncovered:
            self.after.editable(name).adopted = True

    # Taking files out of the commit

    def _screen_redelivered_files(self, staged: StagedEvents, redeliveries: Sequence[Redeliveries]) -> None:
        """Takes out the files that were retracted, that repeat rows, or that would lose their earlier rows."""
        for name, delivery in staged.deliveries.items():
            duplicates = [found.duplicates[name] for found in redeliveries if name in found.duplicates]
            previous = self._before.files.get(name)
            if any(name in found.retracted for found in redeliveries):
                self._keep_retracted(delivery)
            elif duplicates:
                self._hold(name, duplicate_file_reason(duplicates[0], delivery))
            elif (
                previous
                and not self._before.is_accepted(delivery)
                and (reason := data_loss_reason(previous, delivery, staged.deliveries.values()))
            ):
                self._hold(name, reason)

    def _hold_corrupt_file(self, corrupt: CorruptFile) -> None:
        """Holds a file that cannot be read, or raises `InputError` if the file is not at fault."""
        previous = self._before.files.get(corrupt.name)
        file = self._pending.get(corrupt.name)
        if file is None:
            if previous and self._versions.get(corrupt.name) in (None, previous.version):
                # Its stored rows failed, and no hold would stop that from happening again.
                raise InputError(corrupt.why)
            return
        current = delivery_of(file, self._source)
        if previous and (
            previous.meaning != current.meaning
            or (previous.version == current.version and previous.reading != current.reading)
        ):
            # It could be read before, so the new settings are at fault.
            raise InputError(corrupt.why)
        retracted = self.after.retracted.values()
        if not previous and any(_has_same_name_and_size(current, other) for other in retracted):
            self._keep_retracted(current)
        else:
            self._hold(corrupt.name, corrupt_file_reason(corrupt, file, previous))

    def _hold(self, name: str, reason: HoldReason) -> None:
        file = self._pending.pop(name)
        self.after.holds[name] = Hold(
            why=self._warehouse.forgotten().without_quote(reason.why),
            remedy=reason.remedy,
            version=file.version,
            days=list(reason.days),
            attempt=inputs_fingerprint(file, self._logs),
            is_readable=reason.is_readable,
            overlaps={other: fingerprint(self._versions[other]) for other in reason.overlaps},
            sequence=self._before.sequence + 1,
        )

    def _keep_retracted(self, delivery: Delivery) -> None:
        """Records a file as retracted, because it is a retracted one that was touched or renamed."""
        name = delivery.name
        previous = self.after.retracted.get(name)
        self.after.retracted[name] = delivery.model_copy(
            update={"is_copy": bool(previous and previous.is_copy)}
        )
        self.after.files.pop(name, None)
        self.after.holds.pop(name, None)
        del self._pending[name]


def _has_same_name_and_size(first: Delivery, second: Delivery) -> bool:
    """Nothing else can be compared where a file's rows cannot be read."""
    return (PurePath(first.name).name, first.size) == (PurePath(second.name).name, second.size)
