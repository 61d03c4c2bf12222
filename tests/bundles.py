"""Tiny bundles and warehouses of them, made from a stored one with no Spark and no training."""

import shutil
from datetime import timedelta

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from support import released_project

from clickcross.serving.bundle import Checksum, Manifest
from clickcross.serving.model_registry import Registry
from clickcross.train.data.fields import Fields
from clickcross.train.engine.outcome import WEIGHTS_FILE
from clickcross.train.nn.network import Network


def stored_registry(folder):
    """A project with two DeepFM bundles, and its registry. They have ids, numbers, a time, histories and crosses.

    The folder `export` holds the champion's export.
    """
    project = released_project(folder, "format-3")
    return project, Registry(project.warehouse / "models")


def variant(bundle, number, parent=None, noise=0.05):
    """A copy of a bundle, beside it or in `parent`, with an id and weights of its own. Returns its folder."""
    manifest = Manifest.load(bundle)
    manifest.id = f"{manifest.id[:-10]}{number:010}"
    manifest.created += timedelta(microseconds=number)
    folder = shutil.copytree(bundle, (parent or bundle.parent) / manifest.id)
    rng = np.random.default_rng(number)
    weights = load_file(folder / WEIGHTS_FILE)
    for name, values in weights.items():
        if name.endswith("weight"):
            weights[name] = values + rng.normal(0, noise, values.shape).astype(values.dtype)
    save_file(weights, folder / WEIGHTS_FILE)
    manifest.checksums[WEIGHTS_FILE] = Checksum.of(folder / WEIGHTS_FILE)
    manifest.save(folder)
    return folder


def damage(path):
    """Flips one bit near the end of a file. It still opens, so only its checksum tells."""
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)


def untrained_bundle(folder, encoding, **model):
    """A bundle of this encoding with random weights, whose other records are a stored one's. Returns its folder."""
    manifest = Manifest.load(stored_registry(folder)[1].folder())
    manifest.config["model"] = model
    manifest.checksums = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Network(Fields.of(encoding), manifest.model)
        for table in network.all_tables.values():
            table.weight.normal_(0, 0.3)
    (bundle := folder / "bundle").mkdir()
    save_file({name: tensor.numpy() for name, tensor in network.state_dict().items()}, bundle / WEIGHTS_FILE)
    encoding.save(bundle)
    manifest.save(bundle)
    return bundle
