"""Ranks that are threads of this process, for quick tests of what ranks do with files."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch

from clickcross.train.distributed.collectives import ProcessGroup


class ThreadGroup(ProcessGroup):
    def __init__(self, rank, posted, barrier):
        self.rank = rank
        self.size = len(posted)
        self._posted = posted
        self._barrier = barrier

    def _gather(self, value):
        self._posted[self.rank] = value
        self._barrier.wait()
        values = list(self._posted)
        self._barrier.wait()
        return values

    def all_reduce(self, tensor):
        tensor.copy_(sum(self._gather(tensor.clone())))

    def _all_to_all(self, sent, sizes, lengths, summed):
        parts = [messages[self.rank] for messages in self._gather(sent.split(sizes))]
        return torch.cat(parts), list(map(len, parts))


def on_threads(ranks, work):
    """Returns each rank's result of `work(group)`."""
    posted = [None] * ranks
    barrier = Barrier(ranks, timeout=30)
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(work, [ThreadGroup(rank, posted, barrier) for rank in range(ranks)]))
