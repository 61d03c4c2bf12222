"""These tests need no Spark. Without a GPU, those that can run on the CPU do, with Triton's interpreter."""

import os

import pytest
import torch

from clickcross.train.backends.base import DeviceBackend
from clickcross.train.backends.cuda import CudaBackend

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def exact_products(request, monkeypatch):
    """TF32 would hide small faults among its rounding errors."""
    if "tf32" not in request.node.name:
        monkeypatch.setattr(CudaBackend, "fast_products", DeviceBackend.fast_products)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def gpu(device):
    if device.type != "cuda":
        pytest.skip("there is no GPU")
    return device
