"""The Python API: one function for each command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from clickcross.common.resources import limit_thread_pools

if TYPE_CHECKING:
    from clickcross.common.errors import ClickcrossError as ClickcrossError
    from clickcross.common.errors import InputError as InputError
    from clickcross.common.errors import NeedsAttention as NeedsAttention
    from clickcross.jobs.analysis.attach import attach as attach
    from clickcross.jobs.analysis.batches import batches as batches
    from clickcross.jobs.analysis.experiments.compare import compare as compare
    from clickcross.jobs.analysis.experiments.importance import importance as importance
    from clickcross.jobs.analysis.experiments.tune import tune as tune
    from clickcross.jobs.analysis.pin_crosses import pin_crosses as pin_crosses
    from clickcross.jobs.analysis.report import report as report
    from clickcross.jobs.analysis.show_cross import show_cross as show_cross
    from clickcross.jobs.analysis.sql import sql as sql
    from clickcross.jobs.analysis.sql import sql_batches as sql_batches
    from clickcross.jobs.analysis.suggest_crosses import suggest_crosses as suggest_crosses
    from clickcross.jobs.config.schema import Config as Config
    from clickcross.jobs.config.schema import load_config as load_config
    from clickcross.jobs.onboarding.demo import demo as demo
    from clickcross.jobs.onboarding.init import init as init
    from clickcross.jobs.operations.backfill import backfill as backfill
    from clickcross.jobs.operations.backfill import plan_backfill as plan_backfill
    from clickcross.jobs.operations.days import accept_day as accept_day
    from clickcross.jobs.operations.days import check_days as check_days
    from clickcross.jobs.operations.days import day_arrived as day_arrived
    from clickcross.jobs.operations.days import skip_day as skip_day
    from clickcross.jobs.operations.forget import forget as forget
    from clickcross.jobs.operations.gc import gc as gc
    from clickcross.jobs.operations.install import install as install
    from clickcross.jobs.operations.model_commands import models as models
    from clickcross.jobs.operations.model_commands import promote as promote
    from clickcross.jobs.operations.model_commands import rollback as rollback
    from clickcross.jobs.operations.status import status as status
    from clickcross.jobs.pipeline.commands import features as features
    from clickcross.jobs.pipeline.commands import ingest as ingest
    from clickcross.jobs.pipeline.commands import run as run
    from clickcross.jobs.pipeline.commands import train as train
    from clickcross.jobs.scoring.drift import drift as drift
    from clickcross.jobs.scoring.embeddings import embeddings as embeddings
    from clickcross.jobs.scoring.evaluate import evaluate as evaluate
    from clickcross.jobs.scoring.export import export as export
    from clickcross.jobs.scoring.score import score as score
    from clickcross.jobs.scoring.score_spark import score_spark as score_spark
    from clickcross.jobs.scoring.serve import serve as serve
    from clickcross.serving.preparer import Preparer as Preparer
    from clickcross.serving.scorer import Scorer as Scorer

# Imported on first use, so that `--help` does not wait for Arrow or torch.
_MODULES = {
    "common.errors": ["ClickcrossError", "InputError", "NeedsAttention"],
    "jobs.analysis.attach": ["attach"],
    "jobs.analysis.batches": ["batches"],
    "jobs.analysis.experiments.compare": ["compare"],
    "jobs.analysis.experiments.importance": ["importance"],
    "jobs.analysis.experiments.tune": ["tune"],
    "jobs.analysis.pin_crosses": ["pin_crosses"],
    "jobs.analysis.report": ["report"],
    "jobs.analysis.show_cross": ["show_cross"],
    "jobs.analysis.sql": ["sql", "sql_batches"],
    "jobs.analysis.suggest_crosses": ["suggest_crosses"],
    "jobs.config.schema": ["Config", "load_config"],
    "jobs.onboarding.demo": ["demo"],
    "jobs.onboarding.init": ["init"],
    "jobs.operations.backfill": ["backfill", "plan_backfill"],
    "jobs.operations.model_commands": ["models", "promote", "rollback"],
    "jobs.operations.days": ["accept_day", "check_days", "day_arrived", "skip_day"],
    "jobs.operations.forget": ["forget"],
    "jobs.operations.gc": ["gc"],
    "jobs.operations.install": ["install"],
    "jobs.operations.status": ["status"],
    "jobs.pipeline.commands": ["features", "ingest", "run", "train"],
    "jobs.scoring.drift": ["drift"],
    "jobs.scoring.embeddings": ["embeddings"],
    "jobs.scoring.evaluate": ["evaluate"],
    "jobs.scoring.export": ["export"],
    "jobs.scoring.score": ["score"],
    "jobs.scoring.score_spark": ["score_spark"],
    "jobs.scoring.serve": ["serve"],
    "serving.preparer": ["Preparer"],
    "serving.scorer": ["Scorer"],
}
__all__ = [name for names in _MODULES.values() for name in names]

# Before any command imports torch or Arrow. The command line passes through here too.
limit_thread_pools()


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"clickcross.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
