"""What Horovod's build is told, on folders laid out like NVIDIA's wheels. pip and the compilers are stand-ins."""

from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from clickcross.common.errors import InputError
from clickcross.train.distributed import cuda_toolkit, horovod_build

NCCL = ["nccl/lib/libnccl.so.2", "nccl/include/nccl.h"]
WHEELS = {
    "12.9": [*NCCL, "cuda_runtime/lib/libcudart.so.12", "cuda_nvcc/bin/ptxas"],
    "13.2": [*NCCL, "cu13/lib/libcudart.so.13"],
}


def write_program(path, output=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


def write_nvcc(folder, version):
    write_program(folder / "bin/nvcc", f"Cuda compilation tools, release {version}, V{version}.86")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the install beside a torch of this CUDA, and returns the build's variables and the links that it had."""
    nvidia = tmp_path / "site-packages/nvidia"
    for program in ("c++", "make"):
        write_program(tmp_path / "tools/bin" / program)
    for name, value in {"PATH": tmp_path / "tools/bin", "XDG_CACHE_HOME": tmp_path, "CXX": "c++"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(cuda_toolkit, "SYSTEM_CUDA", tmp_path / "cuda")
    built = []

    def pip(command, env=None):
        if "wheel" in command and env:
            (out := Path(command[-2])).mkdir()
            (out / "horovod.whl").touch()
            links = Path(env["HOROVOD_NCCL_LIB"]).glob("*.so")
            built.extend([env, sorted(str(link.resolve().relative_to(nvidia)) for link in links)])
        elif command[-1] == "cuda-toolkit[nvcc,cccl,crt,nvvm]==13.2.2":
            write_nvcc(nvidia / "cu13", "13.2")

    def install(cuda, files=None):
        for file in WHEELS[cuda] if files is None else files:
            write_program(nvidia / file)

        def version(name):
            # torch for CUDA 12 may depend on each wheel by its own name.
            if cuda != "13.2":
                raise metadata.PackageNotFoundError(name)
            return "13.2.2"

        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(horovod_build, "_call", pip)
        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(horovod_build, "_extra_requirements", list)
        monkeypatch.setattr(
            metadata, "distribution", lambda name: SimpleNamespace(locate_file=lambda _: nvidia)
        )
        horovod_build.install_horovod()
        return built

    return install


def test_cuda_13_is_built_from_wheels_alone(install, tmp_path):
    write_nvcc(tmp_path / "cuda", "13.0")
    env, links = install("13.2")
    assert env["HOROVOD_CUDA_HOME"] == str(tmp_path / "site-packages/nvidia/cu13")
    assert links == ["cu13/lib/libcudart.so.13", "nccl/lib/libnccl.so.2"]


@pytest.mark.parametrize("folder", ["chosen", "tools", "cuda-12", "cuda"])
def test_cuda_12_takes_the_machines_compiler_and_torchs_nccl(folder, install, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "chosen"))
    write_nvcc(tmp_path / "cuda", "13.0")
    write_nvcc(tmp_path / folder, "12.6")
    env, links = install("12.9")
    assert env["HOROVOD_CUDA_HOME"] == str(tmp_path / folder)
    assert Path(env["HOROVOD_NCCL_INCLUDE"], "nccl.h").exists() and links == ["nccl/lib/libnccl.so.2"]


def test_what_is_missing_is_named_and_nothing_is_cached(install, tmp_path):
    with pytest.raises(InputError, match=r"needs the NCCL that pip installs.*--backend torch"):
        install("12.9", files=[])
    with pytest.raises(
        InputError, match=r"nvcc of CUDA 12, which its wheels do not hold\. Install.*CUDA_HOME"
    ):
        install("12.9")
    write_nvcc(tmp_path / "cuda", "11.8")
    with pytest.raises(InputError, match="cuda is of CUDA 11"):
        install("12.9")
    assert not list(tmp_path.glob("clickcross/horovod/*"))
