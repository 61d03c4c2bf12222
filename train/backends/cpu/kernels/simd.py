"""Vector instructions, for the loops that Numba would not keep in registers."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen

# The features that Numba compiles for. They are in its cache's key, so a cached kernel has the same vectors.
_FEATURES = (
    codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)
# The floats in a vector register.
LANES = 16 if "+avx512f" in _FEATURES else 8
HAS_AVX2 = "+avx2" in _FEATURES


def broadcast(builder: Any, number: Any, lanes: int) -> Any:
    """Returns a vector with this number in each lane."""
    first = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))


def multiply_add(builder: Any, left: Any, right: Any, total: Any) -> None:
    """Adds the product of two vectors of floats to the vector that `total` points to."""
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(left.type, [left.type] * 3), f"llvm.fmuladd.v{left.type.count}f32"
    )
    builder.store(builder.call(function, [left, right, builder.load(total)]), total)
