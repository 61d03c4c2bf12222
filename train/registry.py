"""The folder of bundles, and the champion among them."""

import re
import shutil
from pathlib import Path

from pydantic import BaseModel

from clickcross.features.errors import InputError, suggestion
from clickcross.features.files import atomically, children, is_remote, located, write_text
from clickcross.train.bundle import MANIFEST_FILE, Manifest


class Reign(BaseModel):
    # Oldest first; the last is the champion.
    champions: list[str] = []
    # After a rollback no run promotes, until a person does.
    held: bool = False
    rolled_back: list[str] = []


def bundle_at(spelled: str | Path) -> Path:
    """The bundle's own folder, so that a champion that moves meanwhile cannot mix two."""
    path = located(spelled)
    registry = Registry(path.parent)
    return registry.folder() if is_remote(path) and path == registry.champion_path else path.resolve()


def _is_whole(bundle: Path) -> bool:
    """The manifest is the last file to come, and the first to go."""
    return (bundle / MANIFEST_FILE).exists()


class Registry:
    def __init__(self, path: Path) -> None:
        self.path = path
        # A link that moves in one step, so whatever serves from it always finds a whole bundle. S3 has no
        # links, so there `bundle_at` follows the record.
        self.champion_path = path / "champion"
        self.work_path = path / "_training"
        self._reign_path = path / "_champions.json"

    def ids(self) -> list[str]:
        return sorted(one.name for one in children(self.path, "[0-9]*") if _is_whole(one))

    def manifests(self) -> list[Manifest]:
        """Oldest first."""
        return sorted(
            (Manifest.load(self.path / one) for one in self.ids()), key=lambda manifest: manifest.created
        )

    def champion(self) -> str | None:
        return next(reversed(self.reign().champions), None)

    def champion_manifest(self) -> Manifest | None:
        return Manifest.load(self.folder()) if self.champion() else None

    def reign(self) -> Reign:
        return (
            Reign.model_validate_json(self._reign_path.read_bytes()) if self._reign_path.exists() else Reign()
        )

    def folder(self, model_id: str | None = None) -> Path:
        """The bundle of this model, by default the champion's."""
        chosen = self.champion() if model_id in (None, self.champion_path.name) else model_id
        if chosen is None:
            hint = "`clickcross models` says why." if self.ids() else "Train one with `clickcross run`."
            raise InputError(f"There is no champion model in {self.path} yet. {hint}")
        if not (re.fullmatch(r"\d[^/]*", chosen) and _is_whole(self.path / chosen)):
            raise InputError(f"There is no model {chosen!r} in {self.path}. {suggestion(chosen, self.ids())}")
        return self.path / chosen

    def unfinished(self) -> list[Path]:
        """The folders that are left of bundles whose deletion, or whose move into place, was cut short."""
        return [one for one in children(self.path, "[0-9]*") if not _is_whole(one)]

    def promote(self, model_id: str) -> None:
        """Also releases a hold."""
        chosen, reign = self.folder(model_id).name, self.reign()
        champions = [*(one for one in reign.champions if one != chosen), chosen]
        self._crown(
            Reign(champions=champions, rolled_back=[one for one in reign.rolled_back if one != chosen])
        )

    def rollback(self) -> None:
        reign = self.reign()
        earlier = [one for one in reign.champions[:-1] if one in self.ids()]
        if not earlier:
            raise InputError(f"There is no earlier champion in {self.path} to go back to.")
        self._crown(
            Reign(champions=earlier, held=True, rolled_back=[*reign.rolled_back, reign.champions[-1]])
        )

    def settle(self) -> bool:
        """Points the link at the recorded champion. True if that finished a move that was killed halfway."""
        link, champion = self.champion_path, self.champion()
        if champion is None or is_remote(link) or (link.is_symlink() and link.readlink().name == champion):
            return False
        was_link = link.is_symlink()
        # Copying a warehouse may turn the link into a folder.
        if link.is_dir() and not was_link:
            shutil.rmtree(link)
        with atomically(link) as draft:
            draft.symlink_to(champion)
        return was_link

    def _crown(self, reign: Reign) -> None:
        if reign != self.reign():
            write_text(self._reign_path, reign.model_dump_json(indent=2))
        self.settle()
