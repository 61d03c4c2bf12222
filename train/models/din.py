from itertools import pairwise

import torch
from torch import nn

from clickcross.train.layers import WITHOUT_LINEAR_PART, Crossing, Linear, Logit
from clickcross.train.options import MlpOptions


class Model(Crossing):
    """Deep Interest Network (Zhou et al. 2018, "Deep Interest Network for Click-Through Rate Prediction").

        interest = sum over the sequence's items k_j of a(k_j, the candidate) k_j
        logit = MLP([the profile, interest, the candidate, the context])

    The activation unit a is in nn/attention.py, since every model's sequences go through it. So interest arrives as
    fields of x0, which is [rows, fields * embedding_dim]. The MLP has the paper's PReLU. Its Dice is left out, as
    batch statistics would make a row's gradient depend on the other rows of its rank.
    """

    options_class = MlpOptions
    linear_features = False
    takes_dense = True
    embedding_defaults = WITHOUT_LINEAR_PART

    def __init__(self, fields: int, options: MlpOptions) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise([fields * options.embedding_dim, *options.hidden]):
            self.layers.extend([Linear(inputs, outputs), nn.PReLU(outputs), nn.Dropout(options.dropout)])
        self.logit = Logit(options.hidden[-1])

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.logit(self.layers(embedded.flatten(1)))
