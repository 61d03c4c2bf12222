"""`crosses suggest`: the crosses that would lower the logloss, and adding them to the config."""

import logging
from dataclasses import dataclass
from pathlib import Path

from clickcross.common.errors import InputError
from clickcross.common.progress import timed
from clickcross.etl.ingest.plan import DateRange
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.fit import current_encoding, fit
from clickcross.etl.stages.on_driver import on_driver_if_small
from clickcross.etl.stages.split import find_split
from clickcross.features.encoding.automatic import cross_name
from clickcross.jobs.config.file import edit_file
from clickcross.jobs.config.schema import ConfigLike, DateLike, as_date, load_config
from clickcross.jobs.pipeline.automatic.sample import MIN_ROWS, SearchSample, TooFewRows
from clickcross.jobs.pipeline.check_days import DayChecker
from clickcross.jobs.pipeline.commands import ingest_span
from clickcross.jobs.pipeline.locked_warehouse import locked_warehouse
from clickcross.jobs.pipeline.retrain_policy import RetrainPolicy
from clickcross.jobs.pipeline.state import read_state

log = logging.getLogger(__name__)

# A larger table costs memory in every worker.
MAX_BUCKETS = 1 << 24


@dataclass(frozen=True)
class Suggestion:
    """A cross that lowers the logloss.

    Attributes:
        name: A name for it in the config.
        of: Its members.
        gain: The fall in logloss on the confirming rows, over the suggestions before it.
        margin: The half-width of that gain's 95% interval.
        cells: Its distinct cells among the rows searched.
        buckets: A table size for those cells.
    """

    name: str
    of: list[str]
    gain: float
    margin: float
    cells: int
    buckets: int


@dataclass(frozen=True)
class SuggestResult:
    """The result of `suggest_crosses`.

    Attributes:
        crosses: The suggestions, in the order found.
        rows: The number of rows searched.
        logloss: That of the model without them, on the confirming rows.
        tried: The number of candidates tried.
        determined: The pairs that were skipped because the first member determines the second.
        written_to: The config file, if they were added to it.
        seconds: The time of each step.
    """

    crosses: list[Suggestion]
    rows: int
    logloss: float
    tried: int
    determined: list[list[str]]
    written_to: Path | None
    seconds: dict[str, float]


def suggest_crosses(
    config: ConfigLike = "clickcross.yaml",
    *,
    date: DateLike | None = None,
    rows: int = 1_000_000,
    most: int = 8,
    write: bool = False,
) -> SuggestResult:
    """Searches the training window for crosses that lower the logloss. The holdout takes no part.

    Args:
        config: A config file, or a loaded config.
        date: The window's last day. The default is the newest.
        rows: About how many rows to search.
        most: The most crosses to suggest.
        write: Whether to add them to the config file.

    Raises:
        InputError: There are too few rows, or there is no file to write to.
    """
    config = load_config(config)
    until = None if date is None else as_date(date)
    seconds: dict[str, float] = {}
    if write and not config.file:
        raise InputError("This config came from no file, so there is none to write to.")
    if rows < MIN_ROWS or most < 1:
        raise InputError(f"The search needs at least {MIN_ROWS} rows, and room for one cross.")
    with locked_warehouse(config) as warehouse, warehouse.sandbox() as sandbox:
        if not warehouse.events.exists():
            seconds |= ingest_span(config, warehouse, DateRange(last=until)).seconds
        events = Events(warehouse, config.source)
        events.require_rows(until)
        with timed(seconds, "read"), on_driver_if_small(events):
            days = DayChecks(warehouse, events).window(until, config.train.window_days)
            vocabulary = warehouse.vocabulary.snapshot().record
            if not (fitted := current_encoding(vocabulary, config.spec_in(vocabulary))):
                days = DayChecker(config, warehouse, events).check(until).window
            champion_split = RetrainPolicy(config, read_state(warehouse, events), days).champion_split
            if fitted:
                folder = warehouse.encoding_folder(fitted.id)
            else:
                folder = sandbox.encoding_folder(
                    fit(sandbox, events, config.spec, days, config.holdout, champion_split).id
                )
            # The gate will judge the winners on its holdout, so they must owe nothing to those rows.
            holdout = find_split(events, days, config.holdout, champion_split).holdout
            try:
                sample = SearchSample(config, warehouse, events, config.spec, folder, days, rows, holdout)
            except TooFewRows:
                raise InputError(
                    f"The training window holds under {MIN_ROWS} rows, which is too few to search."
                ) from None
    with timed(seconds, "search"):
        found = sample.cross_search().run([cross.of for cross in config.crosses.values()], most)
    crosses: list[Suggestion] = []
    for winner in found.winners:
        name = cross_name(winner.members, [*config.fields, *(new.name for new in crosses)])
        sized = sample.table_size(name, winner.members, MAX_BUCKETS)
        crosses.append(Suggestion(name, list(winner.members), winner.gain, winner.margin, *sized))
    written = config.file if write and crosses else None
    if written:
        edit_file(
            written,
            entries={"crosses": {new.name: {"of": new.of, "buckets": new.buckets} for new in crosses}},
        )
        if config.model.wide is not None:
            log.warning("model.wide lists the fields of the linear part: add the new crosses there too.")
    return SuggestResult(
        crosses,
        len(sample.rows.labels),
        found.logloss,
        found.tried,
        list(map(list, found.determined)),
        written,
        seconds,
    )
