"""The track records in a bundle. They are its one part that changes: each day brings the champion newer ones."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path

from pydantic import BaseModel

from clickcross.features.files import children, copy_file, remove, write_text

INDEX_FILE = "history.json"
FOLDER = "history"


class ServedHistory(BaseModel):
    # The day whose rows they are meant for, and the last day that any of them counts.
    day: date
    counted_until: date | None
    # Each history feature's file.
    files: dict[str, str]

    @classmethod
    def load(cls, bundle: Path) -> "ServedHistory":
        return cls.model_validate_json((bundle / INDEX_FILE).read_bytes())

    def paths(self, bundle: Path) -> dict[str, Path]:
        return {name: bundle / FOLDER / file for name, file in self.files.items()}

    def install(self, bundle: Path, sources: Mapping[str, Path]) -> None:
        """The index moves in one step. The files before stay, for a scorer that is loading them."""
        before = self.load(bundle) if (bundle / INDEX_FILE).exists() else None
        if before == self:
            return
        for name, path in self.paths(bundle).items():
            copy_file(sources[name], path)
        write_text(bundle / INDEX_FILE, self.model_dump_json(indent=2))
        wanted = {*self.files.values(), *(before.files.values() if before else ())}
        for path in children(bundle / FOLDER):
            if path.name not in wanted:
                remove(path)
