"""Finds the CUDA compiler and the NCCL that Horovod's build needs, to match the installed torch."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from clickcross.common.errors import InputError

# NVIDIA's wheels hold nvcc from this release on. That of CUDA 12 has only ptxas.
FIRST_CUDA_WITH_NVCC_WHEEL = 13
SYSTEM_CUDA = Path("/usr/local/cuda")
ALTERNATIVE = "Or train with `--backend torch`, which needs no build."


def nccl_environment(nvidia: Path, cuda_major: int, links: Path) -> dict[str, str]:
    """Returns the variables that point Horovod's build at CUDA and NCCL.

    NCCL is that of torch's wheels. So is CUDA if they hold a compiler, and otherwise it is the machine's toolkit.

    Args:
        nvidia: The folder of NVIDIA's wheels in site-packages.
        cuda_major: The major version of the CUDA that torch was built with.
        links: A folder in which to make links to the libraries.

    Raises:
        InputError: There is no wheel of NCCL, or no compiler of this major version.
    """
    if not (nccl := next(nvidia.glob("nccl/lib/libnccl.so.*"), None)):
        raise InputError(
            f"Building Horovod needs the NCCL that pip installs with torch, and {nvidia} has none. "
            f"Install torch with pip. {ALTERNATIVE}"
        )
    cuda = _toolkit_folder(nvidia, cuda_major)
    # The wheels hold only numbered libraries, and the linker asks for the plain names.
    (links / "libnccl.so").symlink_to(nccl)
    if runtime := next(cuda.glob("lib/libcudart.so.*"), None):
        (links / "libcudart.so").symlink_to(runtime)
    return {
        "PATH": f"{cuda / 'bin'}{os.pathsep}{os.environ['PATH']}",
        # nvcc refuses any GCC that is newer than itself. It has one small file of copying kernels to compile.
        # Unless a standard is named, it parses C++17 in headers that GCC 16 has prepared for C++20.
        "NVCC_APPEND_FLAGS": "-allow-unsupported-compiler -std=c++20",
        "CUDA_HOME": str(cuda),
        "HOROVOD_CUDA_HOME": str(cuda),
        "CMAKE_LIBRARY_PATH": str(links),
        "LIBRARY_PATH": f"{cuda / 'lib'}{os.pathsep}{links}",
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_NCCL_INCLUDE": str(nvidia / "nccl" / "include"),
        "HOROVOD_NCCL_LIB": str(links),
    }


def _toolkit_folder(nvidia: Path, cuda_major: int) -> Path:
    """Returns the first folder with a `bin/nvcc` of this major version."""
    on_path = shutil.which("nvcc")
    candidates = [
        nvidia / f"cu{cuda_major}",
        os.environ.get("CUDA_HOME"),
        on_path and Path(on_path).resolve().parent.parent,
        f"{SYSTEM_CUDA}-{cuda_major}",
        SYSTEM_CUDA,
    ]
    others = ""
    for folder in map(Path, filter(None, candidates)):
        if (found := _major_version(folder / "bin" / "nvcc")) == cuda_major:
            return folder
        if found and not others:
            others = f" The one in {folder} is of CUDA {found}."
    raise InputError(
        f"Building Horovod for this torch needs the nvcc of CUDA {cuda_major}, which its wheels do not hold.{others} "
        f"Install the CUDA {cuda_major} toolkit and set CUDA_HOME to its folder, or install a torch for CUDA "
        f"{FIRST_CUDA_WITH_NVCC_WHEEL}. {ALTERNATIVE}"
    )


def _major_version(nvcc: Path) -> int | None:
    if not shutil.which(nvcc):
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    return int(release[1]) if (release := re.search(r"release (\d+)", banner)) else None
