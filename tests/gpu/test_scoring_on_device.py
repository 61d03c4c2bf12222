"""Scores on the device against the CPU's. Without a GPU, the CPU stands in for the device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import vector_rows
from safetensors.torch import save_file
from sequence_batches import SEQUENCE_FIELDS, sequence_batch

from clickcross.train import tensor_files
from clickcross.train.models import NAMES
from clickcross.train.nn.device_network import DeviceNetwork, scoring_device
from clickcross.train.nn.network import Network
from clickcross.train.nn.stored import load_network
from clickcross.train.settings import ModelSettings

VECTOR_FIELDS = vector_rows.fields_of()
FUNNEL_FIELDS = replace(VECTOR_FIELDS, labels={"cart": "click", "like": None})


@pytest.fixture
def load(tmp_path, monkeypatch, device):
    """Stores a random network, and returns it on the device and as the CPU scores it. Its tables are mapped."""
    monkeypatch.setattr(tensor_files, "LARGE_TENSOR_BYTES", 0)

    def load(fields=VECTOR_FIELDS, **model):
        torch.manual_seed(0)
        small = {"embedding_dim": 16, "hidden": [128, 64], "rank": 4, "pair_buckets": 500}
        network = Network(fields, settings := ModelSettings(**small | model))
        for table in network.all_tables.values():
            table.weight.normal_(0, 0.2)
        if fields.pretrained:
            network.vectors.fill({"item": vector_rows.PRETRAINED})
            network.vectors.standardize([vector_rows.batch_of(200).features])
        save_file(network.state_dict(), tmp_path / "weights")
        stored = load_network(fields, settings, tmp_path / "weights")
        on_cpu = torch.inference_mode()(stored.frozen_labels())
        return DeviceNetwork(stored, fields, settings, device, on_cpu), on_cpu

    return load


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    assert torch.get_float32_matmul_precision() == "high"
    torch.set_float32_matmul_precision(before)


def assert_scores_alike(on_device, on_cpu, features):
    logits = on_device.label_logits(features)
    np.testing.assert_allclose(logits, on_cpu(features), rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(on_device.logits(features), logits[:, 0])


@pytest.mark.parametrize("name", NAMES)
def test_every_model_scores_as_on_the_cpu_and_alike_each_time(name, load, tf32, caplog):
    assert_scores_alike(*load(name=name), vector_rows.batch_of(700).features)
    assert not caplog.records


@pytest.mark.parametrize(
    ("fields", "model"),
    [
        (SEQUENCE_FIELDS, {"name": "din"}),
        (FUNNEL_FIELDS, {"name": "deepfm", "ensemble": 2}),
    ],
)
def test_attention_further_labels_and_ensembles_score_as_on_the_cpu(fields, model, load, tf32, caplog):
    on_device, on_cpu = load(fields, **model)
    on_device.batch_rows = 300
    for rows in (0, 1, 700):
        batch = sequence_batch(rows) if fields is SEQUENCE_FIELDS else vector_rows.batch_of(rows)
        assert_scores_alike(on_device, on_cpu, batch.features)
    assert not caplog.records


@pytest.mark.parametrize(
    ("error", "room", "batch_rows", "warnings"),
    [
        (torch.OutOfMemoryError, 1500, 1250, 0),
        (torch.OutOfMemoryError, 100, 512, 1),
        (RuntimeError, 1500, 512, 1),
    ],
)
def test_a_failing_device_gets_smaller_batches_or_none(
    error, room, batch_rows, warnings, load, monkeypatch, caplog
):
    on_device, on_cpu = load(name="hofm")
    label_logits = Network.label_logits

    def crowded(network, features):
        if features.rows > room:
            raise error("no room")
        return label_logits(network, features)

    monkeypatch.setattr(Network, "label_logits", crowded)
    assert_scores_alike(on_device, on_cpu, vector_rows.batch_of(5000).features)
    assert (on_device.batch_rows, len(caplog.records)) == (batch_rows, warnings)


@pytest.mark.parametrize(
    ("requested", "has_gpu", "free", "expected"),
    [
        ("auto", True, 1 << 30, torch.device("cuda", 1)),
        ("cuda", True, 1 << 30, torch.device("cuda", 1)),
        ("cpu", True, 1 << 30, None),
        ("cuda", False, 1 << 30, None),
        ("auto", True, 1000, None),
    ],
)
def test_the_gpu_is_chosen_where_it_is_allowed_and_has_room(requested, has_gpu, free, expected, monkeypatch):
    network = vector_rows.network_of(VECTOR_FIELDS)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 1 << 30))
    assert scoring_device(requested, network) == expected


def test_the_gpus_memory_is_freed_afterwards(gpu, load):
    assert scoring_device("auto", vector_rows.network_of(VECTOR_FIELDS)).type == "cuda"
    before = torch.cuda.memory_allocated()
    on_device, _ = load(name="wide_deep")
    assert torch.cuda.memory_allocated() > before
    on_device.close()
    assert torch.cuda.memory_allocated() <= before
