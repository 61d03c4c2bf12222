"""Finds re-delivered rows: those of a new file that a vanished, a retracted or a present file has too."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path, PurePath
from typing import NamedTuple

from clickcross.etl.ingest.deliveries import Deliveries, Delivery, IngestedFiles, ListSummary
from clickcross.etl.ingest.row_keys.files import sample_keys
from clickcross.etl.ingest.row_keys.overlap import MIN_SHARE, Overlap, find_overlaps
from clickcross.etl.readers.hive_folders import in_different_partitions

# The names of the key sets that are compared besides the files. No file's name holds a NUL.
# Unions: of the new files, the ingested files that have vanished, and those that are still there.
ALL_NEW = "\0new"
ALL_VANISHED = "\0gone"
ALL_PRESENT = "\0present"
# Prefixes to a file's name: for its retracted version, and for its ingested version.
RETRACTED = "\0retracted "
PREVIOUS = "\0previous "
# Fewer rows than this may be the same on two dates by chance.
MIN_REDATED_ROWS = 20


class Duplicate(NamedTuple):
    """Why a new file must be held, and the present files that have its rows too, if any."""

    why: str
    other_files: list[str]


@dataclass
class Redeliveries:
    """What the new files deliver again."""

    # New files that are retracted ones, touched or renamed.
    retracted: list[str] = field(default_factory=list)
    # New files whose rows would count twice, or include retracted ones.
    duplicates: dict[str, Duplicate] = field(default_factory=dict)
    # Vanished files, each with the new file that has exactly its rows.
    renamed: dict[str, str] = field(default_factory=dict)
    # Other vanished files, and the new files that some of their rows moved to, with the keys to match them by.
    sources: dict[str, Delivery] = field(default_factory=dict)
    targets: dict[str, Delivery] = field(default_factory=dict)
    # Whether those keys leave out the further labels, so that matched rows may differ in them.
    ignores_labels: bool = False


def find_redeliveries(
    key_folder: Path, record: Deliveries, new: Mapping[str, Delivery], present: Collection[str], has_ids: bool
) -> Redeliveries:
    """Compares the new files' row keys with those of the ingested and the retracted files.

    Args:
        present: The files that still exist, unchanged since they were ingested or retracted.
        has_ids: Whether source.unique drops repeated rows. Then only a whole copy is a duplicate file.
    """
    if retracted := [name for name in new if _is_retracted(new[name], record, present)]:
        return Redeliveries(retracted=retracted)
    overlaps = _FileOverlaps(key_folder, record, new, present)
    sources, targets = overlaps.moved_files()
    renamed = _renamed_files(record, new, present, sources)
    return Redeliveries(
        duplicates=_duplicate_files(overlaps, record, new, present, has_ids),
        renamed=renamed,
        sources={name: record.files[name] for name in sorted(sources - renamed.keys())},
        targets={name: new[name] for name in sorted(targets - set(renamed.values()))},
    )


def same_day_files(new: Mapping[str, Delivery], others: IngestedFiles) -> dict[str, Delivery]:
    """Returns the other files that could share rows with the new ones: those of the same days, or of no known day."""
    days = {day for delivery in new.values() for day in delivery.days_read}

    def may_share_rows(files: Delivery | ListSummary) -> bool:
        return files.may_share_any_day or not days.isdisjoint(files.days_read)

    candidates = others.candidates(may_share_rows)
    return {name: other for name, other in candidates.items() if name not in new and may_share_rows(other)}


def maybe_reformatted_files(
    record: Deliveries, new: Mapping[str, Delivery], found: Redeliveries
) -> tuple[list[str], list[str]]:
    """Returns the old and the new files that cover the same hours with other columns or types.

    They may have the same rows, although their stored keys differ.
    """
    old_names = set()
    new_names = set()
    for old_name, old in same_day_files(new, record.files).items():
        if old_name in found.renamed or old_name in found.sources:
            continue
        for new_name, delivery in new.items():
            if _differs_in_schema(old, delivery) and _covers_same_hours(old, delivery):
                old_names.add(old_name)
                new_names.add(new_name)
    return sorted(old_names), sorted(new_names)


def maybe_relabelled_files(
    record: Deliveries,
    new: Mapping[str, Delivery],
    found: Sequence[Redeliveries],
    present: Collection[str],
    label_columns: Sequence[str],
) -> tuple[list[str], list[str]]:
    """Returns the old and the new files that may have the same rows, with other values of the further labels.

    Stored keys cover those columns, so they miss a file in which most rows changed. That needs a look if the old
    file has vanished, if both have equally many rows in each hour, or if a label's column holds other types of value.
    """
    moved = {name for result in found for name in [*result.renamed, *result.sources]}
    files = {name: old for name, old in same_day_files(new, record.files).items() if name not in moved}
    by_day = defaultdict[str, list[Delivery]](list)
    for delivery in [*files.values(), *new.values()]:
        for day in delivery.days:
            by_day[day].append(delivery)
    names = set()
    for day, deliveries in by_day.items():
        for first, second in combinations(deliveries, 2):
            if second.name not in new:
                continue
            is_suspect = (
                (first.name in files and first.name not in present)
                or first.days[day].hours == second.days[day].hours
                or any(first.cell_types.get(name) != second.cell_types.get(name) for name in label_columns)
            )
            if is_suspect and _covers_same_hours(first, second):
                names |= {first.name, second.name}
    return sorted(names - new.keys()), sorted(names & new.keys())


def _duplicate_files(
    overlaps: _FileOverlaps,
    record: Deliveries,
    new: Mapping[str, Delivery],
    present: Collection[str],
    has_ids: bool,
) -> dict[str, Duplicate]:
    """Returns the new files to hold. Of two new files with the same rows, the later is the duplicate."""
    # Only these can have a new file's rows. Each new file is compared with each.
    signatures = {delivery.dateless_signature for delivery in new.values()}
    candidates = same_day_files(new, record.files) | _files_with_signatures(record, signatures)
    kept = {name: old for name, old in candidates.items() if name in present and name not in new}
    admitted = {name for name in new if _was_admitted(new[name], record)}
    duplicates = {}
    for name in sorted(new, key=lambda name: (name not in admitted, new[name].modified_ns, name)):
        if name not in admitted and (duplicate := overlaps.find_duplicate(name, kept, has_ids)):
            duplicates[name] = duplicate
        else:
            kept[name] = new[name]
    return duplicates


def _renamed_files(
    record: Deliveries, new: Mapping[str, Delivery], present: Collection[str], sources: Collection[str]
) -> dict[str, str]:
    """Returns each vanished file that has exactly the rows of a new one, with that file's name."""
    by_signature = {delivery.portable_signature: name for name, delivery in new.items()}
    renamed: dict[str, str] = {}
    for name, old in _files_with_signatures(record, by_signature).items():
        if name in present or name in new or not old.keyed_rows:
            continue
        target = by_signature[old.portable_signature]
        if target in renamed.values():
            continue
        # A few equal rows prove nothing by themselves, but they do if a.csv became a.csv.gz.
        keeps_name = PurePath(target).name.startswith(PurePath(name).name) and old.has_rows_of(new[target])
        if name in sources or keeps_name or _is_redated(new[target], old):
            renamed[name] = target
    return renamed


