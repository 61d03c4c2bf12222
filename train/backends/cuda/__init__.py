"""The CUDA back end: Triton kernels for the tables, copies that overlap the steps, and CUDA graphs."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from subprocess import CalledProcessError

import torch

from clickcross.train.backends.base import DeviceBackend, StepRunner, matmul_precision
from clickcross.train.backends.cpu.memory import keep_freed_memory
from clickcross.train.backends.cuda.graphs import GraphRunner
from clickcross.train.backends.cuda.transfer import copy_ahead
from clickcross.train.data.batch import Batch
from clickcross.train.optim.sparse_adagrad import AdagradSettings, RowAdagrad

log = logging.getLogger(__name__)

MIN_ROWS_TO_COMPILE = 200_000_000


class CudaBackend(DeviceBackend):
    """The back end of NVIDIA GPUs. Triton is imported only once a kernel is needed."""

    def has_native_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def table_optimizer(
        self, weight: torch.Tensor, settings: AdagradSettings, starts: Sequence[int]
    ) -> RowAdagrad:
        if not _triton_works():
            return super().table_optimizer(weight, settings, starts)
        from clickcross.train.backends.cuda.adagrad import TritonRowAdagrad

        return TritonRowAdagrad(weight, settings, starts)

    def prepare_for_training(self) -> None:
        # The stream's blocks are in the host's memory.
        keep_freed_memory()

    def to_device(self, batches: Iterable[Batch], device: torch.device) -> Iterable[Batch]:
        return copy_ahead(batches, device)

    def fast_products(self) -> AbstractContextManager[None]:
        # TF32: the range of fp32, with 10 bits of mantissa.
        return matmul_precision("high")

    def is_worth_compiling(self, rows: float) -> bool:
        return rows >= MIN_ROWS_TO_COMPILE and _triton_works()

    def step_runner(self, is_static: bool) -> StepRunner:
        return GraphRunner() if is_static else StepRunner()


@cache
def _triton_works() -> bool:
    """Triton builds its launcher with a C compiler, which slim images lack."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except (ImportError, RuntimeError, OSError, CalledProcessError) as error:
        log.warning("Training is slower without Triton, which needs gcc and Python's headers: %s", error)
        return False
    return True
