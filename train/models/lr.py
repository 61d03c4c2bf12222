import torch

from clickcross.train.layers import Crossing


class Model(Crossing):
    """Logistic regression: logit = bias + a weight per value and per explicit cross.

    That is the network's linear part alone, so nothing is added here.
    """

    embeds = False

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return embedded.new_zeros(len(embedded))
