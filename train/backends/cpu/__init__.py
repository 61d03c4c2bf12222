"""The CPU back end: Numba kernels for the tables and the layers, oneDNN, and a tuned allocator."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from clickcross.train.backends.base import DeviceBackend, Layers, Lookup, Table
from clickcross.train.backends.cpu import memory
from clickcross.train.backends.cpu.linear import fast_linear, has_numba
from clickcross.train.data.batch import Batch
from clickcross.train.optim.sparse_adagrad import AdagradSettings, RowAdagrad

# Long lists go through in smaller micro-batches, so that their embeddings stay in the cache.
MICRO_BATCH_ITEMS = 200_000


class CpuBackend(DeviceBackend):
    """The back end of CPUs. Numba is imported only once a kernel is needed."""

    def has_native_bf16(self) -> bool:
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))

    def linear(self, layer: nn.Linear, x: torch.Tensor, relu: bool) -> torch.Tensor:
        result = fast_linear(layer, x, relu)
        return super().linear(layer, x, relu) if result is None else result

    def sum_by_row(self, values: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
        indices = rows.long()[:, None].expand_as(values)
        return values.new_zeros(count, values.shape[1]).scatter_add(0, indices, values)

    def table_optimizer(
        self, weight: torch.Tensor, settings: AdagradSettings, starts: Sequence[int]
    ) -> RowAdagrad:
        if not has_numba():
            return super().table_optimizer(weight, settings, starts)
        from clickcross.train.backends.cpu.adagrad import NumbaRowAdagrad

        return NumbaRowAdagrad(weight, settings, starts)

    def distinct_rows(
        self, rows: torch.Tensor, size: int, ranks: int
    ) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
        if not has_numba():
            return super().distinct_rows(rows, size, ranks)
        from clickcross.train.backends.cpu import exchange

        return exchange.distinct_rows(rows, size, ranks)

    def pair_buckets(self, hashes: torch.Tensor, pairs: torch.Tensor, buckets: int) -> torch.Tensor:
        if not has_numba() or torch.compiler.is_compiling():
            return super().pair_buckets(hashes, pairs, buckets)
        from clickcross.train.backends.cpu.kernels.embedding import pair_buckets

        return torch.from_numpy(pair_buckets(hashes.numpy(), pairs.numpy(), buckets))

    def add_to_rows(self, sums: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        if not has_numba():
            return super().add_to_rows(sums, rows, values)
        from clickcross.train.backends.cpu import exchange

        return exchange.add_to_rows(sums, rows, values)

    def prepare_for_training(self) -> None:
        memory.keep_freed_memory()

    def to_device(self, batches: Iterable[Batch], device: torch.device) -> Iterable[Batch]:
        return batches

    def micro_batches(self, batch: Batch, max_rows: int) -> Iterable[Batch]:
        items = sum(len(bag.ids) for bag in batch.features.bags)
        return batch.split(min(max_rows, max(1, MICRO_BATCH_ITEMS * len(batch) // (items + 1))))

    def freeze_layers(self, layers: Sequence[tuple[nn.Linear, bool]]) -> Layers:
        from clickcross.train.backends.cpu.frozen import FrozenLayers

        return FrozenLayers(layers)

    def freeze_table(self, *table: torch.Tensor) -> Table:
        from clickcross.train.backends.cpu.frozen import FrozenTable

        return FrozenTable(*table)

    def inference_lookup(self) -> Lookup:
        from clickcross.train.backends.cpu.adagrad import gather_rows

        return gather_rows

    def table_zeros(self, *shape: int) -> torch.Tensor:
        """Returns the memory for a table. Networks are built on the CPU, whatever device they then move to."""
        return memory.aligned_zeros(*shape)
