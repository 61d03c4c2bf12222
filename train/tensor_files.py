"""Writing safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from clickcross.features.files import atomically


def save_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> None:
    with atomically(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(dict(tensors), draft, metadata)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from None
        # safetensors makes its files private, and a server may run as another user.
        draft.chmod(mode)
