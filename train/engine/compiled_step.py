"""The dense step as one compiled graph, whose fused kernels pass over the embeddings fewer times."""

import logging
from collections.abc import Sequence
from functools import cached_property

import torch

from clickcross.train.backends.comparison import agree, same_random_numbers
from clickcross.train.data.batch import Batch
from clickcross.train.engine.dense_step import DenseStep, Loss

log = logging.getLogger(__name__)

# Kernels are not chosen by timing, which would change the order of sums, and dropout draws as without the compiler.
OPTIONS: dict[str, str | int | bool] = {"deterministic": True, "fallback_random": True}
# The compiler takes a length of 0 or 1 for a constant.
MIN_ROWS = 2
# Fused kernels round to bf16 in fewer places, which moves a gradient by a few hundredths of its norm.
TOLERANCE = 0.1


class CompiledStep(DenseStep):
    """A `DenseStep` that is compiled on its first batch. If that fails, or changes the gradients, it runs plainly.

    Attributes:
        is_compiled: Whether the compiled form is in use, or None before the first batch.
    """

    is_compiled: bool | None = None

    def gradients(self, batch: Batch, *vectors: torch.Tensor) -> list[torch.Tensor]:
        if len(batch) < MIN_ROWS:
            return super().gradients(batch, *vectors)
        if self.is_compiled is None:
            self.is_compiled = self._compiles_faithfully(batch, vectors)
        return self._gradients_of(self._compiled_loss if self.is_compiled else self.loss, batch, vectors)

    @cached_property
    def _graph(self) -> Loss:
        return torch.compile(self.loss, fullgraph=True, options=dict(OPTIONS))

    def _compiled_loss(self, batch: Batch, vectors: Sequence[torch.Tensor]) -> torch.Tensor:
        # One graph then serves batches of every length.
        for tensor in (*batch.tensors(), *vectors):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._graph(batch, vectors)

    def _compiles_faithfully(self, batch: Batch, vectors: Sequence[torch.Tensor]) -> bool:
        device = batch.clicks.device
        with same_random_numbers(device):
            expected = self._gradients_of(self.loss, batch, vectors)
        try:
            with same_random_numbers(device):
                actual = self._gradients_of(self._compiled_loss, batch, vectors)
        except Exception as error:
            log.warning(
                "The model cannot be compiled, so training is slower: %s", str(error).partition("\n")[0]
            )
            return False
        # The dense weights are compared as a whole, since a bias's gradient may be near zero.
        tables = len(vectors)
        parts = [*(slice(table, table + 1) for table in range(tables)), slice(tables, None)]
        if not all(agree(actual[part], expected[part], TOLERANCE) for part in parts):
            log.warning(
                "The compiled model has other gradients than the plain one, so the plain one is used."
            )
            return False
        return True
