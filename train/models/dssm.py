from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from clickcross.common.errors import InputError
from clickcross.train.layers import WITHOUT_LINEAR_PART, Crossing, Mlp
from clickcross.train.options import EmbeddedFields, MlpOptions


class Options(MlpOptions):
    """The options of `dssm`."""

    # The fields of the first tower. None means the first half.
    tower: Annotated[list[str] | None, EmbeddedFields] = Field(None, min_length=1)


class Model(Crossing):
    """Two towers (Huang et al. 2013, "Learning Deep Structured Semantic Models for Web Search").

        logit = g cos(MLP_a(the fields of `tower`), MLP_b(the other fields))

    Each tower gives [rows, hidden[-1]]. They meet only in the cosine, which makes this the control for crossing late.
    """

    options_class = Options
    linear_features = False
    # It would show the candidate to the other tower.
    takes_attention = False
    embedding_defaults = WITHOUT_LINEAR_PART
    order: torch.Tensor

    def __init__(self, field_names: Sequence[str], options: Options) -> None:
        super().__init__()
        first = set(options.tower or field_names[: len(field_names) // 2])
        self.sizes = [len(first), len(field_names) - len(first)]
        if 0 in self.sizes:
            raise InputError("dssm needs a field in each tower: model.tower lists those of the first.")
        order = sorted(range(len(field_names)), key=lambda index: field_names[index] not in first)
        self.register_buffer("order", torch.tensor(order), persistent=False)
        # With no ReLU at the end, so that a cosine can be negative.
        self.towers = nn.ModuleList(
            nn.Sequential(*list(Mlp(size * options.embedding_dim, options.hidden))[:-1])
            for size in self.sizes
        )
        self.gain = nn.Parameter(torch.tensor(3.0))

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        sides = embedded.index_select(1, self.order).split(self.sizes, 1)
        a, b = (
            tower(side.flatten(1)).to(self.gain.dtype) for tower, side in zip(self.towers, sides, strict=True)
        )
        return self.gain * nn.functional.cosine_similarity(a, b)
