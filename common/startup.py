"""Shortens the start of a process that only serves."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _NoPandas:
    """An import hook under which pandas is not installed."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Wraps a server's imports, which make no garbage and need no pandas.

    Arrow looks for pandas once, at its first array, and imports it if it can. After this block it takes no
    pandas objects, unless pandas was imported before.
    """
    gc.disable()
    sys.meta_path.insert(0, hook := _NoPandas())
    try:
        import pyarrow as pa

        pa.array([None], from_pandas=True)
        yield
    finally:
        sys.meta_path.remove(hook)
        gc.enable()
