"""A model as a user would plug it in."""

from torch import nn

from clickcross.train.layers import Crossing


class Gated(Crossing):
    def __init__(self, fields, embedding_dim, inner=2):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(fields * embedding_dim, 2 * inner), nn.GLU(), nn.Dropout(0.1))

    def forward(self, embedded):
        return self.layers(embedded.flatten(1)).sum(1)
