"""Tables that are mapped from disk: under a cap on memory, and while their file is deleted or replaced."""

import resource
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from bundles import stored_registry, untrained_bundle, variant
from safetensors.torch import load_file, save_file
from support import fitted, logs_of

from clickcross import jobs
from clickcross.common.errors import DamagedFile
from clickcross.serving.bundle import Manifest, checksums_of, copy_bundle
from clickcross.serving.erasure import erase_values
from clickcross.serving.scorer import Scorer
from clickcross.serving.server.follower import Follower
from clickcross.train import tensor_files
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE
from clickcross.train.nn.network import Network
from clickcross.train.nn.stored import load_network
from clickcross.train.settings import ModelSettings
from clickcross.train.tensor_files import map_tensors

ROWS = logs_of(9, 50).drop("time").with_columns(time=1773300000)
DIM = 256
TABLE_BYTES = 160 << 20
# What the process may allocate beyond what its libraries already hold.
ROOM_BYTES = 96 << 20
PRETRAINED_MODEL = ModelSettings(name="fm", embedding_dim=DIM)


def pretrained_fields(ids):
    return Fields({"item": ids}, pretrained={"item": DIM})


def write_model(folder, ids):
    """Writes a bundle whose table has this many rows, and beside it a network with as many pretrained vectors."""
    spec = {
        "features": {"ad_id": {"type": "id", "min_count": 1}, "user_id": {"type": "id", "hash_buckets": ids}}
    }
    encoding = fitted(spec, ROWS.to_dict(as_series=False))
    bundle = untrained_bundle(folder, encoding, name="fm", embedding_dim=DIM)
    rows = sum(encoding.sizes.values())
    names = [f"{table}.{part}" for table in ("wide", "deep") for part in ("touched_at", "squares")]
    save_file({name: torch.ones(rows) for name in names}, bundle / OPTIMIZER_FILE)
    manifest = Manifest.load(bundle)
    manifest.checksums = checksums_of(bundle)
    manifest.save(bundle)
    network = Network(pretrained_fields(ids), PRETRAINED_MODEL)
    save_file(network.state_dict(), folder / "pretrained.safetensors")
    pq.write_table(ROWS.to_arrow(), folder / "rows.parquet")


def read_in_every_way(folder, ids):
    """Returns the scores of `score` and of the server, and then an erased id's embedding."""
    bundle = folder / "bundle"
    scored = pq.read_table(jobs.score(folder / "rows.parquet", folder / "out.parquet", model=bundle).out)
    copy_bundle(bundle, folder / "copy", leave_out=OPTIMIZER_FILE)
    scorer = Follower(str(folder / "copy"), threads=1).scorer
    scorer.explain(ROWS[:2])
    erase_values(bundle, scorer.encoding, {"ad_id": np.array([2])})
    jobs.embeddings("ad_id", folder / "embeddings.parquet", model=bundle)
    network = load_network(
        fields := pretrained_fields(ids), PRETRAINED_MODEL, folder / "pretrained.safetensors"
    )
    with torch.inference_mode():
        network.frozen()(Features(fields.layout, torch.tensor([[ids - 1]], dtype=torch.int32)))
    erased = Scorer(bundle).predictor.network.deep.embeddings_of("ad_id", slice(2, 3))
    return scored["p_click"].to_numpy(), scorer.predict(ROWS), erased.numpy().copy()


def read_under_a_cap(folder, ids):
    # Arrow's allocator would reserve its memory a GiB at a time.
    pa.set_memory_pool(pa.system_memory_pool())
    read_in_every_way(folder / "small", 10)
    cap = psutil.Process().memory_info().data + ROOM_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with pytest.raises(MemoryError):
        np.empty(TABLE_BYTES, np.uint8)
    return read_in_every_way(folder / "large", ids)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA counts private maps only on Linux")
def test_no_reader_needs_the_memory_of_a_table(tmp_path):
    ids = TABLE_BYTES // (4 * DIM)
    write_model(tmp_path / "small", 10)
    write_model(tmp_path / "large", ids)
    scorer = Scorer(tmp_path / "large/bundle")
    plain = Network(scorer.predictor.fields, scorer.manifest.model).eval()
    plain.load_state_dict(load_file(scorer.folder / WEIGHTS_FILE))
    expected = plain(next(scorer.predictor.batches(scorer.raw(ROWS)))).sigmoid().detach().numpy()
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        scored, served, erased = process.submit(read_under_a_cap, tmp_path, ids).result()
    np.testing.assert_allclose([scored, served], [expected, expected], atol=1e-5)
    assert plain.deep.embeddings_of("ad_id")[2].any() and not erased.any()
    shutil.rmtree(tmp_path / "large")


@pytest.fixture
def champion(tmp_path, monkeypatch):
    """A bundle all of whose tables count as large."""
    monkeypatch.setattr(tensor_files, "LARGE_TENSOR_BYTES", 0)
    return stored_registry(tmp_path)[1].folder()


def test_a_scorer_outlives_the_erasure_and_the_deletion_of_its_bundle(champion):
    scorer = Scorer(champion)
    before = scorer.predict(ROWS).tolist()
    assert str(champion / WEIGHTS_FILE) in [region.path for region in psutil.Process().memory_maps()]
    left_by_a_kill = shutil.copy(champion / WEIGHTS_FILE, champion / f".draft-0-{WEIGHTS_FILE}")
    erase_values(champion, scorer.encoding, {"ad_id": np.arange(20)})
    assert not left_by_a_kill.exists()
    erased = Scorer(champion)
    assert erased.predict(ROWS).tolist() != before
    assert erased.predictor.network.digest() == erased.manifest.outcome.weights
    shutil.rmtree(champion)
    assert scorer.predict(ROWS).tolist() == before


def test_a_folder_that_is_served_or_scored_may_be_overwritten_in_place(champion, tmp_path):
    follower = Follower(str(served := shutil.copytree(champion, tmp_path / "served")), threads=1)
    scorer = Scorer(served)
    before = follower.scorer.predict(ROWS).tolist()
    shutil.copytree(other := variant(champion, 1), served, dirs_exist_ok=True)
    assert follower.scorer.predict(ROWS).tolist() == scorer.predict(ROWS).tolist() == before
    follower.poll()
    assert follower.scorer.predict(ROWS).tolist() == Scorer(other).predict(ROWS).tolist() != before


def test_mapped_tensors_equal_loaded_ones_and_a_cut_file_is_damaged(tmp_path):
    tensors = {name: (9 * torch.rand(3, 5)).to(dtype) for name, dtype in tensor_files.DTYPES.items()}
    tensors |= {"scalar": torch.tensor(0.5), "empty": torch.empty(0, 4)}
    save_file(tensors, path := tmp_path / "tensors", {"note": "kept apart"})
    torch.testing.assert_close(map_tensors(path), tensors, rtol=0, atol=0)
    whole = path.read_bytes()
    for content in (
        *(whole[:length] for length in (0, 3, 8, 40, -1)),
        whole + b"0",
        b"\2" + bytes(7) + b"[]",
    ):
        path.write_bytes(content)
        with pytest.raises(DamagedFile):
            map_tensors(path)
