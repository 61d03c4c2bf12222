"""The exchange of table rows on a device, by a rank that is its own only peer."""

import pytest
import torch

from clickcross.train.backends.cuda.adagrad import TritonRowAdagrad
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.table_exchange import DistributedExchange, TableExchange
from clickcross.train.optim.sparse_adagrad import AdagradSettings, RowAdagrad

ROWS = 50
# On a rank, a small field may have no row.
STARTS = [0, 0, 7, 7, 30, ROWS]


@pytest.mark.parametrize("sharded_rows", [{}, {"table": ROWS}])
def test_a_step_through_the_exchange_equals_a_direct_one(device, sharded_rows):
    def weights(optimizer_class, exchange_of):
        torch.manual_seed(0)
        optimizer = optimizer_class(torch.randn(ROWS, 3).to(device), AdagradSettings(0.3, 2), STARTS)
        optimizer.prior_stds.copy_(torch.linspace(0.2, 1, len(STARTS)))
        exchange = exchange_of({"table": optimizer})
        source = exchange.sources["table"]
        for now, count in (0.1, 80), (0.2, 0), (0.4, 9):
            (lookups,) = exchange.fetch([{"table": torch.randint(ROWS, (count,)).int().to(device)}])
            source.add(lookups["table"], source.lookup(lookups["table"]).sin())
            exchange.sum_gradients([torch.ones(2, device=device)])
            optimizer.step(torch.tensor(now, dtype=torch.float64, device=device))
        return optimizer.weight

    torch.testing.assert_close(
        weights(TritonRowAdagrad, lambda tables: DistributedExchange(tables, sharded_rows, ProcessGroup())),
        weights(RowAdagrad, TableExchange),
    )
