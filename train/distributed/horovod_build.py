"""Builds Horovod against the installed torch: always with Gloo, and with NCCL for a CUDA torch."""

import logging
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

from clickcross.common.errors import ClickcrossError, InputError
from clickcross.common.paths import atomically, cache_folder
from clickcross.common.resources import cpu_count
from clickcross.train.distributed.cuda_toolkit import FIRST_CUDA_WITH_NVCC_WHEEL, nccl_environment

log = logging.getLogger(__name__)

HOROVOD = "horovod==0.28.1"
# Every compiler call goes through this. Horovod hard-codes C++14 where torch needs C++20; the last -std flag wins.
# Newer GCCs also miss two headers that it never includes, and refuse a template that it never uses.
# Its ranks would also listen wherever the host's name leads, whatever interface they were told to use.
LAUNCHER = """#!/bin/sh
for file; do case "$file" in */gloo_context.cc)
    sed -i '/::InitializeForProcessSet/,/CreateDevice/s/= gloo_iface_;/= global_context.gloo_iface_;/' "$file"
esac; done
exec "$@" -std=c++20 -include cstdint -include string -Wno-template-body -g0
"""
PIP = [sys.executable, "-P", "-m", "pip", "--disable-pip-version-check"]


def install_horovod() -> Path:
    """Installs Horovod into this environment and returns the wheel, which is built once per torch."""
    import torch

    if find_spec("pip") is None:
        _call([sys.executable, "-m", "ensurepip"])
    _call([*PIP, "install", *_extra_requirements()])
    gpus = os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST", "all").replace(",", "_")
    built_for = f"{sys.implementation.cache_tag}-torch{torch.__version__}-{gpus}"
    folder = cache_folder() / "horovod" / f"{built_for}-{crc32(LAUNCHER.encode()):x}"
    if not folder.exists():
        with atomically(folder) as draft:
            _build(draft, torch.version.cuda)
    wheel = next(folder.glob("*.whl"))
    _call([*PIP, "install", "--no-deps", "--force-reinstall", str(wheel)])
    return wheel


def _extra_requirements() -> list[str]:
    listed = metadata.requires("clickcross") or []
    return [line.split(";")[0] for line in listed if 'extra == "horovod"' in line]


def _build(out: Path, cuda_version: str | None) -> None:
    if not (shutil.which(os.environ.get("CXX", "c++")) and shutil.which("make")):
        raise InputError(
            "Building Horovod needs a C++ compiler and make. On Debian or Ubuntu: sudo apt-get install g++ make"
        )
    with tempfile.TemporaryDirectory() as scratch:
        env = {
            **os.environ,
            "HOROVOD_CMAKE": str(Path(sysconfig.get_path("scripts"), "cmake")),
            "HOROVOD_WITH_PYTORCH": "1",
            "HOROVOD_WITH_GLOO": "1",
            "HOROVOD_WITHOUT_MPI": "1",
            "HOROVOD_WITHOUT_TENSORFLOW": "1",
            "HOROVOD_WITHOUT_MXNET": "1",
            # Its Gloo asks for a CMake older than any that CMake 4 still imitates.
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
            "MAKEFLAGS": f"-j{min(cpu_count(), 8)}",
            "CMAKE_TOOLCHAIN_FILE": str(_toolchain(Path(scratch))),
        }
        if cuda_version:
            cuda_major = int(cuda_version.partition(".")[0])
            _install_nvcc(cuda_major)
            nvidia = Path(str(metadata.distribution("torch").locate_file("nvidia")))
            env |= nccl_environment(nvidia, cuda_major, Path(scratch))
        log.info(
            "Building Horovod with %s; this takes a few minutes, once.", "NCCL" if cuda_version else "Gloo"
        )
        flags = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", str(out)]
        _call([*PIP, "wheel", *flags, HOROVOD], env)


def _toolchain(scratch: Path) -> Path:
    """Writes a toolchain file that sets the launcher. Horovod would replace one from the environment with ccache."""
    launcher = scratch / "launcher"
    launcher.write_text(LAUNCHER)
    toolchain = scratch / "toolchain.cmake"
    toolchain.write_text(f'set(CMAKE_CXX_COMPILER_LAUNCHER sh "{launcher}")\n')
    return toolchain


def _install_nvcc(cuda_major: int) -> None:
    """Installs the compiler's wheels beside torch's own, if torch has such wheels and they hold one."""
    if cuda_major >= FIRST_CUDA_WITH_NVCC_WHEEL:
        with suppress(metadata.PackageNotFoundError):
            _call([*PIP, "install", f"cuda-toolkit[nvcc,cccl,crt,nvvm]=={metadata.version('cuda-toolkit')}"])


def _call(command: list[str], env: dict[str, str] | None = None) -> None:
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        # A compiler's complaint lies far above the traceback that ends pip's output.
        lines = done.stdout.splitlines()
        first = next(
            (index for index, line in enumerate(lines) if "error:" in line and "subprocess" not in line), -40
        )
        ending = "\n".join(lines[first:][:40])
        raise ClickcrossError(f"Installing Horovod failed at `{' '.join(command)}`:\n{ending}")
