"""The Python API: one function for each command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clickcross.features.errors import ClickcrossError as ClickcrossError
    from clickcross.features.errors import InputError as InputError
    from clickcross.features.errors import NeedsAttention as NeedsAttention
    from clickcross.jobs.config import Config as Config
    from clickcross.jobs.config import load_config as load_config
    from clickcross.jobs.demo_run import demo as demo
    from clickcross.jobs.installing import install as install
    from clickcross.jobs.pipeline import features as features
    from clickcross.jobs.pipeline import ingest as ingest
    from clickcross.jobs.pipeline import run as run
    from clickcross.jobs.pipeline import train as train
    from clickcross.jobs.scoring import score as score
    from clickcross.jobs.starter import init as init
    from clickcross.train.scorer import Scorer as Scorer

# Imported on first use, so that `--help` does not wait for Arrow or torch.
_HOMES = {
    "features.errors": ["ClickcrossError", "InputError", "NeedsAttention"],
    "jobs.config": ["Config", "load_config"],
    "jobs.demo_run": ["demo"],
    "jobs.installing": ["install"],
    "jobs.pipeline": ["features", "ingest", "run", "train"],
    "jobs.scoring": ["score"],
    "jobs.starter": ["init"],
    "train.scorer": ["Scorer"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"clickcross.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
