"""How the matrices that project vectors start, and how fast they learn."""

from collections.abc import Mapping
from math import sqrt

import torch

from clickcross.train.nn.network import Network
from clickcross.train.nn.tables.projection import ProjectingTable
from clickcross.train.optim.sparse_adagrad import RowAdagrad

# Every row of the logs trains a matrix, so it needs none of the caution that suits the embeddings of rare ids.
PRIOR_STD = 0.5
INIT_STD = 0.1
# A longer vector learns more slowly: its dimensions tend to move together, so their steps add up.
FULL_RATE_DIM = 128


@torch.no_grad()
def set_vector_priors(network: Network, optimizers: Mapping[str, RowAdagrad]) -> None:
    """Sets each matrix's prior std, learning rate and initial weights, which are alike in every model.

    Call it before the first step. A vector field's linear weights keep the prior std that the sample gave them.
    """
    defaults = network.model.embedding_defaults
    for name, table in network.all_tables.items():
        if not isinstance(table, ProjectingTable):
            continue
        table.clear_pretrained_rows()
        optimizer = optimizers[name]
        for field, rows in table.matrix_rows.items():
            index = table.row_ranges.index(rows)
            optimizer.rate_factors[index] = min(1, sqrt(FULL_RATE_DIM / (rows.stop - rows.start)))
            if table is network.deep:
                optimizer.rate_factors[index] /= defaults.learning_rate_factor
                table.local_rows(rows).mul_(INIT_STD / (defaults.init_std or 1))
            if table is network.deep or field not in network.vectors.scales:
                optimizer.prior_stds[index] = PRIOR_STD
