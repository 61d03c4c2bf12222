"""`install`: the two parts that pip cannot bring."""

from dataclasses import dataclass
from pathlib import Path

from clickcross.etl.jars import delta_jars
from clickcross.features.errors import InputError, suggestion
from clickcross.train.horovod_build import install_horovod

PARTS = {"jars": delta_jars, "horovod": lambda: [install_horovod()]}


@dataclass(frozen=True)
class Installed:
    files: list[Path]


def install(part: str) -> Installed:
    """Fetches Delta's JARs ahead of the first run, or builds Horovod."""
    if part not in PARTS:
        raise InputError(f"There is no part {part!r} to install. {suggestion(part, PARTS)}")
    return Installed(PARTS[part]())
