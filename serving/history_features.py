"""The history tables in a bundle. They are the only part that changes: the champion gets newer ones each day."""

from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path

from pydantic import BaseModel

from clickcross.common.errors import DamagedFile, reading_stored
from clickcross.common.parquet import read_footer
from clickcross.common.paths import children, copy_file, remove, write_text

INDEX_FILE = "history.json"
FOLDER = "history"


class ServedHistory(BaseModel):
    """The index of a bundle's history tables."""

    # The day whose rows they are meant for, and the last day that any with `check_time` counts.
    day: date
    counted_until: date | None
    # The file of each history feature, and of each main list from the logs.
    files: dict[str, str]

    @classmethod
    def load(cls, bundle: Path) -> "ServedHistory":
        """Reads the index. Raises `DamagedFile` if it is missing or unreadable."""
        with reading_stored(bundle / INDEX_FILE):
            return cls.model_validate_json((bundle / INDEX_FILE).read_bytes())

    @classmethod
    def installed_in(cls, bundle: Path) -> "ServedHistory | None":
        """Returns the index, or None if it or a table is missing or damaged. `install` repairs that."""
        try:
            served = cls.load(bundle)
            for path in served.paths(bundle).values():
                with reading_stored(path):
                    read_footer(path)
        except DamagedFile:
            return None
        return served

    def paths(self, bundle: Path) -> dict[str, Path]:
        """Returns each feature's file."""
        return {name: bundle / FOLDER / file for name, file in self.files.items()}

    def install(self, bundle: Path, sources: Mapping[str, Path]) -> None:
        """Copies the tables in, and replaces the index atomically. The previous ones stay for loading scorers."""
        previous = self.installed_in(bundle)
        if previous == self:
            return
        for name, path in self.paths(bundle).items():
            copy_file(sources[name], path)
        write_text(bundle / INDEX_FILE, self.model_dump_json(indent=2))
        self.remove_others(bundle, previous.files.values() if previous else ())

    def remove_others(self, bundle: Path, keep: Iterable[str] = ()) -> None:
        """Deletes every table that is neither in this index nor in `keep`."""
        wanted = {*self.files.values(), *keep}
        for path in children(bundle / FOLDER):
            if path.name not in wanted:
                remove(path)
