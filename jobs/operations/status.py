"""`status`: what a run would do, and whether the data and the champion are healthy."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from clickcross.common.errors import InputError, NeedsAttention
from clickcross.common.row_order import UNDATED
from clickcross.common.settings import as_timedelta
from clickcross.etl.freshness import Freshness
from clickcross.etl.ingest.plan import DateRange
from clickcross.etl.stages.events import Events
from clickcross.jobs.config.schema import Config, ConfigLike, load_config
from clickcross.jobs.operations.table_plan import TablePlan, plan_tables
from clickcross.jobs.pipeline.plan import RunOptions, plan_run
from clickcross.jobs.pipeline.state import read_state
from clickcross.serving.bundle import Manifest
from clickcross.serving.model_registry import Registry


@dataclass(frozen=True)
class StatusResult(TablePlan):
    """The state of the tables and of the champion.

    Attributes:
        window: The days of the training window.
        training: Whether a new model is due, and why.
        champion: The champion's id.
        held: Whether a rollback keeps runs from promoting.
        problems: What `check` would fail for.
    """

    window: list[str]
    training: Freshness
    champion: str | None
    held: bool
    problems: list[str]


def status(config: ConfigLike = "clickcross.yaml", *, check: bool = False) -> StatusResult:
    """Reports what each day has and lacks, and what a run would do. It takes no lock and starts no JVM.

    Args:
        config: The config, or the path of its file.
        check: Also loads the champion, as a server would, and fails on any problem.

    Raises:
        NeedsAttention: With `check`: the data is too old, a file is held, or the champion is too old or damaged.
    """
    config = load_config(config)
    warehouse = config.open_warehouse()
    registry = Registry(warehouse.models)
    events = Events(warehouse, config.source)
    plan = plan_run(config, read_state(warehouse, events), RunOptions())
    champion = plan.state.champion
    problems = _age_problems(config, events, plan.window, champion.manifest)
    problems += [
        f"{name} is held: {hold.why.rstrip('.')}" for name, hold in events.deliveries.open_holds().items()
    ]
    if champion.id and (error := champion.damage or (check and _load_error(registry, champion.id))):
        problems.append(f"the champion does not load: {str(error).rstrip('.')}")
    if check and problems:
        raise NeedsAttention(f"The check failed: {'; '.join(problems)}.")
    return StatusResult(
        **vars(plan_tables(config, warehouse, events, DateRange())),
        window=plan.window,
        training=plan.training,
        champion=champion.id,
        held=registry.promotion_history().held,
        problems=problems,
    )


def _load_error(registry: Registry, model_id: str) -> InputError | None:
    """Returns the error that a server would meet in loading the model."""
    from clickcross.serving.scorer import Scorer

    try:
        Scorer(registry.folder(model_id))
    except InputError as error:
        return error
    return registry.damage(model_id)


def _age_problems(config: Config, events: Events, window: list[str], champion: Manifest | None) -> list[str]:
    def age(day: str, undated: datetime) -> timedelta:
        ended = datetime.combine(
            date.fromisoformat(day) + timedelta(1), time(), ZoneInfo(config.source.timezone)
        )
        return datetime.now(UTC) - (undated if day == str(UNDATED) else ended)

    problems = []
    limits = config.freshness
    if not window:
        problems.append("there are no usable events")
    else:
        written = max(modified_ns for _, modified_ns, _ in events.deliveries.files.versions().values())
        if age(window[-1], datetime.fromtimestamp(written / 1e9, UTC)) > as_timedelta(limits.data):
            problems.append(f"the data is over {limits.data} old: the newest usable day is {window[-1]}")
    if champion is None:
        problems.append("there is no champion")
    elif age(champion.day, champion.created) > as_timedelta(limits.champion):
        problems.append(f"the champion is over {limits.champion} old: its newest day is {champion.day}")
    return problems
