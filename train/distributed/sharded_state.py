"""Named tensors of which some are sharded: reading a rank's rows, and writing whole files a chunk at a time."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import gcd, lcm, prod
from pathlib import Path
from typing import BinaryIO

import torch

from clickcross.common.paths import open_atomically
from clickcross.train.backends.cpu.memory import CACHE_LINE_BYTES
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.sharding import WHOLE, Shard
from clickcross.train.tensor_files import DTYPES, HEADER_LENGTH_BYTES

# Of a table, this much at a time is gathered or copied.
CHUNK_BYTES = 8 << 20

State = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class StateSharding:
    """Which of a model's named tensors are sharded over a group. By default none are, and the rank is alone."""

    group: ProcessGroup = field(default_factory=ProcessGroup)
    # For each sharded tensor, the rows of all ranks together.
    rows: Mapping[str, int] = field(default_factory=dict)

    def shard_of(self, name: str) -> Shard:
        """Returns the rows of this tensor that this rank holds."""
        return self.group.shard if name in self.rows else WHOLE

    def chunks(self, tensors: State) -> Iterator[torch.Tensor]:
        """Yields on rank 0 the whole tensors in consecutive chunks, on the host. Every rank must iterate it."""
        for name, tensor in tensors.items():
            if name in self.rows:
                yield from self._gathered(tensor, self.rows[name])
            elif self.group.rank == 0:
                parts = tensor.split(chunk_rows(tensor)) if tensor.dim() else [tensor]
                yield from (part.cpu().contiguous() for part in parts)

    def save(self, path: Path, tensors: State) -> None:
        """Writes one safetensors file of the whole tensors, atomically. Every rank calls it, and rank 0 writes."""
        if self.group.rank == 0:
            with open_atomically(path) as file:
                self.write(file, tensors)
        else:
            for _ in self.chunks(self._in_file_order(tensors)):
                pass

    def write(self, file: BinaryIO, tensors: State) -> None:
        """Does rank 0's part of `save`. safetensors' own writer needs every tensor whole in memory."""
        tensors = self._in_file_order(tensors)
        type_names = {dtype: name for name, dtype in DTYPES.items()}
        entries = {}
        end = 0
        for name, tensor in tensors.items():
            shape = self._whole_shape(name, tensor)
            start = end
            end += prod(shape) * tensor.element_size()
            entries[name] = {"dtype": type_names[tensor.dtype], "shape": shape, "data_offsets": [start, end]}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-(HEADER_LENGTH_BYTES + len(header)) % CACHE_LINE_BYTES)
        file.write(len(header).to_bytes(HEADER_LENGTH_BYTES, "little") + header)
        for chunk in self.chunks(tensors):
            file.write(chunk.numpy().data)

    def _whole_shape(self, name: str, tensor: torch.Tensor) -> list[int]:
        return [self.rows[name], *tensor.shape[1:]] if name in self.rows else list(tensor.shape)

    def _in_file_order(self, tensors: State) -> State:
        """Orders the tensors so that each is aligned in a memory map, and rows of whole cache lines begin on one."""

        def alignment(name: str) -> int:
            tensor = tensors[name]
            return gcd(prod(self._whole_shape(name, tensor)) * tensor.element_size(), CACHE_LINE_BYTES)

        return {name: tensors[name] for name in sorted(tensors, key=alignment, reverse=True)}

    def _gathered(self, tensor: torch.Tensor, rows: int) -> Iterator[torch.Tensor]:
        group = self.group
        row_shape = tensor.shape[1:]
        step = chunk_rows(tensor)
        for start in range(0, rows, step):
            span = slice(start, min(start + step, rows))
            numbers = tensor[group.shard.local(span)].reshape(-1)
            parts = group.all_to_all([[numbers], *[[]] * (group.size - 1)])
            if group.rank == 0:
                chunk = tensor.new_empty(span.stop - start, *row_shape)
                for rank, part in enumerate(parts):
                    chunk[Shard(rank, group.size).within(start)] = part.view(-1, *row_shape)
                yield chunk.cpu()


def chunk_rows(tensor: torch.Tensor) -> int:
    """Returns how many of the tensor's rows make a chunk."""
    return CHUNK_BYTES // max(prod(tensor.shape[1:]) * tensor.element_size(), 1) + 1


def copy_rows(target: torch.Tensor, shard: Shard, source: torch.Tensor, source_shard: Shard = WHOLE) -> None:
    """Copies the rows that two shards of one tensor have in common. They may be of different numbers of ranks."""
    if shard == source_shard:
        target.copy_(source)
    elif (first := shard.first_shared_row(source_shard)) is not None:
        period = lcm(shard.ranks, source_shard.ranks)
        rows = source[first // source_shard.ranks :: period // source_shard.ranks]
        target[first // shard.ranks :: period // shard.ranks] = rows
