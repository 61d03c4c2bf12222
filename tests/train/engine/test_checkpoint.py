"""Checkpoints and whole files of a state that is sharded, on a local disk and on S3."""

from contextlib import suppress
from threading import Event

import pytest
import torch
from clusters import s3_server
from safetensors.torch import load, load_file, save_file
from thread_ranks import on_threads

from clickcross.common import paths
from clickcross.train.distributed import sharded_state
from clickcross.train.distributed.sharded_state import StateSharding
from clickcross.train.engine.checkpoint import CHECKPOINT_FILE, SHARDS_FOLDER, Checkpoints, Position
from clickcross.train.settings import TrainSettings
from clickcross.train.tensor_files import map_tensors

ROWS = 23
LAYOUT = "the row groups"


def state_at(step, group=None):
    """Returns a rank's state after this many steps, or the whole of it."""
    table = torch.arange(ROWS * 16.0).view(ROWS, 16) + 1000 * step
    rows = group.shard.within(0) if group else slice(None)
    return {
        "flags": torch.tensor([True, False, step > 1]),
        "bias": torch.tensor(float(step)),
        "empty": torch.empty(0, 1),
        "touched_at": table.double()[rows, 1],
        "table": table[rows],
    }


def sharding_of(group):
    return StateSharding(group, dict.fromkeys(["table", "touched_at"], ROWS) if group.size > 1 else {})


def checkpoints_of(folder, group, **settings):
    return Checkpoints(folder, TrainSettings(**{"checkpoint_every": "0s"} | settings), sharding_of(group))


def save_at(step, checkpoints, group):
    checkpoints.save(Position(layout=LAYOUT, groups=step), state_at(step, group), state_at(-step, group))


def save_steps(folder, ranks, *steps):
    def work(group):
        with checkpoints_of(folder, group) as checkpoints:
            for step in steps:
                assert checkpoints.is_due()
                save_at(step, checkpoints, group)

    on_threads(ranks, work)


def resumed_step(folder, ranks, layout=LAYOUT):
    """Returns the step from which these ranks resume, or 0, after checking each one's state."""

    def work(group):
        saved = checkpoints_of(folder, group).load(layout, state := state_at(0, group))
        step = saved[0].groups if saved else 0
        torch.testing.assert_close(state, state_at(step, group), rtol=0, atol=0)
        if saved:
            torch.testing.assert_close(saved[1], state_at(-step, group), rtol=0, atol=0)
        return step

    (step,) = set(on_threads(ranks, work))
    return step


@pytest.fixture
def slow_disk(monkeypatch):
    """Returns the event for which the flush of rank 1's shard waits, if it is cleared."""
    (released := Event()).set()
    sync = paths.sync

    def slow_sync(files):
        if any(file.name.endswith("-1.safetensors") for file in files):
            assert released.wait(30)
        sync(files)

    monkeypatch.setattr(paths, "sync", slow_sync)
    return released


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_the_last_checkpoint_resumes_on_any_number_of_ranks(tmp_path, ranks):
    save_steps(tmp_path, ranks, 1, 2)
    assert [resumed_step(tmp_path, others) for others in (1, 2, 3, 4, 6, ROWS + 2)] == [2] * 6
    assert len(list(tmp_path.glob(f"{SHARDS_FOLDER}/*"))) == (ranks > 1)


def test_a_slow_rank_stalls_no_other_and_the_last_whole_checkpoint_stays(tmp_path, slow_disk):
    save_steps(tmp_path, 3, 1)
    slow_disk.clear()

    def work(group):
        with checkpoints_of(tmp_path, group, checkpoint_every="1s") as checkpoints:
            save_at(2, checkpoints, group)
            checkpoints._stored_at -= 1
            # Every rank has come this far while one shard is not stored, and none begins another checkpoint.
            assert not checkpoints.is_due()
            if group.rank == 0:
                assert resumed_step(tmp_path, 2) == 1
                slow_disk.set()

    on_threads(3, work)
    assert resumed_step(tmp_path, 2) == 2


@pytest.mark.parametrize("ending", ["failure", "time-out"])
def test_a_checkpoint_that_lacks_a_shard_never_replaces_the_last(tmp_path, slow_disk, ending, caplog):
    save_steps(tmp_path, 3, 1)
    slow_disk.clear()

    def work(group):
        with suppress(KeyboardInterrupt), checkpoints_of(tmp_path, group, timeout="1s") as checkpoints:
            save_at(2, checkpoints, group)
            if ending == "failure":
                raise KeyboardInterrupt
        if group.rank == 0:
            slow_disk.set()

    on_threads(3, work)
    assert resumed_step(tmp_path, 3) == 1
    assert ("A checkpoint is skipped" in caplog.text) == (ending == "time-out")
    save_steps(tmp_path, 2, 3)
    assert (resumed_step(tmp_path, 3), len(list(tmp_path.glob(f"{SHARDS_FOLDER}/*")))) == (3, 1)


@pytest.mark.parametrize("pattern", [CHECKPOINT_FILE, f"{SHARDS_FOLDER}/*/1.safetensors"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_if_any_file_is_damaged_every_rank_starts_again(tmp_path, pattern, is_deleted):
    save_steps(tmp_path, 2, 1)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    if is_deleted:
        path.unlink()
    assert resumed_step(tmp_path, 2) == 0


def test_a_checkpoint_of_other_row_groups_or_an_older_format_is_not_resumed(tmp_path):
    save_steps(tmp_path, 1, 1)
    assert resumed_step(tmp_path, 1, "after compaction") == 0
    save_file(
        {name: tensor.contiguous() for name, tensor in state_at(1).items()},
        tmp_path / CHECKPOINT_FILE,
        {"position": "{}"},
    )
    assert resumed_step(tmp_path, 1) == 0


def save_whole(path, ranks):
    on_threads(ranks, lambda group: sharding_of(group).save(path, state_at(2, group)))


@pytest.mark.parametrize("chunk_bytes", [1, 300, 1 << 20])
def test_any_ranks_write_the_same_whole_file_and_safetensors_reads_it(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(sharded_state, "CHUNK_BYTES", chunk_bytes)
    for ranks in (1, 4):
        save_whole(tmp_path / str(ranks), ranks)
    assert (tmp_path / "4").read_bytes() == (tmp_path / "1").read_bytes()
    torch.testing.assert_close(load_file(tmp_path / "4"), state_at(2), rtol=0, atol=0)
    assert map_tensors(tmp_path / "4")["table"].data_ptr() % 64 == 0


@pytest.mark.slow
def test_checkpoints_and_whole_files_work_on_s3(tmp_path, monkeypatch):
    with s3_server(tmp_path, "shards") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        folder = paths.parse_path("s3://shards/work")
        save_steps(folder, 3, 1, 2)
        assert (resumed_step(folder, 2), len(paths.files_under(folder))) == (2, 4)
        save_whole(folder / "whole", 3)
        with pytest.raises(ZeroDivisionError), paths.open_atomically(folder / "whole") as file:
            file.write(b"a start")
            file.write(1 / 0)
        torch.testing.assert_close(load((folder / "whole").read_bytes()), state_at(2), rtol=0, atol=0)


def test_a_resumed_run_removes_the_shards_that_killed_ones_left(tmp_path):
    save_steps(tmp_path, 2, 1)
    (left := tmp_path / SHARDS_FOLDER / "7").mkdir()
    (left / "0.safetensors").touch()
    save_steps(tmp_path, 2)
    assert resumed_step(tmp_path, 3) == 1
    assert not left.exists()
