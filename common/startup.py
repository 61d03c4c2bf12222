"""Shortens the start of a command or a server."""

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


def skip_pandas() -> None:
    """Keeps Arrow from importing pandas, in a process that passes it no data frames.

    Arrow looks for pandas once, at its first array, and imports it if it can. After this call it takes no
    pandas objects, unless pandas was imported before.
    """
    sys.meta_path.insert(0, hook := _NoPandas())
    try:
        import pyarrow as pa

        pa.array([None], from_pandas=True)
    finally:
        sys.meta_path.remove(hook)


@contextmanager
def quick_imports() -> Iterator[None]:
    """Wraps a server's imports, which make no garbage and need no pandas."""
    gc.disable()
    try:
        skip_pandas()
        yield
    finally:
        gc.enable()
