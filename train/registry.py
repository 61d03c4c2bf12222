"""The folder of bundles, and the champion among them."""

from pathlib import Path

from clickcross.features.errors import InputError, suggestion
from clickcross.features.files import atomically
from clickcross.train.bundle import MANIFEST_FILE


class Registry:
    def __init__(self, path: Path) -> None:
        self.path = path
        # A link that moves in one step, so whatever serves from it always finds a whole bundle.
        self.champion_path = path / "champion"

    def ids(self) -> list[str]:
        bundles = (manifest.parent for manifest in self.path.glob(f"[!.]*/{MANIFEST_FILE}"))
        return sorted(bundle.name for bundle in bundles if bundle != self.champion_path)

    def champion(self) -> str | None:
        return self.champion_path.readlink().name if self.champion_path.is_symlink() else None

    def folder(self, model_id: str | None = None) -> Path:
        """The bundle of this model, by default the champion's."""
        chosen = self.champion() if model_id in (None, self.champion_path.name) else model_id
        if chosen is None:
            raise InputError(
                f"There is no champion model in {self.path} yet. Train one with `clickcross run`."
            )
        if chosen not in self.ids():
            raise InputError(f"There is no model {chosen!r} in {self.path}. {suggestion(chosen, self.ids())}")
        return self.path / chosen

    def promote(self, model_id: str) -> None:
        if self.champion() != model_id:
            with atomically(self.champion_path) as draft:
                draft.symlink_to(self.folder(model_id).name)
