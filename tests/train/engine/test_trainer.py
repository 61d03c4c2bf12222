import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from rank_work import id_batch
from sequence_batches import SEQUENCE_FIELDS, sequence_batch

from clickcross.train.data.batch import Batch, Features, Items
from clickcross.train.data.fields import Fields
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.models import NAMES
from clickcross.train.nn.network import Network
from clickcross.train.optim.priors import Priors
from clickcross.train.optim.sparse_adagrad import AdagradSettings
from clickcross.train.settings import ModelSettings

FIELDS = Fields({"a": 2, "b": 2, "x": 4}, crosses=["x"])
OPTIMIZERS = OptimizerSettings(0.01, AdagradSettings(0.1, 1), AdagradSettings(0.1, 1))


def xor_auc(name, bf16=False, **options):
    torch.manual_seed(0)
    a, b = torch.randint(2, (2, 4000), dtype=torch.int32)
    train, test = id_batch(FIELDS, torch.stack([a, b, 2 * a + b], 1), (a ^ b).float()).split(3000)
    settings = ModelSettings(name=name, hidden=[16], embedding_dim=4, **options)
    trainer = Trainer(Network(FIELDS, settings), OPTIMIZERS, bf16=bf16)
    trainer.learn(train.split(30), 0.01)
    return trainer.evaluate([test])["auc"]


def test_lr_needs_the_cross_for_xor():
    assert xor_auc("lr", wide=["a", "b"]) == pytest.approx(0.5, abs=0.07)
    assert xor_auc("lr") == 1


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"lr"}))
def test_every_other_model_learns_xor_without_the_cross(name, bf16):
    assert xor_auc(name, bf16, wide=[], pair_buckets=1000) == 1


@pytest.fixture(scope="module")
def meta_adam():
    """torch's meta device has fused Adam only with a learning rate that is a number."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_fused_adam_.tensor_lr", lambda *_, **__: None, "Meta")
    yield library


@pytest.mark.usefixtures("meta_adam")
@pytest.mark.parametrize(
    ("name", "heads"), [*((name, None) for name in NAMES), ("deepfm", "mmoe"), ("poly2", "esmm")]
)
def test_a_step_off_the_cpu_never_asks_the_device_for_a_value(name, heads, monkeypatch):
    """The meta device holds no values, so reading one, or a shape that depends on one, is an error."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    fields = Fields(
        {"a": 9, "b": 5, "n": 2, "l": 7},
        {"n": "number", "l": "bag"},
        labels={"buy": "click"} if heads else {},
    )
    network = Network(
        fields, ModelSettings(name=name, hidden=[4], pair_buckets=50, heads=heads or "auto")
    ).to("meta")
    ids = torch.zeros(6, 2, dtype=torch.int32)
    items = torch.zeros(11, dtype=torch.int32)
    features = Features(fields.layout, ids, torch.zeros(6, 1), (Items(items, items, items.float()),))
    steps = []
    batches = [Batch(features, dict.fromkeys(["click", *fields.labels], torch.zeros(6)))] * 2
    Trainer(network, OPTIMIZERS).learn(batches, 0.1, lambda: steps.append(1))
    assert len(steps) == 2
    with pytest.raises(RuntimeError, match="meta"):
        network.bias.item()


@pytest.mark.usefixtures("meta_adam")
def test_nor_does_a_step_with_attention(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    network = Network(SEQUENCE_FIELDS, ModelSettings(name="din", hidden=[4], ensemble=2)).to("meta")
    steps = []
    Trainer(network, OPTIMIZERS).learn([sequence_batch(6)] * 2, 0.1, lambda: steps.append(1))
    assert network.is_static and len(steps) == 2


def test_the_loop_trains_with_only_torch_numpy_and_pydantic():
    script = """
import sys
sys.modules.update(dict.fromkeys("numba polars pandas petastorm pyspark deltalake safetensors".split()))
import torch
from clickcross.train.data.batch import Batch, Features, Fields
from clickcross.train.engine.trainer import AdagradSettings, Network, OptimizerSettings, Trainer
from clickcross.train.settings import ModelSettings
fields = Fields({"a": 2})
network = Network(fields, ModelSettings(embedding_dim=2, hidden=[2]))
batch = Batch(Features.pack(fields, {"a": torch.tensor([0, 1])}, 2), {"click": torch.tensor([0.0, 1.0])})
trainer = Trainer(network, OptimizerSettings(0.01, AdagradSettings(0.1, 0), AdagradSettings(0.1, 0)))
trainer.learn([batch] * 5, 1)
print(trainer.evaluate([batch])["auc"])
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "1.0\n"


def test_pruned_inputs_stay_pruned_also_in_a_restored_trainer():
    def new_trainer():
        return Trainer(Network(FIELDS, ModelSettings(name="deepfm", embedding_dim=2, hidden=[8])), OPTIMIZERS)

    torch.manual_seed(0)
    first, restored = new_trainer(), new_trainer()
    first.set_priors(Priors(dict.fromkeys(FIELDS.sizes, 0.2), {"b": 10}), 1000)
    restored.restore(first.state())
    ids = torch.randint(2, (50, 3), dtype=torch.int32)
    for trainer in (first, restored):
        weight = trainer.network.model.optional_inputs()[0].weight
        before = weight.detach().clone()
        trainer.learn([id_batch(FIELDS, ids, ids[:, 0].float())] * 2, 0.1)
        assert (weight != before).any(0).tolist() == weight.any(0).tolist() == [True, True, False, False]