def _files_with_signatures(record: Deliveries, signatures: Iterable[int]) -> dict[str, Delivery]:
    """Returns the ingested files that have one of these portable signatures. 0 stands for none."""
    wanted = set(signatures) - {0}
    candidates = record.files.candidates(lambda summary: not wanted.isdisjoint(summary.signatures))
    return {name: old for name, old in candidates.items() if old.portable_signature in wanted}


class _FileOverlaps:
    """The overlaps of the new files with each other and with the files of the same days, from samples of keys."""

    def __init__(
        self, key_folder: Path, record: Deliveries, new: Mapping[str, Delivery], present: Collection[str]
    ) -> None:
        self._new = new
        old = same_day_files(new, record.files)
        self._retracted = {
            RETRACTED + name: retracted
            for name, retracted in same_day_files(new, IngestedFiles(record.retracted)).items()
            if not retracted.is_copy
        }
        # Only a file that has grown can hold its earlier rows twice.
        previous = {
            PREVIOUS + name: record.files[name]
            for name in new
            if name in record.files and record.files[name].keyed_rows < new[name].keyed_rows
        }
        compared = _worth_comparing({**old, **self._retracted, **previous, **new})
        self._unions = {
            ALL_NEW: [name for name in new if name in compared],
            ALL_VANISHED: [name for name in old if name in compared and name not in present],
            ALL_PRESENT: [name for name in old if name in compared and name in present],
        }
        self._overlaps: dict[tuple[str, str], Overlap] = {}
        self._sample_sizes: dict[str, int] = {}
        if len(compared) > 1:
            samples = sample_keys(key_folder, {name: delivery.keys for name, delivery in compared.items()})
            unions = {name: members for name, members in self._unions.items() if len(members) > 1}
            self._overlaps, self._sample_sizes = find_overlaps(samples, unions, {*new, ALL_NEW})

    def moved_files(self) -> tuple[set[str], set[str]]:
        """Returns the vanished files whose rows are in new files, and those new files."""
        sources = set[str]()
        targets = set[str]()
        vanished = {ALL_VANISHED, *self._unions[ALL_VANISHED]}
        for (name, other), overlap in self._overlaps.items():
            if other in vanished and (overlap.is_significant or overlap.is_doubled):
                sources.update(self._files_within(other, name))
                targets.update(self._files_within(name, other))
        return sources, targets

    def find_duplicate(self, name: str, kept: Mapping[str, Delivery], has_ids: bool) -> Duplicate | None:
        """Returns the first reason to hold a new file, given the files whose rows stay."""
        if originals := self._files_copied_by(name, kept, has_ids):
            more = f" and {len(originals) - 1:,} more" if len(originals) > 1 else ""
            is_copy = any(
                self._new[name].keyed_rows == kept[other].keyed_rows for other in kept.keys() & originals
            )
            relation = "holds the same rows as" if is_copy else "shares rows with"
            return Duplicate(f"{name} {relation} {originals[0]}{more}, which would count twice.", originals)
        if not has_ids and self._has_known_rows_twice(name):
            return Duplicate(f"{name} holds rows twice that were ingested once.", [])
        for other, retracted in self._retracted.items():
            overlap = self._overlaps.get((name, other))
            if overlap and overlap.is_significant and not overlap.is_relabelled:
                return Duplicate(f"{name} holds rows of {retracted.name}, which was retracted.", [])
        return None

    def _files_copied_by(self, name: str, kept: Mapping[str, Delivery], has_ids: bool) -> list[str]:
        def shares_rows_with(other: str) -> bool:
            overlap = self._overlaps.get((name, other))
            return bool(
                overlap
                and (overlap.is_significant or overlap.is_doubled)
                and (overlap.is_exact or not has_ids)
            )

        def in_its_partition(others: Iterable[str]) -> set[str]:
            return {other for other in others if not in_different_partitions(name, other)}

        originals = in_its_partition(
            other
            for other, delivery in kept.items()
            if _is_redated(self._new[name], delivery) or shares_rows_with(other)
        )
        if shares_rows_with(ALL_PRESENT):
            within = self._files_within(ALL_PRESENT, name)
            # Unless some files account for the overlap, its rows are spread over them all.
            originals |= in_its_partition(within or originals or self._unions[ALL_PRESENT])
        return sorted(originals)

    def _has_known_rows_twice(self, name: str) -> bool:
        """Returns whether a file doubles the rows of its previous version, or of the vanished files."""
        vanished = self._unions[ALL_VANISHED]
        # One file has no union.
        others = [PREVIOUS + name, vanished[0] if len(vanished) == 1 else ALL_VANISHED]
        overlaps = (self._overlaps.get((name, other)) for other in others)
        return any(overlap and overlap.is_doubled for overlap in overlaps)

    def _files_within(self, name: str, other: str) -> list[str]:
        """Returns the file `name`; or, for a union, its files that have at least half their sample in `other`."""
        if name not in self._unions:
            return [name]

        def lies_within(member: str) -> bool:
            overlap = self._overlaps.get((member, other)) or self._overlaps.get((other, member))
            return 2 * (overlap.shared if overlap else 0) >= self._sample_sizes[member]

        return list(filter(lies_within, self._unions[name]))


