"""The ingested files by name, in a mapping that parses only the delivery lists that are asked about."""

from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, MutableMapping, ValuesView
from copy import deepcopy
from itertools import chain
from typing import Any

from clickcross.etl.ingest.deliveries.delivery import Delivery, Version
from clickcross.etl.ingest.deliveries.lists import DeliveryList, StoredList, read_files
from clickcross.etl.ingest.deliveries.summary import FileGroup, ListSummary


class IngestedFiles(MutableMapping[str, Delivery]):
    """The deliveries of the ingested files, in the order of their names.

    Names cost nothing, and a look-up parses one list. `items` and `values` parse all, which takes long in an old
    warehouse, so whatever a daily run does uses `summaries` or `candidates` instead.

    Attributes:
        unstored: The files that are in none of `stored_lists`.
        stored_lists: The lists in which no file was replaced or removed.
        fingerprints: The stored fingerprints of the days in which no file was added, replaced or removed.
    """

    def __init__(
        self,
        unstored: Mapping[str, Delivery] = {},
        stored_lists: Iterable[StoredList] = (),
        fingerprints: Mapping[str, str] = {},
    ) -> None:
        self.unstored = dict(unstored)
        self.stored_lists = list(stored_lists)
        self.fingerprints = dict(fingerprints)
        self._list_of: dict[str, StoredList] = {}
        for stored in self.stored_lists:
            for group in stored.summary.groups:
                self._list_of |= dict.fromkeys(group.versions, stored)

    def lists(self) -> list[DeliveryList]:
        """Returns lists that together hold each file once."""
        unstored = dict(self.unstored)
        return [*self.stored_lists, DeliveryList(ListSummary.of(unstored.values()), lambda: unstored)]

    def summaries(self) -> list[ListSummary]:
        """Returns the summaries of those lists."""
        return [deliveries.summary for deliveries in self.lists()]

    def groups(self) -> list[FileGroup]:
        """Returns groups that together hold each file once."""
        return [group for summary in self.summaries() for group in summary.groups]

    def versions(self) -> dict[str, Version]:
        """Returns each file's version, by its name."""
        return dict(chain.from_iterable(group.versions.items() for group in self.groups()))

    def candidates(self, may_match: Callable[[ListSummary], bool]) -> dict[str, Delivery]:
        """Returns the files, less those of the lists whose summary rules them out. The caller filters the rest."""
        lists = [stored for stored in self.stored_lists if may_match(stored.summary)]
        return dict(sorted((read_files(lists) | self.unstored).items()))

    def differing_from(self, other: IngestedFiles) -> set[str]:
        """Returns the names of the files that only one of the two has, or that are not equal in both."""
        ours = self._files_outside(other.stored_lists)
        theirs = other._files_outside(self.stored_lists)
        return {name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)}

    @property
    def newest_order(self) -> int:
        return max(summary.newest_order for summary in self.summaries())

    def copy(self) -> IngestedFiles:
        """Returns a copy that shares the deliveries."""
        return IngestedFiles(self.unstored, self.stored_lists, self.fingerprints)

    def items(self) -> ItemsView[str, Delivery]:
        return self.candidates(lambda _: True).items()

    def values(self) -> ValuesView[Delivery]:
        return self.candidates(lambda _: True).values()

    def __getitem__(self, name: str) -> Delivery:
        return self.unstored[name] if name in self.unstored else self._list_of[name].files[name]

    def __setitem__(self, name: str, delivery: Delivery) -> None:
        self._dissolve_list_of(name)
        self._forget_fingerprints(delivery.days)
        self.unstored[name] = delivery

    def __delitem__(self, name: str) -> None:
        self._dissolve_list_of(name)
        del self.unstored[name]

    def __contains__(self, name: object) -> bool:
        return name in self._list_of or name in self.unstored

    def __iter__(self) -> Iterator[str]:
        return iter(sorted([*self._list_of, *self.unstored]))

    def __len__(self) -> int:
        return len(self._list_of) + len(self.unstored)

    def __eq__(self, other: object) -> bool:
        return not self.differing_from(other) if isinstance(other, IngestedFiles) else super().__eq__(other)

    def __deepcopy__(self, memo: dict[int, Any]) -> IngestedFiles:
        return IngestedFiles(deepcopy(dict(self.items()), memo))

    def _files_outside(self, lists: Iterable[StoredList]) -> dict[str, Delivery]:
        names = {stored.name for stored in lists}
        return (
            read_files([stored for stored in self.stored_lists if stored.name not in names]) | self.unstored
        )

    def _dissolve_list_of(self, name: str) -> None:
        """Moves all files of this file's list to `unstored`, since the list no longer describes them."""
        if stored := self._list_of.get(name):
            self.unstored |= stored.files
            self.stored_lists.remove(stored)
            self._forget_fingerprints(stored.summary.days)
            for other in stored.files:
                del self._list_of[other]

    def _forget_fingerprints(self, days: Iterable[str]) -> None:
        for day in days:
            self.fingerprints.pop(day, None)
