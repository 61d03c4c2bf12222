"""Delivery lists as objects: opening them without parsing them, and storing the ones that have changed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, lru_cache

from pydantic import BaseModel

from clickcross.common.errors import DamagedFile
from clickcross.etl.ingest.deliveries.delivery import NO_DAY, Delivery
from clickcross.etl.ingest.deliveries.summary import ListSummary
from clickcross.etl.storage.delivery_lists import period_of, read_lists, write_list
from clickcross.etl.storage.records import EventsRecord
from clickcross.etl.storage.table import Snapshot, Table

# In place of a period, in the name of the list that holds all retracted files.
RETRACTED = "retracted"


class ListContent(BaseModel):
    """A delivery list, parsed. Up to format 5, each period's list has its retracted files too."""

    files: dict[str, Delivery] = {}
    retracted: dict[str, Delivery] = {}


class DeliveryList:
    """Some ingested files, with their summary. `read` is called when the files themselves are first needed."""

    def __init__(self, summary: ListSummary, read: Callable[[], Mapping[str, Delivery]]) -> None:
        self.summary = summary
        self._read = read

    @cached_property
    def files(self) -> Mapping[str, Delivery]:
        """Readers share them, so change only a copy."""
        return self._read()

    @cached_property
    def by_day(self) -> dict[str, list[Delivery]]:
        """The files that gave rows to each day."""
        by_day = defaultdict[str, list[Delivery]](list)
        for delivery in self.files.values():
            for day in delivery.days:
                by_day[day].append(delivery)
        return by_day


class StoredList(DeliveryList):
    """A delivery list in the folder of `events`. It has no `summary_name` unless its summary is stored too."""

    def __init__(
        self, table: Table[EventsRecord], name: str, summary: ListSummary, summary_name: str | None
    ) -> None:
        super().__init__(summary, lambda: _parse_list(*read_lists(table, [name])).files)
        self.table = table
        self.name = name
        self.summary_name = summary_name


def open_lists(events: Snapshot[EventsRecord]) -> tuple[list[StoredList], dict[str, Delivery]]:
    """Returns the lists of this version of `events`, and its retracted files.

    It parses only the lists that have no summary: that of the retracted files, those of older formats, and any whose
    summary is damaged.

    Raises:
        DamagedFile: One of those is missing or unreadable.
    """
    summaries = events.record.get("summaries", {})
    names = list(events.record["files"])
    while True:
        try:
            contents = read_lists(events.table, [summaries.get(name, name) for name in names])
            break
        except DamagedFile as error:
            if error.path.name in names:
                raise
            summaries = {name: summary for name, summary in summaries.items() if summary != error.path.name}
    lists = []
    retracted: dict[str, Delivery] = {}
    for name, content in zip(names, contents, strict=True):
        if name in summaries:
            summary = _parse_summary(content)
        else:
            summary = _summarize_list(content)
            retracted |= _parse_list(content).retracted
        lists.append(StoredList(events.table, name, summary, summaries.get(name)))
    return lists, dict(sorted(retracted.items()))


def read_files(lists: Collection[StoredList]) -> dict[str, Delivery]:
    """Returns the files of these lists. They are fetched together, since on S3 each is a wait."""
    if len(lists) > 1:
        read_lists(next(iter(lists)).table, [stored.name for stored in lists])
    return {name: delivery for stored in lists for name, delivery in stored.files.items()}


def store_lists(
    events: Snapshot[EventsRecord], intact: Collection[StoredList], others: Iterable[Delivery]
) -> dict[str, str]:
    """Stores the ingested files by period, and returns the name of each list with that of its summary.

    Each day of the newest month has its own list. Earlier months have one each, since on S3 each is a request.

    Args:
        events: The version that is being replaced.
        intact: Lists whose files have not changed. They stay as they are, unless their period gains files or ends.
        others: All files but theirs.
    """
    stored_lists = {period_of(stored.name): stored for stored in intact if stored.summary_name}
    # A list is stored again to give it a summary.
    unsummarized = [stored for stored in intact if not stored.summary_name]
    deliveries = [*others, *read_files(unsummarized).values()]
    periods = {*stored_lists, *(delivery.listed_under for delivery in deliveries)}
    newest_month = max((period[:7] for period in periods - {NO_DAY}), default="")

    def period_for(day: str) -> str:
        return day if day.startswith(newest_month) else day[:7]

    # The days of a month that has ended are merged, and a month that is the newest again is split.
    regrouped = [period for period in stored_lists if period != period_for(period) or period == newest_month]
    deliveries += read_files([stored_lists.pop(period) for period in regrouped]).values()
    by_period = defaultdict[str, dict[str, Delivery]](dict)
    for delivery in deliveries:
        by_period[period_for(delivery.listed_under)][delivery.name] = delivery
    names = {}
    for period, files in by_period.items():
        if period in stored_lists:
            files |= stored_lists.pop(period).files
        content = ListContent(files=dict(sorted(files.items())))
        summary = ListSummary.of(content.files.values())
        name = write_list(events, period, content.model_dump(mode="json"))
        names[name] = write_list(events, f"{period}_summary", summary.model_dump(mode="json"))
    names |= {stored.name: stored.summary_name for stored in stored_lists.values() if stored.summary_name}
    return dict(sorted(names.items()))


def store_retracted(events: Snapshot[EventsRecord], retracted: Mapping[str, Delivery]) -> str:
    """Stores the retracted files in a list of their own, and returns its name."""
    content = ListContent(retracted=dict(sorted(retracted.items())))
    return write_list(events, RETRACTED, content.model_dump(mode="json"))


# These are cached, since a command opens `events` several times.


@lru_cache(maxsize=4096)
def _parse_list(content: bytes) -> ListContent:
    return ListContent.model_validate_json(content)


@lru_cache(maxsize=4096)
def _parse_summary(content: bytes) -> ListSummary:
    return ListSummary.model_validate_json(content)


@lru_cache(maxsize=4096)
def _summarize_list(content: bytes) -> ListSummary:
    return ListSummary.of(_parse_list(content).files.values())
