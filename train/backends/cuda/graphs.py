"""Replaying a training step as a CUDA graph, since launching its kernels one by one takes longer than running them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from clickcross.train.backends.base import Changed, StepRunner, Work
from clickcross.train.backends.comparison import run_beside
from clickcross.train.backends.cuda.padding import padded
from clickcross.train.data.batch import Batch

log = logging.getLogger(__name__)

# Batches of any further shapes are stepped without a graph.
MAX_GRAPHS = 32
# The second replay is the first that could show a value which the capture froze.
CHECKED_REPLAYS = 2


@dataclass
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    replays: int = 0

    def replay(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for target, source in zip(self.inputs, inputs, strict=True):
            target.copy_(source)
        self.graph.replay()
        self.replays += 1
        return self.outputs


class GraphRunner(StepRunner):
    """Keeps a graph for each shape of batch that recurs. Padding keeps those shapes few.

    A graph's first replays are held against the work itself. After one that differs, no graph is used.
    """

    def __init__(self) -> None:
        self._seen = set[tuple[int, ...]]()
        self._captured = dict[tuple[int, ...], _Captured]()
        self._room = MAX_GRAPHS
        # A step's outputs are used before the next one runs, so all graphs can work in the same memory.
        self._pool = torch.cuda.graph_pool_handle()

    @property
    def graph_count(self) -> int:
        return len(self._captured)

    def prepare(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        return (padded(batch, pin=True) for batch in batches)

    def run(
        self, work: Work, batch: Batch, *tensors: torch.Tensor, changed: Changed | None = None
    ) -> list[torch.Tensor]:
        """Runs or replays the work. It must not wait for the device, and must change its state in place."""
        inputs = [*batch.tensors(), *tensors]
        shape = tuple(tensor.shape[0] for tensor in inputs)
        if shape in self._seen and shape not in self._captured and self.graph_count < self._room:
            self._captured[shape] = self._capture(
                work, batch.map(torch.empty_like), *map(torch.empty_like, tensors)
            )
        if (captured := self._captured.get(shape)) is None:
            self._seen.add(shape)
            # This also compiles and loads the kernels, which cannot be done during a capture.
            return work(batch, *tensors)
        if captured.replays >= CHECKED_REPLAYS:
            return captured.replay(inputs)
        outputs, is_faithful = run_beside(
            partial(work, batch, *tensors),
            partial(captured.replay, inputs),
            changed(batch) if changed else (),
            batch.clicks.device,
        )
        if not is_faithful:
            log.warning(
                "A replayed step differs from the plain one, so training goes on without CUDA graphs."
            )
            self._captured.clear()
            self._room = 0
        return outputs

    def _capture(self, work: Work, batch: Batch, *tensors: torch.Tensor) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = work(batch, *tensors)
        return _Captured(graph, [*batch.tensors(), *tensors], outputs)
