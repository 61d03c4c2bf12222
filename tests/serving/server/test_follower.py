"""Following a location through changes and faults, one poll at a time."""

import shutil
import weakref

import numpy as np
import pytest
from bundles import damage, stored_registry, variant
from clusters import s3_server, wait_until
from servers import server_thread
from support import logs_of, released_project

from clickcross.common.paths import copy_file, files_under, parse_path
from clickcross.jobs import InputError, Scorer
from clickcross.serving.erasure import erase_values
from clickcross.serving.history_features import ServedHistory
from clickcross.serving.model_registry import Registry
from clickcross.serving.server import follower as following
from clickcross.serving.server.follower import Follower

ROWS = logs_of(9, 50).drop("time").with_columns(time=1773300000).to_dicts()


@pytest.fixture
def registry(tmp_path):
    return stored_registry(tmp_path)[1]


def follow(path):
    return Follower(str(path), 1)


def install_other_history(bundle, source):
    """Gives a bundle the tables that another had a day before."""
    served = ServedHistory.load(bundle)
    others = [path for path in (source / "history").iterdir() if path.name not in served.files.values()]
    paths = dict(
        zip(["slot_ctr", "ad_ctr"], sorted(others, key=lambda path: path.stat().st_size), strict=True)
    )
    served.model_copy(update={"files": {name: path.name for name, path in paths.items()}}).install(
        bundle, paths
    )


def test_new_history_values_and_erased_ids_are_picked_up(registry):
    follower = follow(registry.champion_path)
    bundle = registry.folder()
    for change in (
        lambda: install_other_history(bundle, registry.folder(registry.ids()[0])),
        lambda: erase_values(bundle, follower.scorer.encoding, {"ad_id": np.arange(20)}),
    ):
        before = follower.scorer.predict(ROWS)
        change()
        assert follower.poll() and follower.poll()
        assert (
            before.tolist() != follower.scorer.predict(ROWS).tolist() == Scorer(bundle).predict(ROWS).tolist()
        )
    assert (follower.reloads, follower.failures) == (2, 0)


def test_a_damaged_champion_is_reported_once_and_served_when_it_is_mended(registry, caplog):
    running = follow(registry.champion_path)
    kept = registry.champion()
    registry.promote((new := variant(registry.folder(), 1)).name)
    damage(new / "weights.safetensors")
    for follower in (running, follow(registry.champion_path)):
        assert follower.poll() and follower.poll()
        assert (follower.scorer.manifest.id, follower.failures) == (kept, 1)
    assert caplog.text.count("weights.safetensors is damaged") == 2
    with pytest.raises(InputError, match="safetensors is damaged"):
        follow(new)
    damage(new / "weights.safetensors")
    running.poll()
    assert (running.scorer.manifest.id, running.failure) == (new.name, None)


def test_a_champion_without_its_manifest_gives_way_at_the_start_and_is_reported_each_time(registry):
    old, new = registry.ids()
    manifest = (registry.folder() / "model.json").rename(registry.path / "kept")
    follower = follow(registry.champion_path)
    assert (follower.scorer.manifest.id, follower.failures) == (old, 1)
    history = (path := registry.path / "_champions.json").read_text()
    registry.rollback(new)
    assert follower.poll() and follower.failure is None
    path.write_text(history)
    assert follower.poll() and follower.failures == 2
    manifest.rename(registry.path / new / "model.json")
    assert follower.poll() and follower.scorer.manifest.id == new


def test_a_model_that_gives_no_probability_is_not_served(registry):
    follower = follow(registry.champion_path)
    registry.promote(variant(registry.folder(), 1, noise=np.nan).name)
    follower.poll()
    assert follower.reloads == 0 and "no finite probability" in follower.failure


def test_a_fault_that_may_pass_is_tried_again(registry, monkeypatch):
    def fail(*arguments, **options):
        raise TimeoutError("The disk is slow.")

    follower = follow(registry.champion_path)
    registry.promote((new := variant(registry.folder(), 1)).name)
    with monkeypatch.context() as patch:
        patch.setattr(following, "Scorer", fail)
        assert not follower.poll() and not follower.poll()
    assert follower.poll() and (follower.scorer.manifest.id, follower.failures) == (new.name, 1)


@pytest.mark.parametrize("by_link", [True, False])
def test_a_folder_that_is_deleted_or_replaced_keeps_serving(registry, tmp_path, by_link):
    first, second = (variant(registry.folder(), number, tmp_path) for number in (1, 2))
    current = tmp_path / "current"
    deploy = current.symlink_to if by_link else lambda folder: folder.rename(current)
    deploy(first)
    follower = follow(current)
    expected = follower.scorer.predict(ROWS)
    shutil.rmtree(current.resolve())
    follower.poll()
    assert follower.scorer.predict(ROWS).tolist() == expected.tolist()
    current.unlink(missing_ok=True)
    deploy(second)
    follower.poll()
    assert follower.scorer.manifest.id == second.name


@pytest.mark.parametrize("release", ["0.1.0", "format-2"])
def test_the_bundles_of_earlier_releases_pass_the_check(tmp_path, release):
    champion = released_project(tmp_path, release).warehouse / "models/champion"
    assert follow(champion).scorer.predict(ROWS).tolist() == Scorer(champion).predict(ROWS).tolist()


@pytest.mark.slow
def test_the_champion_is_followed_on_s3_and_old_models_are_freed(registry, tmp_path, monkeypatch):
    loaded = weakref.WeakSet()

    def load(*arguments, **options):
        loaded.add(scorer := Scorer(*arguments, **options))
        return scorer

    monkeypatch.setattr(following, "Scorer", load)
    old, champion = registry.ids()
    with s3_server(tmp_path, "served") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        remote = Registry(parse_path("s3://served/models"))
        for file in files_under(registry.path):
            if "champion" not in file.relative_to(registry.path).parts:
                copy_file(file, remote.path / str(file.relative_to(registry.path)))
        with server_thread(remote.champion_path) as server:

            def serves(model_id):
                expected = Scorer(registry.folder(model_id)).predict(ROWS).tolist()
                wait_until(lambda: server.predict(rows=ROWS) == {"model": model_id, "p_click": expected}, 30)

            serves(champion)
            for models in (registry, remote):
                install_other_history(models.folder(), registry.folder(old))
            serves(champion)
            remote.rollback(champion)
            serves(old)
            wait_until(lambda: len(loaded) == 1, 10)
