"""The vectors that a network projects: those of its vector fields, and the pretrained ones of its ids."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.data.standardize import moments_of, standardized
from clickcross.train.nn.tables.allocation import table_memory


class VectorScale(nn.Module):
    """Standardizes one field's vectors: [rows, dim] -> [rows, dim]."""

    moments: torch.Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(2, dim))

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return standardized(vectors, self.moments)


class PretrainedVectors(nn.Module):
    """One field's vectors as its file has them. No optimizer sees them.

    It maps ids [n] to their standardized vectors [n, dim]. An id that the file lacks gets zeros.
    """

    vectors: torch.Tensor
    has_vector: torch.Tensor

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("vectors", table_memory(size, dim))
        self.register_buffer("has_vector", torch.zeros(size, dtype=torch.bool))
        self.scale = VectorScale(dim)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.scale(self.vectors.index_select(0, ids)) * self.has_vector.index_select(0, ids)[:, None]


class VectorInputs(nn.Module):
    """What all the tables of a network share of its vectors.

    Attributes:
        scales: That of each vector field.
        pretrained: The vectors of each field that has a file of them.
    """

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        self.scales = {name: VectorScale(dim) for name, dim in fields.dims.items()}
        self.pretrained = {
            name: PretrainedVectors(fields.sizes[name], dim) for name, dim in fields.pretrained.items()
        }
        # By position, since a field's name need not suit a module.
        self.of_fields = nn.ModuleList(self.scales.values())
        self.of_ids = nn.ModuleList(self.pretrained.values())

    @property
    def moments(self) -> list[torch.Tensor]:
        """The tensors that `standardize` fills."""
        return [scale.moments for scale in self.modules() if isinstance(scale, VectorScale)]

    def fill(self, pretrained: Mapping[str, np.ndarray]) -> None:
        """Takes each field's pretrained vectors [ids, dim], which are NaN for an id that has none."""
        for name, module in self.pretrained.items():
            vectors = module.vectors.copy_(torch.from_numpy(pretrained[name]))
            module.has_vector.copy_(~vectors[:, 0].isnan())
            vectors.nan_to_num_(0)

    def pretrained_state(self, prefix: str) -> dict[str, torch.Tensor]:
        """Returns the entries of `state_dict` that `fill` sets. A warm start keeps them, since ids move."""
        return {
            name: tensor for name, tensor in self.state_dict(prefix=prefix).items() if "moments" not in name
        }

    def standardize(self, sample: Sequence[Features]) -> None:
        """Sets the moments: a vector field's from these rows, and pretrained vectors' from all of them."""
        for name, scale in self.scales.items():
            scale.moments.copy_(moments_of(torch.cat([features[name] for features in sample])))
        for module in self.pretrained.values():
            module.scale.moments.copy_(moments_of(module.vectors, module.has_vector))

    def erase(self, ids: Mapping[str, np.ndarray]) -> None:
        """Removes the pretrained vectors of these ids of each field."""
        for name in self.pretrained.keys() & ids.keys():
            self.pretrained[name].vectors[ids[name]] = 0
            self.pretrained[name].has_vector[ids[name]] = False