def _worth_comparing(files: Mapping[str, Delivery]) -> dict[str, Delivery]:
    """Returns the files that have keys, and that may share a day with another."""
    keyed = {name: delivery for name, delivery in files.items() if delivery.keyed_rows}
    if not all(delivery.days_read for delivery in keyed.values()):
        return keyed
    files_per_day = Counter(day for delivery in keyed.values() for day in delivery.days_read)
    return {
        name: delivery
        for name, delivery in keyed.items()
        if any(files_per_day[day] > 1 for day in delivery.days_read)
    }


def _differs_in_schema(old: Delivery, new: Delivery) -> bool:
    return not old.keys or (old.present or new.present, old.typed) != (new.present, new.typed)


def _covers_same_hours(old: Delivery, new: Delivery) -> bool:
    rows_in_common_hours = sum(
        sum(map(min, stats.hours, new.days[day].hours, strict=True))
        for day, stats in old.days.items()
        if day in new.days
    )
    return rows_in_common_hours > MIN_SHARE * min(old.rows, new.rows)


def _is_redated(new: Delivery, old: Delivery) -> bool:
    """Returns whether a file without a time column has another file's rows, under another date."""
    return (
        old.keyed_rows >= MIN_REDATED_ROWS
        and old.day != new.day
        and old.dateless_signature == new.dateless_signature != 0
    )


def _was_admitted(delivery: Delivery, record: Deliveries) -> bool:
    """Returns whether `events` has exactly these rows under this name already, or a user has accepted them."""
    previous = record.files.get(delivery.name)
    is_stored = previous and (previous.days or not previous.expired) and delivery.has_rows_of(previous)
    return bool(is_stored) or record.is_accepted(delivery)


def _is_retracted(delivery: Delivery, record: Deliveries, present: Collection[str]) -> bool:
    """Returns whether this is a retracted file that was touched or renamed.

    A copy of a retracted file that still exists is held instead, since it may be the one to keep.
    """
    return any(
        delivery.has_rows_of(retracted)
        and (name == delivery.name or (name not in present and not retracted.is_copy))
        for name, retracted in record.retracted.items()
    )
