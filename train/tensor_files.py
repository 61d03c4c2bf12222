"""Mapping safetensors files into memory."""

import json
import mmap
import shutil
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from clickcross.common.errors import DamagedFile, reading_stored
from clickcross.common.paths import is_remote, local_copy

LARGE_TENSOR_BYTES = 32 << 20
HEADER_LENGTH_BYTES = 8
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def map_tensors(path: Path, *, writable: bool = False, snapshot: bool = False) -> dict[str, torch.Tensor]:
    """Returns a file's tensors as views of a shared memory map, which takes none of the process's own memory.

    safetensors' own map is private, so the system reserves memory for all of it. The tensors outlive the file's
    deletion, and its replacement by a rename. A file on S3 is downloaded to the temporary folder first.

    Args:
        path: A safetensors file.
        writable: Whether changes to the tensors go to the file. Otherwise a change ends the process.
        snapshot: Whether a file that could hold a large tensor is mapped from a copy in the temporary folder, so that
            it may be overwritten in place.

    Raises:
        DamagedFile: The file is missing, unreadable, or not of the length that it states.
    """
    with reading_stored(path), local_copy(path) as local, ExitStack() as stack:
        if snapshot and not is_remote(path) and local.stat().st_size > LARGE_TENSOR_BYTES:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="clickcross-"))
            local = shutil.copyfile(local, Path(scratch, path.name))
        with local.open("r+b" if writable else "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        start = HEADER_LENGTH_BYTES + int.from_bytes(memory[:HEADER_LENGTH_BYTES], "little")
        if start > len(memory):
            raise DamagedFile(path)
        header = json.loads(memory[HEADER_LENGTH_BYTES:start])
        header.pop("__metadata__", None)
        if start + max((entry["data_offsets"][1] for entry in header.values()), default=0) != len(memory):
            raise DamagedFile(path)
        try:
            return {name: _view(memory, start, **entry) for name, entry in header.items()}
        except RuntimeError:
            raise DamagedFile(path) from None


def _view(
    memory: mmap.mmap, start: int, dtype: str, shape: list[int], data_offsets: list[int]
) -> torch.Tensor:
    first, last = data_offsets
    if first == last:
        return torch.empty(shape, dtype=DTYPES[dtype])
    # torch has no read-only tensors, and says so.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        data = torch.from_numpy(np.frombuffer(memory, np.uint8, last - first, start + first))
    return data.view(DTYPES[dtype]).view(shape)


def is_large(tensor: torch.Tensor) -> bool:
    """Returns whether readers leave this tensor on disk. They copy a smaller one."""
    return tensor.nbytes > LARGE_TENSOR_BYTES


def scratch_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy that may be changed. That of a large tensor is mapped from a nameless temporary file."""
    if not (is_large(tensor) and tensor.is_cpu):
        return tensor.clone()
    with tempfile.TemporaryFile(prefix="clickcross-") as file:
        # Written first, since a full disk is then an error, and under a map it would end the process.
        file.write(tensor.numpy().data)
        file.flush()
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=tensor.dtype).view(tensor.shape)
